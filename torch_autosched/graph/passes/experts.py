"""A mixture of experts' grouped products, as batched ones that pick their rows and their weights.

The rows are cut into blocks of a fixed height. A block in which one expert's rows end and the next one's begin is
computed for each of them. So there is a fixed number of *tiles*, each of one block and one expert, and no kernel needs
the host to know the groups' sizes. Row `i` of expert `e` is row `i + e * height` of the tiles.

Steps that work row by row stay in tiles. Whatever else reads a result picks its rows from there.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node, map_arg

from torch_autosched.graph.constants import is_deterministic, may_escape
from torch_autosched.graph.nodes import (
    IS_EXCLUDED,
    first_argument,
    is_grouped_product,
    is_item,
    is_pointwise,
    is_static,
    value_of,
)
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.quantised import unpacking_nodes
from torch_autosched.graph.sizes import expression, hint
from torch_autosched.lowering.ir.index import next_power_of_two

aten = torch.ops.aten
_LOWEST_TILE, _HIGHEST_TILE = 16, 128
_TILES_OF_AN_EXPERT_ON_A_CPU = 4  # where the rows that are computed twice cost as much as any others
_MOST_SEARCHED_ROWS = 256  # each looks for itself among them all in one kernel, where a scatter takes two
_CUTS = (aten.slice.Tensor, aten.split.Tensor, aten.split_with_sizes.default)


def tile_experts(module: GraphModule, setting: Setting) -> GraphModule:
    unpacking = unpacking_nodes(module.graph)
    if not any(_is_grouped_by_rows(node) or _picks_unpacked(node, unpacking) for node in module.graph.nodes):
        return module
    return Editor(module, _Tiler(unpacking, setting.target.backend.has_grid)).edited()


def _is_grouped_by_rows(node: Any) -> bool:
    if not is_grouped_product(node) or node.meta.get(IS_EXCLUDED) or len(node.args) != 3 or node.kwargs:
        return False
    rows, weights, ends = map(value_of, node.args)
    is_plain = value_of(node).is_contiguous() and rows.dtype is weights.dtype and hint(value_of(node).numel()) > 0
    return is_plain and (rows.dim(), weights.dim()) == (2, 3) and is_static(weights) and len(ends) > 1


def _picked_rows(node: Any) -> Node | None:
    """The vector of positions, if the node reads at one along its first dimension."""
    if node.target is aten.index.Tensor and len(node.args[1]) == 1:
        positions = node.args[1][0]
    elif node.target is aten.index_select.default and node.args[1] == 0:
        positions = node.args[2]
    else:
        return None
    is_vector = value_of(positions).dim() == 1 and value_of(positions).dtype in (torch.int32, torch.int64)
    return positions if is_vector and positions.meta["val"].device == value_of(node).device else None


def _picks_unpacked(node: Node, unpacking: Collection[Node]) -> bool:
    return node in unpacking and bool(_picked_rows(node)) and _behind_views(first_argument(node)) in unpacking


def _behind_views(node: Node) -> Node:
    return _behind_views(first_argument(node)) if _keeps_its_matrices(node) else node


def _keeps_its_matrices(node: Any) -> bool:
    """Whether it is a view that leaves the first dimension alone."""
    if node.target is aten.transpose.int:
        return all(dim % value_of(node).dim() for dim in node.args[1:])
    if node.target is aten.permute.default:
        return node.args[1][0] == 0
    is_reshape = node.target in (aten.view.default, aten._unsafe_view.default) and is_static(value_of(node))
    return is_reshape and value_of(node).shape[:1] == value_of(node.args[0]).shape[:1]


class _Tiles:
    """The tables of one set of groups, as nodes of the new graph. `ends` holds where each group's rows end."""

    def __init__(self, editor: Editor, rows: Node, ends: Node, has_grid: bool) -> None:
        self._call, self._ends, self._groups = editor.call, ends, len(value_of(ends))
        count = value_of(rows).shape[0]
        self._count: Any = count if isinstance(count, int) else editor.call(aten.sym_size.int, rows, 0)
        usual = hint(count) // self._groups // (1 if has_grid else _TILES_OF_AN_EXPERT_ON_A_CPU)
        self.height = min(max(_LOWEST_TILE, next_power_of_two(usual)), _HIGHEST_TILE)
        if isinstance(count, int) and count <= self._groups:  # as in decoding, where most experts have no row
            self.height = 1
        # The expert of each tile; the row that each row of the tiles stands for; and where each row is among those.
        self.experts, self.rows, self.places = self._make_tables()

    def _size(self, function: Any, size: Any, number: int) -> Any:
        return function(size, number) if isinstance(size, int) else self._call(function, size, number)

    def _counting(self, end: Any) -> Node:
        return self._call(aten.arange.default, end, device=value_of(self._ends).device)

    def _groups_ended(self, rows: Node, in_tiles: bool) -> Node:
        """For each of these rows, or first rows of tiles, how many groups come before its own.

        The last group takes all that is left.
        """
        call, others = self._call, self._groups - 1
        ends, rows = call(aten.slice.Tensor, self._ends, 0, 0, others), call(aten.unsqueeze.default, rows, -1)
        if in_tiles:
            starts = call(aten.sub.Tensor, rows, self._counting(others), alpha=self.height)
            return call(aten.sum.dim_IntList, call(aten.lt.Tensor, ends, starts), [-1])
        return call(aten.sum.dim_IntList, call(aten.le.Tensor, ends, rows), [-1])

    def _make_tables(self) -> tuple[Node, Node, Node]:
        """None reads another, so that they can share a launch."""
        call, height, own = self._call, self.height, self._counting(self._count)
        if height == 1:
            return self._groups_ended(own, in_tiles=False), own, own
        last_row = self._size(operator.sub, self._count, 1)
        count = self._size(operator.add, self._size(operator.floordiv, last_row, height), self._groups)
        tiles, tiled_rows = self._counting(count), self._counting(self._size(operator.mul, count, height))

        experts = self._groups_ended(call(aten.mul.Tensor, tiles, height), in_tiles=True)
        passed = self._groups_ended(call(aten.bitwise_and.Scalar, tiled_rows, -height), in_tiles=True)
        rows = call(aten.clamp.default, call(aten.sub.Tensor, tiled_rows, passed, alpha=height), 0, last_row)
        return experts, rows, call(aten.add.Tensor, own, self._groups_ended(own, in_tiles=False), alpha=height)

    def unsorted_places(self, order: Node) -> Node:
        """`places`, for the rows as they were before the sort that gave this `order`."""
        call = self._call
        if not isinstance(self._count, int) or self._count > _MOST_SEARCHED_ROWS:
            return call(aten.index_copy.default, self.places, 0, order, self.places)
        is_it = call(aten.eq.Tensor, order, call(aten.unsqueeze.default, self._counting(self._count), 1))
        return call(aten.sum.dim_IntList, call(aten.mul.Tensor, is_it, self.places), [1])

    def into(self, tensor: Node) -> Node:
        return tensor if self.height == 1 else self._call(aten.index_select.default, tensor, 0, self.rows)

    def out_of(self, tiled: Node) -> Node:
        return tiled if self.height == 1 else self._call(aten.index_select.default, tiled, 0, self.places)


class _Tiled(NamedTuple):
    node: Node
    tiles: _Tiles


class _Tiler:
    """A rule for an `Editor`."""

    def __init__(self, unpacking: Collection[Node], has_grid: bool) -> None:
        self._unpacking, self._has_grid = unpacking, has_grid
        self._tiles: dict[tuple[Node, Any], _Tiles] = {}
        self._tiled: dict[Node, _Tiled] = {}

    def __call__(self, editor: Editor, node: Any) -> Node | None:
        if _is_grouped_by_rows(node):
            return self._noting(node, self._product(editor, node))
        if self._has_grid and (
            half := _half_of_a_product(node, self._unpacking)
        ):  # each program then works out a gate and its value
            return self._noting(node, self._product(editor, *half))
        if node.meta.get(IS_EXCLUDED):
            return None
        if _picks_unpacked(node, self._unpacking):
            return self._picked(editor, node.args[0], partial(_with_table, editor, node))
        sources = [self._tiled[source] for source in node.all_input_nodes if source in self._tiled]
        if not sources or node.op == "output":
            return None
        tiled, tiles = sources[0]
        if is_item(node) or _cuts_columns(node):
            self._tiled[node] = _Tiled(editor.call(node.target, tiled, *node.args[1:]), tiles)
        elif _works_row_by_row(node) and all(source.tiles is tiles for source in sources):
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: self._operand(editor, source, node, tiles))
            return self._noting(node, _Tiled(editor.call(node.target, *args, **kwargs), tiles))
        elif _picked_rows(node) and node.args[0] in self._tiled and tiles.height > 1:
            return editor.call(aten.index_select.default, tiled, 0, _with_table(editor, node, tiles.places))
        elif _undoes_a_sort(node) and node.args[3] in self._tiled:
            places = tiles.unsorted_places(editor.copy(node.args[2]))
            return editor.call(aten.index_select.default, self._tiled[node.args[3]].node, 0, places)
        return None

    def _noting(self, node: Node, tiled: _Tiled) -> Node:
        self._tiled[node] = tiled
        return tiled.tiles.out_of(tiled.node)

    def _product(self, editor: Editor, node: Any, columns: range | None = None) -> _Tiled:
        call, (rows, weights, ends) = editor.call, node.args
        if (key := (ends, expression(value_of(rows).shape[0]))) not in self._tiles:
            self._tiles[key] = _Tiles(editor, editor.copy(rows), editor.copy(ends), self._has_grid)
        tiles, (_, depth, width) = self._tiles[key], value_of(weights).shape
        experts = tiles.experts
        left = self._in_tiles(editor, rows, tiles)
        if not value_of(left).is_contiguous():
            left = call(aten.clone.default, left, memory_format=torch.contiguous_format)
        left = call(aten.view.default, left, [-1, tiles.height, depth])
        if columns:
            some = call(aten.slice.Tensor, editor.copy(weights), 2, columns.start, columns.stop)
            right, width = call(aten.index_select.default, some, 0, experts), len(columns)
        else:
            right = self._picked(editor, weights, lambda stack: call(aten.index_select.default, stack, 0, experts))
        result = call(aten.view.default, call(aten.bmm.default, left, right), [-1, width])
        if node.target.namespace != "aten":  # PyTorch leaves the rows past the last group unwritten; this clears them
            last_end = call(aten.slice.Tensor, editor.copy(ends), 0, -1)
            is_past = call(aten.ge.Tensor, call(aten.unsqueeze.default, tiles.rows, 1), last_end)
            result = call(aten.masked_fill.Scalar, result, is_past, 0)
        return _Tiled(result, tiles)

    def _in_tiles(self, editor: Editor, node: Any, tiles: _Tiles) -> Node:
        if node in self._tiled and self._tiled[node].tiles is tiles:
            return self._tiled[node].node
        if positions := _picked_rows(node):
            return _with_table(editor, node, editor.copy(node.args[0]), tiles.into(editor.copy(positions)))
        return tiles.into(editor.copy(node))

    def _operand(self, editor: Editor, source: Node, reader: Node, tiles: _Tiles) -> Node:
        return self._in_tiles(editor, source, tiles) if _has_the_rows_of(source, reader) else editor.copy(source)

    def _picked(self, editor: Editor, stack: Any, pick: Callable[[Node], Node]) -> Node:
        """Some matrices of a stack. Quantised ones are picked before they are widened."""
        if _keeps_its_matrices(stack):
            is_reshape = stack.target not in (aten.transpose.int, aten.permute.default)
            rest = [[-1, *value_of(stack).shape[1:]]] if is_reshape else stack.args[1:]
            return editor.call(stack.target, self._picked(editor, stack.args[0], pick), *rest)
        if stack in self._unpacking and is_pointwise(stack):

            def operand(source: Node) -> Node:
                return self._picked(editor, source, pick) if _has_the_rows_of(source, stack) else editor.copy(source)

            return editor.call(stack.target, *map_arg(stack.args, operand), **map_arg(stack.kwargs, operand))
        return pick(editor.copy(stack))


def _with_table(editor: Editor, picking: Any, table: Node, positions: Node | None = None) -> Node:
    """What a node of `_picked_rows` does, on another table and perhaps at other positions."""
    positions = positions or editor.copy(_picked_rows(picking) or picking)
    if picking.target is aten.index.Tensor:
        return editor.call(aten.index.Tensor, table, [positions])
    return editor.call(aten.index_select.default, table, 0, positions)


def _has_the_rows_of(source: Node, reader: Node) -> bool:
    """Otherwise it is broadcast along the reader's first dimension."""
    ours, theirs = value_of(source), value_of(reader)
    is_as_deep = isinstance(ours, torch.Tensor) and ours.dim() == theirs.dim()
    return is_as_deep and expression(ours.shape[0]) == expression(theirs.shape[0])


def _half_of_a_product(node: Any, unpacking: Collection[Node]) -> tuple[Node, range] | None:
    """The grouped product and those of its columns, if all that reads it is a split into two halves."""
    split = node.args[0] if is_item(node) else None
    if split is None or not _cuts_columns(split) or not _is_grouped_by_rows(product := split.args[0]):
        return None
    width = value_of(product).shape[1] // 2
    are_halves = [part.shape[1] for part in value_of(split)] == [width, width] and len(product.users) == 1
    if not are_halves or _behind_views(product.args[1]) in unpacking or may_escape(split):
        return None
    return product, range(node.args[1] * width, (node.args[1] + 1) * width)


def _cuts_columns(node: Any) -> bool:
    if node.target not in _CUTS or node.kwargs or len(node.all_input_nodes) > 1:
        return False
    dim = node.args[1:2] if node.target is aten.slice.Tensor else node.args[2:3]
    return dim in ((1,), (-1,))


def _works_row_by_row(node: Node) -> bool:
    if not (is_pointwise(node) and is_deterministic(node)) or not isinstance(result := value_of(node), torch.Tensor):
        return False
    stays = all(getattr(value_of(source), "device", result.device) == result.device for source in node.all_input_nodes)
    return stays and result.dim() == 2 and result.is_floating_point() and hint(result.shape[0]) > 1


def _undoes_a_sort(node: Any) -> bool:
    """Whether it copies rows to the positions that a sort gave, which then cover its whole destination."""
    if node.target is not aten.index_copy.default or node.args[1] != 0:
        return False
    order = node.args[2]
    is_sorted = is_item(order) and order.args[1] == 1 and order.args[0].target in (aten.sort.default, aten.sort.stable)
    return is_sorted and value_of(order).dim() == 1 and _has_the_rows_of(node.args[3], node)
