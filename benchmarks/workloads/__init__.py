"""One file for each workload. Each runs as a program, in a process of its own."""
