"""A program as data: its inputs, its steps as Python source, the calls to make, and the modes to make them in."""

import itertools
from contextlib import ExitStack
from dataclasses import dataclass, field
from math import prod

import torch
import torch.nn.functional as F

LAYOUTS = ("dense", "reversed", "channels last", "sliced", "offset", "expanded")
_serial_numbers = itertools.count()


@dataclass(frozen=True)
class Input:
    """`shapes` has an item for each call, and so has `aliasing`, which says how it lies relative to its `sibling`."""

    name: str
    shapes: tuple
    dtype: torch.dtype
    values: str | tuple = "normal"  # a key of `VALUES`, or for positions each call's limit
    layout: str = "dense"
    is_parameter: bool = False
    sibling: str | None = None
    aliasing: tuple = ()  # "same tensor", "same memory", "next in memory" or "apart"
    is_distinct: bool = False  # of positions: no two neighbours within the limit's reach are equal


@dataclass(frozen=True)
class Step:
    name: str
    source: str
    shapes: tuple = field(default=(), repr=False)  # of its result, with `dtype`, so that it can be made an input
    dtype: torch.dtype | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Modes:
    entry: str = "compile"  # or "optimize"
    autograd: str = "off"  # or "inference" or "backward"
    autocast: bool = False
    freeze: bool = False
    dynamic: bool | None = None
    library: bool = False
    schedules: str = "default"  # or "rules" or "primitives"
    changes_weights: bool = False  # before the last call
    exact_random: bool = True
    saved_in: torch.dtype | None = None  # float32 weights come from a checkpoint of this type, unless they are changed

    def entered(self, device):
        stack = ExitStack()
        if self.autograd != "backward":
            stack.enter_context(torch.inference_mode() if self.autograd == "inference" else torch.no_grad())
        if self.autocast:
            stack.enter_context(torch.autocast(device, torch.bfloat16))
        return stack


@dataclass(frozen=True)
class Program:
    seed: int
    modes: Modes
    inputs: tuple
    steps: tuple
    results: tuple
    calls: tuple  # positions in the inputs' `shapes`

    @property
    def source(self):
        lines = [f"{step.name} = {step.source}" for step in self.steps] + [f"return {', '.join(self.results)},"]
        return "\n    ".join([f"def program({', '.join(given.name for given in self.inputs)}):", *lines])

    def function(self):
        """Each has a file name of its own, or Dynamo would remember which sizes varied in an earlier one."""
        names = namespace()
        exec(compile(self.source, f"<program {next(_serial_numbers)}>", "exec"), names)
        return names["program"]

    def arguments(self, call, device):
        """The same each time. Also the memory that each lies in, all of which is compared after the call."""
        tensors, memories = {}, {}
        for given in self.inputs:
            tensors[given.name], memories[given.name] = make_input(self, given, call, device, tensors, memories)
        return tensors, memories

    def __str__(self):
        inputs = "\n".join(f"# {given}" for given in self.inputs)
        return f"# seed {self.seed}, calls {self.calls}, {self.modes}\n{inputs}\n{self.source}"


def namespace():
    return {"torch": torch, "F": F}


def _chosen(options):
    return lambda count, rng: torch.tensor(options).double()[torch.randint(len(options), (count,), generator=rng)]


VALUES = {
    "normal": lambda count, rng: torch.randn(count, generator=rng, dtype=torch.float64),
    "small": lambda count, rng: torch.randn(count, generator=rng, dtype=torch.float64) / 4,
    "positive": lambda count, rng: torch.rand(count, generator=rng, dtype=torch.float64) + 0.5,
    "large mean": lambda count, rng: torch.rand(count, generator=rng, dtype=torch.float64) + 100,
    "powers": _chosen([0.125, 0.5, 1, 2, 4, 8, 10, 64, 100, 1000, 8192]),
    "whole": _chosen([-3, -2, -1, 0, 1, 2, 3]),
    "zeros": _chosen([-0.0, 0.0, -0.0, 0.0, 1.5, -1.5]),
}


def make_input(program, given, call, device, tensors, memories):
    """The tensor and its memory, which has room for a second tensor behind it."""
    shape, relation = given.shapes[call], given.aliasing[call] if given.sibling in tensors else "apart"
    if relation == "same tensor":
        return tensors[given.sibling], memories[given.sibling]
    strides, offset = _layout(shape, given.layout)
    reach = offset + sum((size - 1) * stride for size, stride in zip(shape, strides)) + 1 if prod(shape) else 0
    if relation == "apart":
        is_changed = program.modes.changes_weights and call == program.calls[-1]
        draw = int(is_changed) if given.is_parameter else call
        rng = torch.Generator().manual_seed(hash((program.seed, int(given.name[1:]), draw)) % (1 << 63))
        memory = _values(given, call, 2 * reach, rng).to(device)
        if given.is_parameter and given.dtype is torch.float32 and program.modes.saved_in and not is_changed:
            memory = memory.to(program.modes.saved_in).float()
    else:
        memory = memories[given.sibling]
    tensor = memory.as_strided(shape, strides, offset + reach * (relation == "next in memory")).detach()
    is_trained = program.modes.autograd == "backward" and given.dtype.is_floating_point
    return torch.nn.Parameter(tensor, is_trained) if given.is_parameter else tensor.requires_grad_(is_trained), memory


def _values(given, call, count, rng):
    if given.is_distinct:
        return torch.randperm(max(1, given.values[call]), generator=rng).repeat(count)[:count].to(given.dtype)
    if isinstance(given.values, tuple):
        return torch.randint(max(1, given.values[call]), (count,), generator=rng).to(given.dtype)
    values = VALUES[given.values](count, rng)
    if given.dtype is torch.bool:
        return torch.rand(count, generator=rng) < 0.5
    return values.to(given.dtype) if given.dtype.is_floating_point else (values * 3).long().to(given.dtype)


def _layout(shape, layout):
    """Strides and an offset."""
    rank, order = len(shape), list(range(len(shape)))
    if layout == "reversed":
        order.reverse()
    if layout == "channels last" and rank > 2:
        order = [0, *order[2:], 1]
    strides, step = [0] * rank, 2 if layout == "sliced" else 1
    for dim in reversed(order):
        strides[dim], step = step, step * max(1, shape[dim]) + 3 * (layout == "sliced")
    if layout == "expanded" and rank:
        strides[0] = 0
    return strides, int(layout in ("sliced", "offset"))
