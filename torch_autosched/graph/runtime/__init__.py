"""Running a graph with its kernels in place."""
