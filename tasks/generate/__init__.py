"""A language model over a table: through a server, or resident in the worker."""
