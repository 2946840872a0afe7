"""The rewrites that a graph goes through before its tasks are extracted."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection

from torch.fx import GraphModule

from torch_autosched.faults import Faults
from torch_autosched.graph.nodes import IS_EXCLUDED
from torch_autosched.graph.partition.group import objection_to
from torch_autosched.graph.passes.block_extrema import find_extrema_in_blocks
from torch_autosched.graph.passes.channels_last import use_channels_last
from torch_autosched.graph.passes.counted_rows import pad_counted_rows
from torch_autosched.graph.passes.duplicates import merge_duplicates
from torch_autosched.graph.passes.experts import tile_experts
from torch_autosched.graph.passes.fills import detach_fills
from torch_autosched.graph.passes.flat_rows import flatten_rows
from torch_autosched.graph.passes.folding import fold_weights
from torch_autosched.graph.passes.gather_first import gather_before_log_softmax
from torch_autosched.graph.passes.in_place import write_in_place
from torch_autosched.graph.passes.narrowing import narrow_rows
from torch_autosched.graph.passes.repeated_casts import repeat_casts
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.passes.siblings_first import put_siblings_first
from torch_autosched.graph.passes.updates import group_updates
from torch_autosched.graph.writes import has_other_mutations
from torch_autosched.ops.definition import DEFINITIONS


def rewritten(
    module: GraphModule, setting: Setting, faults: Faults, skipped: Collection[str] = ()
) -> tuple[GraphModule, list[str]]:
    """A graph with the same inputs and results, and the names of the passes that changed it."""
    # A pass could replace a call that must raise with others that do not.
    is_rejected = (node.target in DEFINITIONS and objection_to(node) for node in module.graph.nodes)
    if has_other_mutations(module.graph) or any(is_rejected):
        return module, []
    applied = []
    for name, rewrite in PASSES.items():
        with faults.contained(f"the graph pass {name}", "the graph is used without it"):
            result = module if name in skipped else rewrite(module, setting)
            # What a pass made of an excluded operator would no longer be excluded.
            if result is not module and _excluded(result) >= _excluded(module):
                module = result
                applied.append(name)
    return module, applied


def _excluded(module: GraphModule) -> Counter[object]:
    nodes = (node for node in module.graph.nodes if node.meta.get(IS_EXCLUDED))
    return Counter(node.target for node in nodes if node.target in DEFINITIONS)


# In order. Each leaves its argument as it was, and returns that very module if it has nothing to do.
PASSES: dict[str, Callable[[GraphModule, Setting], GraphModule]] = {
    "merge_duplicates": lambda module, _: merge_duplicates(module),
    "tile_experts": tile_experts,
    "detach_fills": lambda module, _: detach_fills(module),
    "pad_counted_rows": lambda module, _: pad_counted_rows(module),
    "narrow_rows": narrow_rows,
    "fold_weights": fold_weights,
    "channels_last": use_channels_last,
    "gather_first": gather_before_log_softmax,
    "block_extrema": find_extrema_in_blocks,
    "flatten_rows": flatten_rows,
    "repeat_casts": repeat_casts,
    "group_updates": group_updates,
    "write_in_place": write_in_place,  # it and those before it take every write to stand at the graph's end
    "siblings_first": put_siblings_first,
}
