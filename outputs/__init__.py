"""What the user asked for: files, a table, shards or a SQL table."""
