"""The commands, and all that they show."""
