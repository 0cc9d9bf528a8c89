"""Many files as one table, read a block at a time: the formats, and `Shards`."""
