"""Documents as texts, and texts as pieces."""
