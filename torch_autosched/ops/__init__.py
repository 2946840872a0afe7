"""ATen operators as computations, one file for each family."""

# Importing a family registers it.
from torch_autosched.ops import (  # noqa: F401
    activations,
    adaptive_pooling,
    attention,
    attention_gradients,
    convolution,
    division,
    elementwise,
    fills,
    indexing,
    matmul,
    normalization,
    padding,
    pooling,
    quantised,
    random_numbers,
    reductions,
    scans,
    selection,
    writing,
)
