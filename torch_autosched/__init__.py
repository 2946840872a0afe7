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

# A process that only serves a package needs no more than these.
_FOR_PACKAGES = {"load": "packages.loading", "PackageError": "packages.file", "AutoschedError": "lowering.errors"}


@cache
def _module(name: str) -> Any:
    with making_long_lived_objects():
        return import_module(f"torch_autosched.{name}")


def __getattr__(name: str) -> Any:
    if name.startswith("_") and name != "__all__":
        raise AttributeError(name)
    if name in _FOR_PACKAGES:
        return getattr(_module(_FOR_PACKAGES[name]), name)
    public = _module("public")
    if name != "__all__" and name not in public.__all__:
        raise AttributeError(f"module 'torch_autosched' has no attribute {name!r}")
    return getattr(public, name)


def __dir__() -> list[str]:
    return __getattr__("__all__")
