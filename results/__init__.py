"""The store of an output: its packs of results, and the files that have left it."""
