"""Where bytes come from: stores, listings, the index, the cache and downloads."""
