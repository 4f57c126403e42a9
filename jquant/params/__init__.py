"""`save`, `load`, `shard` and `summary`, for a whole tree of parameters."""
