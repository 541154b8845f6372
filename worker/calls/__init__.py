"""Calling a function for each row, and living with the service that it may call in turn."""
