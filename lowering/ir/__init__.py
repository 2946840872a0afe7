"""Index arithmetic, expressions, computations and loop nests."""
