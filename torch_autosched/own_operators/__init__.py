"""Operators that tracing puts into graphs where ATen has none that a kernel could match bit for bit.

Each is a pure function, written here in PyTorch for wherever no kernel runs, and defined for kernels in `ops`.
"""

# Importing one registers it.
from torch_autosched.own_operators import attention, integer_product, key_ranges, random_numbers  # noqa: F401
from torch_autosched.own_operators.library import NAMESPACE as NAMESPACE

TRUSTED_NAMESPACES = ("aten", "prims", NAMESPACE)  # whose operators do nothing but what their schemas say
