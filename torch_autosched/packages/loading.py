"""`load`: from a package file to something that is called like its model."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from functools import cache

import torch

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.lowering.build import make_ready
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.collector import making_long_lived_objects
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.files import AnyPath
from torch_autosched.lowering.ir.target import NO_DEVICE
from torch_autosched.packages.dispatch import Graph, Package
from torch_autosched.packages.file import Archive, PackageError, opened
from torch_autosched.packages.functions import Constants, function_of
from torch_autosched.packages.kernels import kernel_from_json
from torch_autosched.torch_internals import without_autocast

_SHOWN_FACTS = 6


def load(path: AnyPath) -> Package:
    """Load what `package` wrote. It holds native code: trust it as you would a shared library."""
    with opened(path) as archive, making_long_lived_objects(), torch.inference_mode(False), without_autocast():
        manifest, kernels = archive.manifest, _kernels(archive)
        constants = Constants(_weights(archive), kernels, manifest["setup"])
        return Package(manifest, [Graph(graph, function_of(graph, constants)) for graph in manifest["graphs"]])


def _kernels(archive: Archive) -> list[Lowered]:
    manifest, content = archive.manifest, cache(archive.content)
    target = make_target(manifest["target"], device_index=manifest["device_index"])
    if target.hardware == NO_DEVICE:
        raise PackageError(f"it was made for {manifest['hardware']}, and this machine has no GPU")
    kernels = [
        kernel_from_json(data, target, {name: content(file) for name, file in data["native"].items()})
        for data in manifest["kernels"]
    ]
    if kernels and (differences := _differences(manifest["needs"], backend_of(target).needs(target))):
        from torch_autosched.packages.rebuilding import rebuilt

        try:
            kernels = rebuilt(manifest, kernels, target)
        except AutoschedError as error:
            raise PackageError(f"{differences}; and its kernels cannot be rebuilt here: {error}") from error
        warnings.warn(f"the package's kernels were rebuilt from their traces, as {differences}", stacklevel=1)
    for kernel in kernels:
        make_ready(kernel)
    return kernels


def _differences(needed: Mapping[str, Sequence[str]], present: Mapping[str, Sequence[str]]) -> str:
    def difference(topic: str) -> str:
        here = present.get(topic, ())
        missing = ", ".join([fact for fact in needed[topic] if fact not in here][:_SHOWN_FACTS])
        found = f"this machine has {here[0]}" if len(here) == 1 else "this machine lacks those"
        return missing and f"it needs {topic} {missing}, and {found}"

    return "; ".join(filter(None, map(difference, needed)))


def _weights(archive: Archive) -> list[torch.Tensor]:
    storage = cache(archive.storage)  # tied weights, and views of one another, share theirs

    def tensor(file: str, device: str, dtype: str, offset: int, shape: list[int], strides: list[int]) -> torch.Tensor:
        empty = torch.empty(0, dtype=getattr(torch, dtype), device=device)
        return empty.set_(storage(file, device), offset, shape, strides)  # type: ignore[call-overload]

    return [tensor(**weight) for weight in archive.manifest["weights"]]
