"""Planning, dispatch, recovery and verification."""
