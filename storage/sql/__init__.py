"""Tables in SQLite and PostgreSQL, as inputs and as outputs."""
