"""A second kernel for a task that can store a large result over an operand that nothing needs afterwards.

A training step's peak of memory is where such tensors meet: logits and their gradient, or a sum and its next value.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from torch.fx import Node

from torch_autosched.faults import Faults
from torch_autosched.graph.constants import may_escape
from torch_autosched.graph.nodes import is_static, left_factor, value_of
from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.lowering.build import make_ready
from torch_autosched.lowering.codegen.overwriting import can_overwrite, stored_over
from torch_autosched.lowering.errors import CompileError, LoweringError, MachineError, ScheduleError
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.search.tuning.choice import TuneResult, replay

FEWEST_BYTES = 64 << 20  # a smaller result is not worth a second kernel


class Overwriter:
    """The search and all files know only the task itself, so they suit any graph."""

    def __init__(self, faults: Faults) -> None:
        self._faults = faults
        self._built: dict[Hashable, Kernel | None] = {}

    def kernels(self, extraction: Extraction, generated: Mapping[Site, TuneResult]) -> dict[Site, Kernel]:
        """For all the generated sites. One whose kernel overwrites is replaced by a site that says so."""
        spending = _Spending(extraction, generated)
        return dict(self._chosen(site, result, spending) for site, result in generated.items())

    def _chosen(self, site: Site, result: TuneResult, spending: _Spending) -> tuple[Site, Kernel]:
        assert result.kernel
        program, positions = result.task.program, list(site.outputs.values())
        for node, position in ((node, n) for node, n in site.outputs.items() if positions.count(n) == 1):
            for argument, view in spending.room_for(node, site):
                if kernel := self._kernel(result, program.results[position], program.inputs[view]):
                    outputs = {other: n - (n > position) for other, n in site.outputs.items() if other is not node}
                    return replace(site, outputs=outputs, stored_over={node: argument}), kernel
        return site, result.kernel

    def _kernel(self, result: TuneResult, output: Buffer, spent: Buffer) -> Kernel | None:
        assert result.schedule
        if (key := (result.schedule, output, spent)) not in self._built:
            self._built[key], task = None, result.task
            with (
                self._faults.contained(f"building {task.name} to work in place", "its results take new memory"),
                suppress(ScheduleError, LoweringError, MachineError, CompileError),
            ):
                if can_overwrite(result.schedule.mod, output, spent):
                    twin = replace(task, program=stored_over(task.program, output, spent), library=None)
                    kernel = Kernel(replay(twin, result.schedule.trace))
                    make_ready(kernel.lowered)
                    self._built[key] = kernel
        return self._built[key]


class _Spending:
    """Which tensors of a graph are read for the last time, and where."""

    def __init__(self, extraction: Extraction, generated: Mapping[Site, TuneResult]) -> None:
        self._extraction = extraction
        self._runs_at = {node: site.nodes[-1] for site in generated for node in site.nodes}
        self._from_kernels = {node for site in generated for node in site.outputs}

    def room_for(self, result: Node, site: Site) -> Iterator[tuple[Node, int]]:
        """Each argument that is just like the result and is spent by the site, with its position among the inputs."""
        tensor, views = value_of(result), site.task.signature.views
        if not is_static(tensor) or tensor.numel() * tensor.itemsize < FEWEST_BYTES:
            return
        for number, argument in enumerate(site.arguments):
            given = value_of(argument)
            if not is_static(given) or (given.shape, given.stride()) != (tensor.shape, tensor.stride()):
                continue
            is_seen_once = [view for view in views if view[0] == number] == [(number, 0)]
            if is_seen_once and self._is_ours(argument) and self._is_read_by(argument, site.nodes[-1]):
                yield argument, views.index((number, 0))

    def _is_ours(self, node: Node) -> bool:
        """Whether each call makes its memory anew, and nothing outside the graph sees that."""
        is_kept = node in self._extraction.constants or node in self._extraction.frozen
        return (node in self._from_kernels or bool(left_factor(node))) and not is_kept and not may_escape(node)

    def _is_read_by(self, node: Node, end: Node) -> bool:
        return all(
            self._is_read_by(user, end) if user in self._extraction.base_of else self._runs_at.get(user, user) <= end
            for user in node.users
        )
