"""Make calls of a tuned model, to see how its arguments become its graph's inputs, and its outputs its result."""

from __future__ import annotations

import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_autosched.capture.dynamo import Visit, observing
from torch_autosched.capture.skeleton import Skeleton
from torch_autosched.capture.wrapper import Wrapper
from torch_autosched.comparing.example import Example
from torch_autosched.faults import brief
from torch_autosched.graph.writes import has_other_mutations
from torch_autosched.packages.dispatch import by_name
from torch_autosched.packages.file import PackageError
from torch_autosched.packages.structure import CONSTANTS, Path, UnplainValue, leaves_by_path
from torch_autosched.session.variants import unwritten
from torch_autosched.torch_internals import storage_id, without_modes


@dataclass
class Parameters:
    """Of the model's `forward`."""

    positional: list[str]
    defaults: dict[str, Any]

    @staticmethod
    def of(model: Any) -> Parameters:
        try:
            found = inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model).parameters
        except ValueError:  # one of torch's own functions
            return Parameters([], {})
        positional = [
            name for name, one in found.items() if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        ]
        return Parameters(
            positional, {n: one.default for n, one in found.items() if isinstance(one.default, CONSTANTS)}
        )


@dataclass
class Seen:
    """One call. `visit` holds the inputs of its graph, and `traced` the fake of each argument, by its id."""

    arguments: dict[Path, Any]
    visit: Visit
    traced: dict[int, torch.Tensor]
    outputs: Sequence[Any]
    made: Sequence[torch.Tensor]  # the outputs that are not just inputs, as a buffer is after `+=`
    result: Any = None

    @property
    def tensors(self) -> dict[Path, torch.Tensor]:
        return {path: value for path, value in self.arguments.items() if isinstance(value, torch.Tensor)}


def refusal(reason: str) -> PackageError:
    return PackageError(f"the model cannot be packaged, as {reason}")


def place_of(tensor: torch.Tensor) -> Hashable:
    """Equal for a tensor and for a view that autograd has made anew in its place."""
    return storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def watch_calls(wrapper: Wrapper, model: Any) -> list[Seen]:
    """All on one copy of the model, so that its graphs are seen with the same weights."""
    for skeleton in wrapper.calls:
        if skeleton.module:
            raise refusal(f"its workload calls the submodule {skeleton.module} on its own; tune and package that alone")
        if skeleton.obstacle:
            raise refusal(skeleton.obstacle)
    if not wrapper.calls:
        raise refusal("it has no graph")
    # A workload that only forgot `no_grad` was prepared for that as well.
    if not (skeletons := [skeleton for skeleton in wrapper.calls if not skeleton.modes.has_grad]):
        raise refusal("it was tuned for training; call eval() on it, or tune it under torch.no_grad()")
    seen: list[Seen] = []
    Example(model, (), {}, wants_grad=False).run(
        lambda copy: lambda: seen.extend(_watched_twice(wrapper, copy, skeleton) for skeleton in skeletons)
    )
    return seen


def _watched_twice(wrapper: Wrapper, model: Any, skeleton: Skeleton) -> Seen:
    first, second = (_watched(wrapper, model, skeleton) for _ in range(2))
    arguments = set(map(id, first.tensors.values()))
    if len(arguments) < len(first.tensors):
        raise refusal("its example passes one tensor in two places; tune it with two")
    state = [pair for pair in zip(first.visit.args, second.visit.args) if id(pair[0]) not in arguments]
    if first.visit.frame is not second.visit.frame or not all(_is_same(*pair) for pair in state):
        raise refusal("each call changes some of its state in Python, such as a counter or an attribute")
    try:
        leaves = leaves_by_path({"its result": first.result}).values()
    except UnplainValue as error:
        raise refusal(str(error)) from None
    returned = {place_of(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)}
    if any(place_of(tensor) not in returned for tensor in first.made):
        raise refusal("it keeps a tensor that it computes in an attribute or an argument, and does not return it")
    return first


def _is_same(one: Any, other: Any) -> bool:
    if not isinstance(one, torch.Tensor):
        return bool(one == other)
    is_a_number = one.dim() == 0  # Dynamo makes a new tensor of a Python float for each call
    return place_of(one) == place_of(other) or (is_a_number and torch.equal(one, other))


def _watched(wrapper: Wrapper, model: Any, skeleton: Skeleton) -> Seen:
    parameters, calls = Parameters.of(model), list[Seen]()
    with without_modes(), torch.inference_mode(skeleton.modes.is_inference_mode):
        args, kwargs = skeleton.arguments()
    arguments = leaves_by_path(by_name(parameters.positional, parameters.defaults, args, kwargs))

    def run(visit: Visit) -> Any:
        if visit.frame.guards is None or visit.compiled is None or calls:
            reasons = [reason for op, reason in wrapper.session.choices.fallbacks if op == "Python code"]
            raise refusal("; ".join(["it has graph breaks", *reasons]))
        if visit.frame.graphs[0].inputs.are_reshaped or has_other_mutations(visit.compiled.traced.graph):
            raise refusal("it has side effects other than writes to its buffers")
        traced = visit.frame.guards.traced_tensors({"args": args, "kwargs": kwargs})
        with without_modes():
            inputs = unwritten(visit.compiled, visit.args)  # its buffers are to stay as they are
            outputs = visit.compiled.run(list(inputs))
        given = {place_of(tensor) for tensor in inputs if isinstance(tensor, torch.Tensor)}
        made = [one for one in outputs if isinstance(one, torch.Tensor) and place_of(one) not in given]
        calls.append(Seen(arguments, visit._replace(args=list(visit.args)), traced, list(outputs), made))
        return outputs

    try:
        with skeleton.modes.entered(model), observing(run):
            result = wrapper.run(model, args, kwargs)
    except PackageError:
        raise
    except (RuntimeError, IndexError) as error:
        raise refusal(f"a call with zeros in the place of its example's values raised {brief(error)}") from error
    if not calls:
        raise refusal("PyTorch runs it, and not a graph; its report says why")
    return replace(calls[0], result=result)
