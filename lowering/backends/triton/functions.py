"""A scheduled nest as Triton source: one jitted function for each launch."""

import keyword
import re
from collections.abc import Sequence
from itertools import accumulate
from math import prod

from torch_autosched.lowering.backends.triton.emit import KernelEmitter
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.limits import (
    MAX_GRID,
    check_annotations,
    check_types,
    launch_option,
    split_grid,
)
from torch_autosched.lowering.backends.triton.reductions import COMBINERS, sums_products_into_a_matrix
from torch_autosched.lowering.backends.triton.repeats import DOUBLED
from torch_autosched.lowering.backends.triton.scans import LOGADDEXP
from torch_autosched.lowering.backends.triton.tiles import TO_E5M2, Scope
from torch_autosched.lowering.codegen.lowered import Descriptor, Launch, Lowered
from torch_autosched.lowering.codegen.plan import KernelPlan
from torch_autosched.lowering.codegen.stages import Stage
from torch_autosched.lowering.codegen.writer import Writer
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.expr import TO_WHOLE_NUMBERS, TRANSCENDENTAL, Buffer, gathers
from torch_autosched.lowering.ir.index import Size
from torch_autosched.lowering.ir.nest import Nest

HEADER = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
_HELPERS = {**COMBINERS, "logaddexp": LOGADDEXP, "to_e5m2": TO_E5M2, "doubled": DOUBLED}
_RESERVED = (*keyword.kwlist, *_HELPERS, "triton", "tl", "libdevice", "range", "float", "interpreter_semantic")
_FLUSHED_BY_THE_LIBRARY = frozenset((*TO_WHOLE_NUMBERS, "fmod", "sqrt", "erf", *TRANSCENDENTAL)) - {"exp", "exp2"}


def lower(nest: Nest, stage: Stage) -> Lowered:
    check_annotations(nest)
    check_types(nest)
    functions = [_Function(kernels, nest) for kernels in stage.launches]
    scratch = stage.workspaces(buffer for f in functions for emitter in f.emitters for buffer in emitter.stored)
    buffers = stage.inputs + stage.outputs + scratch
    suffixes = [""] if len(functions) == 1 else [f"_{number}" for number in range(len(functions))]
    launches = [f.launch(f"{stage.name}_kernel{s}", buffers, stage.sizes) for f, s in zip(functions, suffixes)]
    sections = [
        f"\n\n# grid={launch.grid}, num_warps={launch.num_warps}, num_stages={launch.num_stages}\n{launch.source}"
        for launch in launches
    ]
    source = "".join([preamble(launches), *sections])
    return Lowered(nest.target, source, stage.inputs, stage.outputs, scratch, stage.sizes, (*launches,))


def preamble(launches: Sequence[Launch]) -> str:
    """The imports, and the helpers that these launches call."""
    words = {word for launch in launches for word in re.findall(r"\w+", launch.source)}
    called = (source for name, source in _HELPERS.items() if name in words)
    return HEADER + "".join(f"\n\n{source}" for source in called)


class _Function:
    """Where it holds several kernels, each has its own range of programs."""

    def __init__(self, kernels: Sequence[KernelPlan], nest: Nest) -> None:
        self._kernels, self._out = kernels, Writer(_RESERVED)
        self._descriptors: dict[tuple[Buffer, Descriptor], str] = {}
        self._is_fast = bool(launch_option(kernels, "fast_math", 0))
        gpu = gpu_of(nest.target)
        has_matrices = any(sums_products_into_a_matrix(s) for kernel in kernels for s in kernel.statements)
        self._may_call = not (has_matrices and gpu.has_warp_groups)
        scopes = (Scope(self._out, self._descriptors, self._is_fast, self._may_call) for _ in kernels)
        self.emitters = [KernelEmitter(kernel, gpu, nest.program, scope) for kernel, scope in zip(kernels, scopes)]

    def launch(self, name: str, buffers: Sequence[Buffer], sizes: Sequence[Size]) -> Launch:
        out, accessed = self._out, {buffer for emitter in self.emitters for buffer in emitter.accessed}
        arguments = tuple(position for position, buffer in enumerate(buffers) if buffer in accessed)
        parameters = [out.name(buffers[position], f"{buffers[position].name}_ptr") for position in arguments]
        parameters += [out.name(size, size.name) for size in sizes]
        with out.indented():
            grid = self._bodies()
        statements = [statement for kernel in self._kernels for statement in kernel.statements]
        operations = {name for statement in statements for name in statement.block.compute.operations}
        # `x * s - max(x * s)` must not exceed 0, which it can if only one of the products is rounded.
        has_extremum = any(statement.reducer not in (None, "add") for statement in statements)
        is_softmax = any(statement.reducer == "maxnum" for statement in statements)
        has_lookups = any(any(gathers(value)) for s in statements for value in filter(None, (s.value, s.place)))
        return Launch(
            name,
            f"@triton.jit\ndef {name}({', '.join([*parameters, *self._descriptors.values()])}):\n{out.text()}",
            arguments + tuple(range(len(buffers), len(buffers) + len(sizes))),
            grid,
            num_warps=launch_option(self._kernels, "num_warps", 4),
            num_stages=launch_option(self._kernels, "num_stages", 3),
            descriptors=tuple((buffers.index(buffer), descriptor) for buffer, descriptor in self._descriptors),
            needs_tensor_cores=any(emitter.needs_tensor_cores for emitter in self.emitters),
            has_assertions=has_lookups and self._may_call,
            fuses_multiplications=self._is_fast and not has_extremum,
            flushes_denormals=self._is_fast and is_softmax and operations.isdisjoint(_FLUSHED_BY_THE_LIBRARY),
        )

    def _bodies(self) -> tuple[int, int, int]:
        """Returns the grid."""
        grids = [[prod(loop.var.extent for loop in loops) for loops in split_grid(k)[0]] for k in self._kernels]
        if len(grids) == 1:
            self.emitters[0].emit()
            return grids[0][0], grids[0][1], grids[0][2]
        starts = list(accumulate((x for x, _, _ in grids), initial=0))
        if any(y * z > 1 for _, y, z in grids) or starts[-1] > MAX_GRID[0]:
            raise LoweringError("kernels that share a launch must all fit on its x axis; bind no loop to another")
        for number, (emitter, start, end) in enumerate(zip(self.emitters, starts, starts[1:])):
            branch = "else" if end == starts[-1] else f"{'elif' if start else 'if'} tl.program_id(0) < {end}"
            with self._out.indented(f"{branch}:"):
                emitter.emit(first_program=start)
                # Triton merges branches that end alike, and then holds the shared memory of all of them at once.
                # These lines make each end differently, and give no instruction.
                for _ in range(number if emitter.has_loops else 0):
                    self._out.line(f"tl.assume(tl.program_id(0) >= {start})")
        return starts[-1], 1, 1
