"""A batch from its claim to its results. `attempt.py` has the whole way."""
