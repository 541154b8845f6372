"""The formats of files. Each turns values into bytes, and knows nothing of the engine."""
