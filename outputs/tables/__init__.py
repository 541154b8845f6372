"""Writing, adopting and verifying tables and shards. A table is a single shard."""
