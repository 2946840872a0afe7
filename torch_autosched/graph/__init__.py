"""From an ATen fx graph to tune tasks, and from their winners back to a graph."""
