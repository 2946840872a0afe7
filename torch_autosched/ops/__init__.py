"""ATen operators as computations, one file for each family."""

# Importing a family registers it.
from torch_autosched.ops import activations, attention, elementwise, matmul, normalization, reductions  # noqa: F401
