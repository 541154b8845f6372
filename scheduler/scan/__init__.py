"""Reading a job's input, and applying its diff to the ledger. It begins in `scan.py`."""
