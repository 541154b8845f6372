"""All that the results of a user's task depend on. It begins in `dependencies.py`."""
