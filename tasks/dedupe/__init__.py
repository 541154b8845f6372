"""dedupe: a signature for each row, and the search among them."""
