"""An operator autotuner for PyTorch.

Names load on first use, so that a compiler process does not pay for importing torch.
"""

from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torch_autosched.lowering.collector import making_long_lived_objects

if TYPE_CHECKING:
    from torch_autosched.public import *  # noqa: F403

__version__ = "0.2.0"


@cache
def _public() -> Any:
    with making_long_lived_objects():
        return import_module("torch_autosched.public")


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    public = _public()
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'torch_autosched' has no attribute {name!r}")
    return getattr(public, name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
