"""What runs a graph while it is being captured, before any of its kernels has been chosen."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch.fx import GraphModule

from torch_autosched.faults import Faults
from torch_autosched.graph.nodes import tensors_of
from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.graph.runtime.substitution import substitute
from torch_autosched.graph.runtime.written_inputs import guarding_writes
from torch_autosched.graph.sizes import Symbols, hint
from torch_autosched.lowering.backends.registry import make_target, native_kind
from torch_autosched.lowering.build import make_ready
from torch_autosched.lowering.errors import CompileError, LoweringError
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.search.space.default import default_schedule
from torch_autosched.torch_internals import FakeTensor

_LEAST_BYTES = 16 << 20  # less is not worth compiling a kernel for
_LEAST_GROWTH = 2  # over the largest tensor that the kernel reads or writes


def stand_in(module: GraphModule, extraction: Extraction, faults: Faults) -> Callable[[list[Any]], Any]:
    """The traced operators, but a default kernel wherever they would store far more, as attention's scores are."""

    def run(args: list[Any]) -> Any:
        forward = None
        if not any(isinstance(arg, FakeTensor) for arg in args):
            with faults.contained("building default kernels", "the example call runs PyTorch's operators"):
                if kernels := _default_kernels(list(filter(stores_far_more, extraction.sites))):
                    forward = substitute(extraction, kernels, Symbols(extraction.module.graph))
        return guarding_writes(forward, module, ())(args) if forward else module.forward(*args)

    return run


def stores_far_more(site: Site, least_bytes: int = _LEAST_BYTES) -> bool:
    def largest(nodes: list[torch.fx.Node]) -> int:
        tensors = (tensor for node in nodes for tensor in tensors_of(node))
        return max((hint(tensor.untyped_storage().nbytes()) for tensor in tensors), default=0)

    inside = largest(site.nodes)
    return inside >= least_bytes and inside > _LEAST_GROWTH * largest([*site.arguments, *site.outputs])


def _default_kernels(sites: list[Site]) -> dict[Site, Kernel]:
    """For the device that holds the tensors, since the task's own target may be the interpreter, or absent."""
    kernels, by_key = {}, dict[str, Kernel]()
    for site in sites:
        device = tensors_of(site.nodes[0])[0].device
        if (kind := native_kind(device.type)) is None:
            continue
        task = replace(site.task, target=make_target(kind, None, device.index or 0))
        with suppress(LoweringError, CompileError):
            kernel = by_key.get(task.key) or Kernel(default_schedule(task))
            make_ready(kernel.lowered)
            kernels[site] = by_key[task.key] = kernel
    return kernels
