"""Loop nests as vectorised, threaded C."""
