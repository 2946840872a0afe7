"""ATen operators as computations, one file for each family."""

# Importing a family registers it.
from torch_autosched.ops import (  # noqa: F401
    activations,
    attention,
    convolution,
    elementwise,
    indexing,
    matmul,
    normalization,
    pooling,
    reductions,
    writing,
)
