"""Watch a workload use a model, and sort the calls that it makes into kinds."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import replace
from math import log, prod
from typing import Any

import torch

from torch_autosched.capture.modes import Modes
from torch_autosched.capture.twin import routed
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.session.survey import MOST_VARIANTS
from torch_autosched.torch_internals import tree_leaves
from torch_autosched.workloads.calls import Call, Place
from torch_autosched.workloads.kinds import CallKind, Formula

MOST_KINDS = 64
_FEWEST_FOR_A_SUM = 4  # different calls; with fewer, one size may well be the sum of two others by chance
Column = tuple[int, ...]  # one number's value in each different call


class Recorder:
    """Stands in the place of a wrapper. It sees only the outermost calls, as those run the plain module."""

    keeps_original = False

    def __init__(self) -> None:
        self._numbers: dict[Hashable, Counter[tuple[int, ...]]] = defaultdict(Counter)  # by outline
        self._samples: dict[Hashable, dict[Hashable, Call]] = defaultdict(dict)
        self._has_gradients = False

    def routes(self, path: str) -> bool:
        return True

    def wrap(self, model: Any, path: str = "") -> Any:
        if isinstance(model, torch.nn.Module):
            return routed(model, self, path)
        return lambda *args, **kwargs: self.run(model, args, kwargs, path)

    @torch.compiler.disable
    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], path: str = "") -> Any:
        call = Call(path, list(args), kwargs, Modes.now(model))
        self._numbers[call.outline][tuple(call.numbers.values())] += 1
        if len(self._numbers) > MOST_KINDS:
            raise AutoschedError(
                f"the workload makes more than {MOST_KINDS} kinds of call; "
                "they may differ in their sizes, but seldom in their arguments' number, types and flags"
            )
        self._keep_if_new(call)
        result = (model.forward if isinstance(model, torch.nn.Module) else model)(*args, **kwargs)
        for leaf in tree_leaves(result) if call.modes.has_grad else ():
            if isinstance(leaf, torch.Tensor) and leaf.grad_fn:
                leaf.register_hook(lambda _: setattr(self, "_has_gradients", True))
        return result

    def _keep_if_new(self, call: Call) -> None:
        """One sample for each order of magnitude, and for each choice of the sizes that are 1. Copies take memory."""
        samples, sizes = self._samples[call.outline], call.numbers.values()
        scale = round(log(_volume(call), 8)), tuple(size == 1 for size in sizes)
        if scale not in samples:
            try:
                samples[scale] = call.copied()
            except Exception as error:
                raise AutoschedError(f"tuning runs on copies, and an input cannot be copied: {error}") from error
        alike = sorted(key for key in samples if key[1] == scale[1])  # type: ignore[index,type-var]
        if len(alike) > MOST_VARIANTS + 2:
            del samples[alike[1]]

    def has_seen(self, kind: CallKind) -> bool:
        return kind.samples[0].outline in self._numbers

    def kinds(self, accepts: Callable[[Call], bool]) -> list[CallKind]:
        """`accepts` says whether the model can be called so."""
        seen: dict[tuple[str, Place], set[int]] = defaultdict(set)
        samples = {key: sorted(calls.values(), key=_volume, reverse=True) for key, calls in self._samples.items()}
        for outline, (sample, *_) in samples.items():
            for place, column in zip(sample.numbers, zip(*self._numbers[outline])):
                seen[sample.module, place].update(column if place.dim is not None else ())
        kinds = []
        for outline, calls in samples.items():
            varying = {place for place in calls[0].numbers if len(seen[calls[0].module, place] - {0}) > 1}
            kinds.append(kind := _inferred(calls, self._numbers[outline], varying, accepts))
            if (modes := calls[0].modes).has_grad and not (modes.is_training or self._has_gradients):
                # The workload has only forgotten `no_grad`, which those who serve the model may well remember.
                without_grad = [replace(call, modes=replace(modes, has_grad=False)) for call in calls]
                kinds.append(replace(kind, samples=without_grad))
        return kinds


def _volume(call: Call) -> int:
    return prod({size for size in call.numbers.values() if size > 0})


def _inferred(
    samples: list[Call], calls: Counter[tuple[int, ...]], varying: Collection[Place], accepts: Callable[[Call], bool]
) -> CallKind:
    """A size that is `varying` among all the module's calls is a variable, even if this kind had one value for it."""
    columns = dict(zip(samples[0].numbers, zip(*calls)))
    columns = {p: column for p, column in columns.items() if len(set(column)) > 1 or (p in varying and column[0] > 1)}
    groups = [part for group in _in_step(columns) for part in _untied(group, samples[0], accepts)]
    variables: list[Column] = []
    formulas: dict[Place, Formula] = {}
    ranges = []
    for group in sorted(groups, key=lambda group: sum(columns[group[0]])):
        least = columns[group[0]]
        if len(calls) >= _FEWEST_FOR_A_SUM and (parts := _summands(least, variables)):
            factors = dict.fromkeys(parts, 1)
        else:
            factors = {len(variables): 1}
            variables.append(least)
            is_a_size = any(place.dim is not None for place in group)
            ranges.append(range(1 if is_a_size else min(2, *least), max(least) + 1))
        formulas |= {place: Formula(factors, columns[place][0] - least[0]) for place in group}
    points = zip(*variables) if variables else [()]
    return CallKind(samples, ranges, formulas, Counter(dict(zip(points, calls.values()))))


def _in_step(columns: dict[Place, Column]) -> list[list[Place]]:
    """Groups of numbers that are always equal, or one apart as a cache's length and its mask's are. Least first."""
    groups: list[list[Place]] = []
    for place in sorted(columns, key=columns.__getitem__):
        for group in groups:
            if {a - b for a, b in zip(columns[place], columns[group[0]])} in ({0}, {1}):
                group.append(place)
                break
        else:
            groups.append([place])
    return groups


def _untied(group: list[Place], sample: Call, accepts: Callable[[Call], bool]) -> list[list[Place]]:
    """A batch may have been as large as a length by chance."""
    leading, others = [place for place in group if place.dim == 0], [place for place in group if place.dim != 0]
    if leading and any(place.dim for place in others):
        changed = {place: max(2, sample.numbers[place] - 1) + (sample.numbers[place] == 2) for place in leading}
        if accepts(sample.resized(sample.numbers | changed)):
            return [leading, others]
    return [group]


def _summands(column: Column, variables: Sequence[Column]) -> tuple[int, int] | None:
    """As a mask covers both the cached tokens and the new ones."""
    pairs = itertools.combinations(range(len(variables)), 2)
    return next(((a, b) for a, b in pairs if column == tuple(map(sum, zip(variables[a], variables[b])))), None)
