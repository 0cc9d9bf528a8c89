"""Sources: what turns row numbers into a batch. They know nothing of order or epochs."""
