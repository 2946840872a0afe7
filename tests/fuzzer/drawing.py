"""Draw a program. Each step is tried in eager for every call, and most that PyTorch rejects are drawn again."""

import random
import re
import warnings
from dataclasses import replace
from math import prod

import torch

from fuzzer import quantised  # noqa: F401 (importing it registers its steps)
from fuzzer.operators import HEAVY, LIGHT
from fuzzer.programs import LAYOUTS, Input, Modes, Program, Step, make_input, namespace
from fuzzer.steps import OPERATORS, Unsuitable
from fuzzer.writes import update

SIZES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 7, 8, 9, 12, 13, 16, 17, 33)
FLOATS = (torch.float32,) * 8 + (torch.float64, torch.float16, torch.bfloat16)
OTHERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
_VALUES = ("normal",) * 5 + ("positive", "large mean", "powers", "whole", "zeros")
_ALIASING = ("same tensor", "same memory", "next in memory", "apart")
_MOST_ELEMENTS = 3000
_FEWEST_STEPS, _MOST_STEPS = 3, 15
_UPDATES_APART = 29  # seeds
_ERRORS_KEPT = 0.03  # of the steps that PyTorch rejects


def draw_program(seed):
    rng = random.Random(seed)
    modes = Modes(
        entry=rng.choice(["compile", "compile", "optimize"]),
        autograd=rng.choice(["off", "off", "off", "inference", "backward"]),
        autocast=rng.random() < 0.1,
        freeze=rng.random() < 0.5,
        dynamic=rng.choice([None, None, None, False, True]),
        library=rng.random() < 0.15,
        schedules=rng.choice(["default", "default", "rules", "primitives"]),
        changes_weights=rng.random() < 0.3,
        exact_random=seed % 4 == 0,
        saved_in=(torch.bfloat16, torch.bfloat16, torch.float16, None, None)[seed % 5],
    )
    if modes.entry == "optimize" and seed % 3 == 0:
        modes = replace(modes, entry="package" if seed % 2 and modes.autograd != "backward" else "workload")
    with modes.entered("cpu"), warnings.catch_warnings(action="ignore"):
        return Builder(rng, seed, modes).program()


class Value:
    """A variable of the program, with its tensor in each call. It prints as its name."""

    def __init__(self, name, tensors):
        self.name, self.tensors = name, tensors
        self.shapes = tuple(tuple(tensor.shape) for tensor in tensors)
        self.dtype, self.rank = tensors[0].dtype, tensors[0].dim()

    def fixed_size(self, dim):
        """For a dimension that weights must match."""
        if len(sizes := {shape[dim] for shape in self.shapes}) > 1:
            raise Unsuitable
        return sizes.pop()

    def __str__(self):
        return self.name


class Builder:
    """What an operator of `OPERATORS` draws its operands from."""

    def __init__(self, rng, seed, modes):
        self.rng, self.modes = rng, modes
        # The first two calls have the same sizes, so the second runs what was compiled for the first.
        self.count = rng.choice([3, 4]) if modes.dynamic or rng.random() < 0.3 else 2
        self._empty = Program(seed, modes, (), (), (), tuple(range(self.count)))
        self.float = rng.choice(FLOATS)
        self.inputs, self.steps, self.values = [], [], []
        self._made = [({}, {}) for _ in range(self.count)]

    def program(self):
        rng, length = self.rng, self.rng.randint(_FEWEST_STEPS, _MOST_STEPS)
        self.fresh()
        if self._empty.seed % _UPDATES_APART == 0 and self.modes.autograd != "backward":
            self._try(update)
            length = 0  # any other kind of step would make an ordinary program of it
        # A program is mostly of a few kinds of operator, so that rare ones meet each other.
        weights = [weight * rng.choice([0.2, 1, 1, 5]) for weight in OPERATORS.values()]
        drawn = None
        for _ in range(20 * length):
            # As in models, a heavy operator often has elementwise ones beside it, which is where fusion happens.
            is_light = drawn in HEAVY and rng.random() < 0.5
            drawn = rng.choice(LIGHT) if is_light else rng.choices(list(OPERATORS), weights)[0]
            if len(self.steps) < length and not self._try(drawn):
                break
        read = set(re.findall(r"\b[av]\d+\b", " ".join(step.source for step in self.steps)))
        results = [step.name for step in self.steps if step.name not in read or rng.random() < 0.3]
        results += [self.inputs[0].name] * (not results or rng.random() < 0.05)
        inputs = tuple(given for given in self.inputs if given.name in read or given.name in results)
        return replace(self._empty, inputs=inputs, steps=tuple(self.steps), results=tuple(results))

    def _try(self, operator):
        """False if the program ends here, with a step that raises."""
        before = len(self.inputs), len(self.steps), len(self.values)
        self._failed = None
        try:
            operator(self)
            if len(self.steps) <= _MOST_STEPS:
                return True
        except Unsuitable:
            if self._failed and _FEWEST_STEPS <= len(self.steps) < _MOST_STEPS and self.rng.random() < _ERRORS_KEPT:
                self.steps.append(self._failed)
                return False
        del self.inputs[before[0] :], self.steps[before[1] :], self.values[before[2] :]
        return True

    def add(self, source):
        name = f"v{len(self.values)}"
        try:
            tensors = [
                eval(source, namespace() | {v.name: v.tensors[n] for v in self.values}) for n in range(self.count)
            ]
        except (RuntimeError, IndexError, ValueError, TypeError):
            self._failed = Step(name, source)
            raise Unsuitable from None
        if len({(t.dim(), t.dtype) for t in tensors}) > 1 or any(t.numel() > _MOST_ELEMENTS for t in tensors):
            raise Unsuitable
        self.values.append(value := Value(name, tensors))
        self.steps.append(Step(name, source, value.shapes, value.dtype))
        return value

    @property
    def weight_addresses(self):
        weights = (memories[given.name] for given in self.inputs if given.is_parameter for _, memories in self._made)
        return {memory.data_ptr() for memory in weights}

    def pick(self, ranks=range(6), floating=None):
        """Most often the latest value that suits, and now and then a new input."""
        weights = {given.name for given in self.inputs if given.is_parameter and self.rng.random() < 0.8}
        suitable = [
            value
            for value in self.values
            if value.rank in ranks and floating in (None, value.dtype.is_floating_point) and value.name not in weights
        ]
        if not suitable or self.rng.random() < 0.05:
            dtype = None if floating is None else self.float if floating else self.rng.choice(OTHERS)
            return self.fresh(self.rng.choice([rank for rank in ranks if rank <= 4]), dtype)
        return suitable[-1] if self.rng.random() < 0.6 else self.rng.choice(suitable)

    def fresh(self, rank=None, dtype=None):
        """An input with sizes of its own, of which some vary from call to call."""
        rng = self.rng
        rank = rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4]) if rank is None else rank
        while True:
            first = [0 if rng.random() < 0.005 else rng.choice(SIZES) for _ in range(rank)]
            varying = [dim for dim in range(rank) if rng.random() < (0.8 if dim == 0 else 0.25)]
            later = [[rng.choice(SIZES) if dim in varying else n for dim, n in enumerate(first)] for _ in range(2)]
            if max(map(prod, (first, *later))) <= _MOST_ELEMENTS // 3:
                break
        dtype = dtype or rng.choice([self.float] * 5 + [rng.choice(FLOATS), rng.choice(OTHERS)])
        return self.input([first, first, *later][: self.count], dtype)

    def input(self, shapes, dtype, values=None, is_parameter=False):
        rng, shapes = self.rng, tuple(map(tuple, shapes))
        if max(map(prod, shapes)) > _MOST_ELEMENTS:
            raise Unsuitable
        layout = rng.choice(LAYOUTS[: -1 if is_parameter else None]) if rng.random() < 0.35 else "dense"
        name = f"a{len(self.values)}"
        return self._added(Input(name, shapes, dtype, values or rng.choice(_VALUES), layout, is_parameter))

    def distinct_positions(self, counts, limits):
        """Where to write. A position that came twice could keep either value."""
        name, shapes = f"a{len(self.values)}", tuple((count,) for count in counts)
        layout = self.rng.choice(["dense", "offset"])
        return self._added(Input(name, shapes, torch.int64, tuple(limits), layout, is_distinct=True))

    def weight(self, shape, dtype, values="small"):
        return self.input([shape] * self.count, dtype, values, is_parameter=self.rng.random() < 0.9)

    def sibling(self, value):
        """A second input like this one, which shares its memory in some calls. Of any other value, the value itself."""
        given = next((given for given in self.inputs if given.name == value.name), None)
        if given is None or given.is_parameter or given.sibling:
            return value
        aliasing = [self.rng.choice(_ALIASING) for _ in range(self.count)]
        if self.rng.random() < 0.6:  # what Dynamo does not guard holds in the first call alone
            aliasing[:2] = "same memory", "next in memory"
        return self._added(replace(given, name=f"a{len(self.values)}", sibling=given.name, aliasing=tuple(aliasing)))

    def _added(self, given):
        for call, (tensors, memories) in enumerate(self._made):
            tensors[given.name], memories[given.name] = make_input(self._empty, given, call, "cpu", tensors, memories)
        self.inputs.append(given)
        self.values.append(Value(given.name, [tensors[given.name] for tensors, _ in self._made]))
        return self.values[-1]

    def partner(self, value, dtype=None):
        """An operand that broadcasts with `value`: an earlier one, or a new input that may come through a view."""
        rng, form = self.rng, self.rng.random()
        fitting = [v for v in self.values if dtype in (None, v.dtype) and all(map(_broadcast, v.shapes, value.shapes))]
        if form < 0.45 and fitting:
            return rng.choice(fitting)
        if form < 0.55 and dtype in (None, value.dtype):
            return self.sibling(value)
        dtype = dtype or (value.dtype if rng.random() < 0.8 else rng.choice(FLOATS + OTHERS))
        first = 0 if rng.random() < 0.7 else rng.randint(0, value.rank)
        ones = {dim for dim in range(value.rank) if rng.random() < 0.3}
        shapes = [[1 if dim in ones else n for dim, n in enumerate(shape)][first:] for shape in value.shapes]
        if shapes[0] and rng.random() < 0.5:  # its first size is derived from another, and is 1 in some calls
            return self._derived([[rng.choice([1, shape[0]]), *shape[1:]] for shape in shapes], dtype)
        is_parameter = len(set(map(tuple, shapes))) == 1 and rng.random() < 0.4
        return self.input(shapes, dtype, is_parameter=is_parameter)

    def _derived(self, shapes, dtype):
        shapes[1] = shapes[0]
        if len(shapes[0]) > 1 and len({tuple(shape[1:]) for shape in shapes}) == 1 and self.rng.random() < 0.5:
            flat = self.input([[prod(shape)] for shape in shapes], dtype)
            return self.add(f"{flat}.view(-1, {', '.join(map(str, shapes[0][1:]))})")
        step = self.rng.choice([1, 2, 3, 4])
        source = f"{{}}.unflatten(0, (-1, {step}))[:, 0]" if step > 1 else "{}[1:]"
        longer = [[shape[0] * step + (step == 1), *shape[1:]] for shape in shapes]
        return self.add(source.format(self.input(longer, dtype)))

    def dim(self, value):
        return self.rng.randrange(-value.rank, value.rank) if value.rank else 0


def _broadcast(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(reversed(a), reversed(b)))
