"""An operator autotuner for PyTorch.

Names load on first use, so that a compiler process does not pay for importing torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch_autosched.public import *  # noqa: F403

__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    public = import_module("torch_autosched.public")
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'torch_autosched' has no attribute {name!r}")
    return getattr(public, name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
