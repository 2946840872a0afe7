"""The kind of call that `dynamic_shapes`, or the bounds of `mark_dynamic`, declare around an example."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from torch_autosched.comparing.sharing import is_plain
from torch_autosched.graph.sizes import top_of_range
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.index import ceil_div
from torch_autosched.torch_internals import marked_ranges, tree_leaves
from torch_autosched.workloads.calls import Call, Place
from torch_autosched.workloads.kinds import CallKind, Formula


class _Size(NamedTuple):
    """One dimension, as `factor * variable + offset`. The bounds are the variable's."""

    variable: Hashable
    least: int | None
    most: int | None
    factor: int = 1
    offset: int = 0


def declared_kind(model: Any, example: Call, dynamic_shapes: Any) -> CallKind | None:
    """None if nothing has a range."""
    if dynamic_shapes is None and not any(map(_has_bounds, tree_leaves((example.args, example.kwargs)))):
        return None
    tensors = {id(leaf.value): leaf.value for leaf in example.leaves if is_plain(leaf.value)}
    sizes = {
        (id(tensor), dim): _Size(_unnamed(tensor, dim), *bounds)
        for tensor in tensors.values()
        for dim, bounds in marked_ranges(tensor).items()
    }
    for name, tensor, shape in _tensors_with_shapes(model, example, dynamic_shapes):
        sizes |= {(id(tensor), dim): size for dim, size in _sizes_of(name, tensor, shape)}

    variables: dict[Hashable, tuple[int, range]] = {}  # each with its value in the example
    formulas = {}
    for path, _, tensor in example.leaves:
        for dim in range(tensor.dim()) if id(tensor) in tensors else ():
            if size := sizes.get((id(tensor), dim)):
                variables[size.variable] = _bounded(size, tensor.size(dim), variables.get(size.variable))
                formulas[Place(path, dim)] = Formula({list(variables).index(size.variable): size.factor}, size.offset)
    point = tuple(value for value, _ in variables.values())
    return CallKind([example], [values for _, values in variables.values()], formulas, Counter([point]))


def _has_bounds(value: Any) -> bool:
    return is_plain(value) and any(most is not None for _, most in marked_ranges(value).values())


def _unnamed(tensor: torch.Tensor, dim: int) -> Hashable:
    """Dimensions with no name are taken to vary together if they are alike in the example, as ids and their mask."""
    return dim, tensor.size(dim)


def _bounded(size: _Size, actual: int, earlier: tuple[int, range] | None) -> tuple[int, range]:
    value, remainder = divmod(actual - size.offset, size.factor)
    least = max(size.least or 0, ceil_div(1 - size.offset, size.factor))
    values = range(least, (size.most or max(least, top_of_range(value))) + 1)
    if earlier:
        values = range(max(least, earlier[1].start), min(values.stop, earlier[1].stop))
        if earlier[0] != value:
            raise AutoschedError(f"dynamic_shapes: {size.variable} is both {earlier[0]} and {value} in the example")
    if remainder or value not in values:
        name = size.variable if isinstance(size.variable, str) else "its dimension"
        raise AutoschedError(
            f"dynamic_shapes: the example has a size of {actual}, which does not fit {name} "
            f"from {values.start} to {values.stop - 1}"
        )
    return value, values


def _tensors_with_shapes(model: Any, example: Call, shapes: Any) -> Iterator[tuple[str, torch.Tensor, Any]]:
    if shapes is None:
        return
    forward = model.forward if isinstance(model, torch.nn.Module) else model
    if isinstance(shapes, torch.export.ShapesCollection):
        tensors = (leaf for leaf in example.leaves if isinstance(leaf.value, torch.Tensor))
        yield from ((str(leaf.path[-1]), leaf.value, shapes[leaf.value]) for leaf in tensors)
        return
    if isinstance(shapes, torch.export.AdditionalInputs):
        shapes = shapes.dynamic_shapes(forward, tuple(example.args), example.kwargs)
    try:
        bound = inspect.signature(forward).bind(*example.args, **example.kwargs)
    except (TypeError, ValueError) as error:
        raise AutoschedError(f"dynamic_shapes cannot be matched with the example's arguments: {error}") from error
    arguments: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        are_keywords = bound.signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
        is_spread = are_keywords and not (isinstance(shapes, Mapping) and name in shapes)
        arguments |= value if is_spread else {name: value}
    if isinstance(shapes, list | tuple):
        if len(shapes) == len(example.args) + len(example.kwargs) != len(arguments):  # `*args` are given one by one
            arguments = {str(n): value for n, value in enumerate([*example.args, *example.kwargs.values()])}
        if len(shapes) != len(arguments):
            raise AutoschedError(f"dynamic_shapes has {len(shapes)} items, for {len(arguments)} arguments")
        shapes = dict(zip(arguments, shapes))
    yield from _matched("", arguments, shapes)


def _matched(name: str, value: Any, shapes: Any) -> Iterator[tuple[str, torch.Tensor, Any]]:
    if isinstance(value, torch.Tensor):
        yield name, value, shapes
    elif isinstance(value, Mapping) and isinstance(shapes, Mapping):
        for key, inner in shapes.items():
            if key not in value:
                known = ", ".join(map(str, value))
                raise AutoschedError(f"dynamic_shapes names {key!r}, and {name or 'the example'} has only {known}")
            yield from _matched(f"{name}[{key!r}]" if name else key, value[key], inner)
    elif isinstance(value, list | tuple) and isinstance(shapes, list | tuple) and len(value) == len(shapes):
        for position, pair in enumerate(zip(value, shapes)):
            yield from _matched(f"{name}[{position}]", *pair)
    elif shapes is not None:
        raise AutoschedError(f"dynamic_shapes: {shapes!r} does not fit {name or 'the arguments of the example'}")


def _sizes_of(name: str, tensor: torch.Tensor, shape: Any) -> Iterator[tuple[int, _Size]]:
    if not isinstance(shape, Mapping | list | tuple | None):
        raise AutoschedError(f"dynamic_shapes: {name} needs a dict or a tuple of dimensions, not {shape!r}")
    for dim, given in shape.items() if isinstance(shape, Mapping) else enumerate(shape or ()):
        if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
            raise AutoschedError(f"dynamic_shapes: {name} has {tensor.dim()} dimensions, and so none numbered {dim!r}")
        dim %= tensor.dim()
        if isinstance(given, torch.export.Dim):
            root = getattr(given, "root", given)  # of one such as `2 * n + 1`
            function = getattr(given, "fn", lambda value: value)
            least, most = (bound if isinstance(bound, int) else None for bound in (root.min, root.max))
            yield dim, _Size(root.__name__, least, most, int(function(1) - function(0)), int(function(0)))
        elif isinstance(given, type(torch.export.Dim.AUTO)):
            if given.type is not torch.export.Dim.STATIC.type:
                yield dim, _Size(_unnamed(tensor, dim), given.min, given.max)
        elif given not in (None, tensor.size(dim)):
            raise AutoschedError(f"dynamic_shapes: dimension {dim} of {name} is {tensor.size(dim)}, not {given!r}")
