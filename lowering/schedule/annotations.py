"""Primitives that attach settings to blocks and loops. The set of keys is closed, so none is ignored."""

from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop
from torch_autosched.lowering.schedule.instruction import Refusal, primitive


@primitive(inputs={"block_or_loop": Block | Loop, "ann_key": str, "ann_val": int | str})
def annotate(nest: Nest, block_or_loop: Block | Loop, ann_key: str, ann_val: int | str) -> None:
    """Set one of the target's keys on a block or a loop."""
    keys = nest.target.backend.annotation_keys
    if ann_key not in keys:
        raise Refusal(f"{nest.target.kind} has no key {ann_key!r}; use one of {', '.join(keys)}", block_or_loop)
    key = keys[ann_key]
    if not isinstance(block_or_loop, key.on):
        raise Refusal(f"put {ann_key} on a {key.on[0].__name__.lower()}", block_or_loop)
    if ann_val not in key.values:
        raise Refusal(f"use one of {list(key.values)} for {ann_key}, not {ann_val!r}", block_or_loop)
    block_or_loop.annotations[ann_key] = ann_val if isinstance(ann_val, str) else int(ann_val)


@primitive(inputs={"block_or_loop": Block | Loop, "ann_key": str})
def unannotate(nest: Nest, block_or_loop: Block | Loop, ann_key: str) -> None:
    """Remove a key that `annotate` set."""
    if ann_key not in block_or_loop.annotations:
        present = ", ".join(block_or_loop.annotations) or "none"
        raise Refusal(f"{block_or_loop} has no {ann_key!r}; use a key that it has ({present})", block_or_loop)
    del block_or_loop.annotations[ann_key]


@primitive()
def enter_postproc(nest: Nest) -> None:
    """End the searchable part of the trace. A search drops what follows, and runs its post-processors."""
