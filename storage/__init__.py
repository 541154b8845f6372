"""Reading users' files, and writing and publishing artifacts."""
