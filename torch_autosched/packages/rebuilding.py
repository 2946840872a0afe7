"""Compile a package's kernels again from their traces, for a machine that cannot run its native code."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch_autosched.exports.entry import Entry
from torch_autosched.lowering.build import compile_to_cache, lower
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.measure.workers.waiting import map_concurrently
from torch_autosched.search.tuning.choice import replay, require_fit


def rebuilt(manifest: dict[str, Any], packaged: Sequence[Lowered], target: Target) -> list[Lowered]:
    """Each takes and gives the same buffers as the packaged one, so the graphs and their frozen values stay valid."""

    def built(data: Any) -> Lowered:
        entry = Entry.from_json(data)
        require_fit(schedule := replay(replace(entry.task(), target=target), entry.trace))
        compile_to_cache(lowered := lower(schedule.mod))
        return lowered

    tasks = list(map_concurrently(built, manifest["tasks"], len(os.sched_getaffinity(0))))
    parts = [tasks[kernel["task"]].parts[kernel["part"]] for kernel in manifest["kernels"]]
    for new, old, kernel in zip(parts, packaged, manifest["kernels"]):
        if (new.inputs, new.outputs) != (old.inputs, old.outputs):
            raise LoweringError(f"{manifest['tasks'][kernel['task']]['name']} would lay out its tensors differently")
    return parts
