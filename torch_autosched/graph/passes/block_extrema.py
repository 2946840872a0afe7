"""Find where a long row's extremum is in one pass over memory.

The operators' definition reads a row twice: for the extremum, and for its first position. Here one pass finds the
extremum of each block of the row, and only the first block that holds the best is read again.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch.fx import GraphModule, Node

from torch_autosched.graph.nodes import ALGORITHM, CARRIED, first_argument, is_item, is_static, value_of
from torch_autosched.graph.passes.editor import Editor
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.sizes import hint
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.index import ceil_div

aten = torch.ops.aten
LONG_ROW = 1 << 14  # elements. A shorter one stays in registers or a cache between two passes.
BLOCK = 1 << 8
FEWEST_FOR_LAUNCHES = 1 << 22  # elements of all rows. Fewer stay in a GPU's cache, and are not worth two more launches.
_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64)
_TAKES_THE_LARGEST = {aten.argmax.default: True, aten.max.dim: True, aten.argmin.default: False, aten.min.dim: False}


def find_extrema_in_blocks(module: GraphModule, setting: Setting) -> GraphModule:
    fewest = FEWEST_FOR_LAUNCHES if setting.target.backend.has_grid else 0
    searches = {node for node in module.graph.nodes if _searches_a_long_row(node)}
    if not (searches := {node for node in searches if hint(value_of(first_argument(node)).numel()) >= fewest}):
        return module
    in_blocks = cache(_in_blocks)

    def rule(editor: Editor, node: Any) -> Node | None:
        if is_item(node) and node.args[0] in searches:
            return in_blocks(editor, node.args[0])[node.args[1]]
        return in_blocks(editor, node)[1] if node in searches and isinstance(value_of(node), torch.Tensor) else None

    return Editor(module, rule).edited()


def _dim_of(node: Any) -> int | None:
    return node.args[1] if node.args[1:] else None


def _searches_a_long_row(node: Any) -> bool:
    if node.target not in _TAKES_THE_LARGEST or node.kwargs:
        return False
    x, dim = value_of(node.args[0]), _dim_of(node)
    if x.dtype not in _TYPES or not x.dim() or sum(not isinstance(size, int) for size in x.shape) > 1:
        return False
    if dim is None:
        return is_static(x) and x.is_contiguous() and x.numel() >= LONG_ROW
    is_empty = any(isinstance(size, int) and not size for size in x.shape)
    return isinstance(x.shape[dim], int) and x.shape[dim] >= LONG_ROW and not is_empty


def _in_blocks(editor: Editor, node: Any) -> tuple[Node, Node]:
    """The extrema and their positions."""

    def call(target: Any, *args: Any, **kwargs: Any) -> Node:
        added = editor.call(target, *args, **kwargs)
        added.meta[CARRIED] = {ALGORITHM: "block_extrema"}
        return added

    x, dim, is_largest = editor.copy(node.args[0]), _dim_of(node), _TAKES_THE_LARGEST[node.target]
    extremum, search = (
        (aten.amax.default, aten.argmax.default) if is_largest else (aten.amin.default, aten.argmin.default)
    )
    if dim is None:
        x = call(aten.view.default, x, [-1])
    tensor = value_of(x)
    along, shape = (dim or 0) % tensor.dim(), [size if isinstance(size, int) else -1 for size in tensor.shape]
    length, later = shape[along], tensor.dim() - 1 - along

    padded, count = x, ceil_div(length, BLOCK)
    if missing := count * BLOCK - length:
        worst = DType.of(tensor.dtype).limits[not is_largest]
        padded = call(aten.constant_pad_nd.default, x, [0, 0] * later + [0, missing], worst)
    blocks = call(aten.view.default, padded, [*shape[:along], count, BLOCK, *shape[along + 1 :]])
    start = call(aten.mul.Tensor, call(search, call(extremum, blocks, [along + 1]), along, True), BLOCK)

    offsets = call(aten.view.default, call(aten.arange.default, BLOCK, device=tensor.device), [BLOCK] + [1] * later)
    places = call(aten.clamp.default, call(aten.add.Tensor, start, offsets), None, length - 1)
    block = call(aten.gather.default, x, along, places)
    found = call(extremum, block, [along], True), call(aten.add.Tensor, start, call(search, block, along, True))

    def shaped(result: Node) -> Node:
        if dim is None:
            return call(aten.view.default, result, list(value_of(node).shape))
        return result if node.args[2:] and node.args[2] else call(aten.squeeze.dim, result, along)

    return shaped(found[0]), shaped(found[1])
