"""The processes that build and run kernels, and that may be given up on at any moment."""
