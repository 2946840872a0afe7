"""Write a cache, or any other input that the model changes, where it lies.

Tracing makes such a graph pure: each write gives a new *version* of the whole input, and the last version is copied
back at the graph's end. Here each version takes the input's own memory, wherever nothing still needs the one before.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.nodes import UPDATE_GROUP, geometry, is_same_view, shares_memory, storages, value_of
from torch_autosched.graph.passes.editor import Editor, is_plain_view, traced_value
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.sizes import expression
from torch_autosched.graph.writes import IN_PLACE, is_write
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.torch_internals import tree_leaves

aten = torch.ops.aten
# Each gives its first argument, with its second in the place of this view.
_VIEW_OF = {aten.slice_scatter.default: aten.slice.Tensor, aten.select_scatter.default: aten.select.int}


@dataclass
class _History:
    """How one input gets its last version."""

    original: Node
    first: Node | None = None  # a version that is computed anew, and then copied in whole
    updates: list[Node] = field(default_factory=list)  # each changes some of the version before it
    already_done: list[Node] = field(default_factory=list)  # each puts back a view that the updates have changed

    @property
    def writes(self) -> list[Node]:
        return [*filter(None, [self.first]), *self.updates]


def write_in_place(module: GraphModule, setting: Setting) -> GraphModule:
    histories: dict[Node, _History] = {}
    for copy_back in filter(is_write, module.graph.nodes):
        history = _history(copy_back)
        steps = [copy_back, *history.writes, *history.already_done] if history else []
        if history and histories.keys().isdisjoint(steps) and _needs_no_old_version(history, copy_back):
            histories |= dict.fromkeys(steps, history)
    return Editor(module, partial(_in_place, histories)).edited() if histories else module


def _history(copy_back: Any) -> _History | None:
    original, last = copy_back.args[:2]
    if copy_back.target is not aten.copy_.default or original.op != "placeholder" or last.op == "placeholder":
        return None
    if UPDATE_GROUP in copy_back.meta:  # its group does it in place
        return None
    history = _History(original)
    if _add_updates(history, last, value_of(original)):
        return history
    first = last
    while _is_update(first):
        first = first.args[0]
    history.first, new, old = first, value_of(first), value_of(original)
    if first.op == "placeholder" or geometry(new) != geometry(old) or new.dtype is not old.dtype:
        return None
    return history if _add_updates(history, last, new) else None


def _is_update(node: Node) -> bool:
    return node.target in IN_PLACE or node.target in _VIEW_OF


def _add_updates(history: _History, last: Any, start: torch.Tensor) -> bool:
    """Add the steps that lead from `start` to `last`, if nothing but updates and reshapings do."""
    steps, node = [], last
    while not is_same_view(value_of(node), start):
        if not (_is_update(node) or _is_reshaping(node)):
            return False
        steps.append(node)
        node = node.args[0]
    updates = list(filter(_is_update, steps))
    # Views of other strides than the traced ones might be impossible, or might not lead back to the same places.
    laid_out_alike = [(value_of(last), start), *((value_of(n), value_of(n.args[0])) for n in updates)]
    if len(updates) < len(steps) and any(geometry(a) != geometry(b) for a, b in laid_out_alike):
        return False
    for update in updates:
        is_done = update.target in _VIEW_OF and _add_updates(history, update.args[1], _replaced_view(update))
        (history.already_done if is_done else history.updates).append(update)
    return True


def _is_reshaping(node: Any) -> bool:
    if not is_plain_view(node) or not isinstance(value_of(node), torch.Tensor):
        return False
    return expression(value_of(node).numel()) == expression(value_of(node.args[0]).numel())


def _replaced_view(scatter: Any) -> torch.Tensor:
    whole, _, *place = scatter.args
    return traced_value(value_of(whole).fake_mode, _VIEW_OF[scatter.target], (whole, *place), scatter.kwargs)


def _needs_no_old_version(history: _History, copy_back: Node) -> bool:
    """Whether each version's readers come before the write that ends it."""
    steps = {*history.writes, *history.already_done}
    current, overwritten = storages([history.original]), set[int]()
    for node in history.original.graph.nodes:
        if node is copy_back or node.op != "call_function":
            continue  # a view of an input that the graph returns is meant to show the writes
        if node in steps and node is not history.first:
            operands = [] if node in history.already_done else tree_leaves((node.args[1:], node.kwargs))
            # It may not read what it writes, as its elements are written in no particular order.
            if storages(n for n in operands if isinstance(n, Node)) & (current | overwritten):
                return False
        elif storages([node]) & (current | overwritten):  # a view, which reads nothing
            if node is history.first:
                return False
        elif storages(node.all_input_nodes) & overwritten:
            return False
        if node in history.writes:
            current, overwritten = set(), overwritten | current
        if node in steps:
            current |= storages([node])
    return True


def _in_place(histories: dict[Node, _History], editor: Editor, node: Any) -> Node | None:
    """A rule for an `Editor`. A version's readers get the input, and so must keep their order with the writes."""
    if (history := histories.get(node)) is None:
        return None
    original = editor.copy(history.original)
    if history.first and node is history.first:
        editor.call(aten.copy_.default, original, editor.carried_over(history.first))
        return original
    destination = editor.copy(node.args[0])
    if not shares_memory(destination, original):
        raise AutoschedError(f"{node} would write to a copy of {history.original}")
    if node in history.updates:
        args, kwargs = map_arg((node.args[1:], node.kwargs), editor.copy)
        if node.target in _VIEW_OF:
            view = editor.call(_VIEW_OF[node.target], destination, *args[1:], **kwargs)
            editor.call(aten.copy_.default, view, args[0])
        else:
            editor.call(IN_PLACE[node.target], destination, *args, **kwargs)
    return destination
