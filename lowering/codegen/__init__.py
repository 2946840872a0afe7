"""What every emitter shares: a nest as statements in kernels, and the source that comes of it."""
