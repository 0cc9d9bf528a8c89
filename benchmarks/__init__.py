"""Speed and memory, beside other loaders. Run them with `make bench`."""
