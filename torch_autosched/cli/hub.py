"""A Hugging Face model, with random inputs of the shapes that the command gives."""

from __future__ import annotations

import importlib.util
import inspect
import re
from argparse import Namespace
from math import isqrt
from typing import Any

import torch

from torch_autosched.lowering.backends.registry import BACKENDS
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.target import HOST

_SIZE = r"[1-9][0-9]*(?:\.\.[1-9][0-9]*)?"
_INPUT = re.compile(rf"(?:(\w+)=)?({_SIZE}(?:[x,]{_SIZE})*)(?::(\w+))?")


def hub_model(name: str, settings: Namespace) -> tuple[Any, tuple[()], dict[str, torch.Tensor], Any]:
    """With its arguments, and their `dynamic_shapes` if any has a range."""
    if not settings.input:
        raise AutoschedError(
            f"{name} is not a file.py:function or a .pt2 file; as a Hugging Face model it needs the shapes of its "
            "inputs, such as --input input_ids=1x128"
        )
    inputs = list(map(_parsed, settings.input))
    if not importlib.util.find_spec("transformers"):
        raise AutoschedError("a Hugging Face model needs the transformers package: pip install transformers")
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    kind: Any = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    kind_of_target = getattr(settings, "target", "auto")
    has_gpu = torch.cuda.is_available() and (kind_of_target == "auto" or BACKENDS[kind_of_target].device != HOST)
    model = kind.from_pretrained(name, dtype=settings.dtype or "auto", trust_remote_code=False)
    model = model.eval().cuda() if has_gpu else model.eval()
    takes = [p.name for p in inspect.signature(model.forward).parameters.values() if p.kind is not p.VAR_KEYWORD]
    kwargs, ranges = {}, {}
    for given, shape, dtype in inputs:
        if (argument := given or model.main_input_name) not in takes:
            raise AutoschedError(f"{type(model).__name__} has no input {argument!r}; it takes {', '.join(takes)}")
        kwargs[argument] = _drawn(argument, list(map(_example_size, shape)), model).to(model.device, dtype)
        ranges[argument] = {dim: _dimension(dim, sizes) for dim, sizes in enumerate(shape) if len(sizes) > 1}
    return model, (), kwargs, ranges if any(ranges.values()) else None


def _example_size(sizes: range) -> int:
    return min(sizes[-1], max(sizes[0], 2, isqrt(sizes[-1])))


def _dimension(dim: int, sizes: range) -> Any:
    """Inputs that have one range in one place, as ids and their mask do, vary together."""
    return torch.export.Dim(f"dimension_{dim}_from_{sizes[0]}_to_{sizes[-1]}", min=sizes[0], max=sizes[-1])


def _parsed(text: str) -> tuple[str | None, list[range], torch.dtype | None]:
    if not (found := _INPUT.fullmatch(text)):
        raise AutoschedError(
            f"--input must look like input_ids=1x128, input_ids=1..32x1..512 or x=4x8:float16, not {text!r}"
        )
    name, shape, dtype = found.groups()
    if dtype and not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise AutoschedError(f"--input {text}: torch has no dtype {dtype!r}")
    ends = [list(map(int, size.split(".."))) for size in re.split("[x,]", shape)]
    if not all(sizes := [range(size[0], size[-1] + 1) for size in ends]):
        raise AutoschedError(f"--input {text}: a range must go from the smaller size to the larger")
    return name, sizes, getattr(torch, dtype) if dtype else None


def _drawn(name: str, shape: list[int], model: Any) -> torch.Tensor:
    rng = torch.Generator().manual_seed(0)
    if name.endswith("input_ids"):
        return torch.randint(model.config.get_text_config().vocab_size, shape, generator=rng)
    if name.endswith(("_ids", "mask")):
        return torch.full(shape, int(name.endswith("mask")))
    return torch.randn(shape, generator=rng).to(model.dtype)
