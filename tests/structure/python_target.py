"""A whole third target, from outside the package: kernels are plain Python loops over float32 sums of products."""

import ctypes

from torch_autosched.lowering.backends.interface import Backend
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.codegen.plan import For
from torch_autosched.lowering.codegen.writer import Writer
from torch_autosched.lowering.errors import LoweringError
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Load, Op
from torch_autosched.search.rules.protocols import Phase
from torch_autosched.search.targets.interface import TargetTuner
from torch_autosched.search.targets.registry import register_target


class PythonBackend(Backend):
    name = "python"
    language = "python"

    def emit(self, nest, stage):
        out, buffers = Writer(["kernel", "range"]), stage.inputs + stage.outputs
        with out.indented(f"def kernel({', '.join(out.name(buffer, buffer.name) for buffer in buffers)}):"):
            for buffer in stage.outputs:
                out.line(f"{out.name(buffer, buffer.name)}[:] = [0] * {buffer.span}")
            for kernel in stage.kernels:
                write_steps(kernel.body, out)
        return Lowered(nest.target, out.text(), stage.inputs, stage.outputs, workspaces=(), sizes=())

    def load(self, calls):
        def run(starts, device):
            for part, places in calls:
                exec(part.source, found := {})
                addresses = (starts[position] + offset for position, offset in places)
                found["kernel"](*((ctypes.c_float * b.span).from_address(a) for b, a in zip(part.buffers, addresses)))

        return run


def write_steps(steps, out):
    def index(value):
        return value.format(lambda var: out.name(var, var.name))

    def text(value):
        match value:
            case Load(buffer) if buffer.dtype is DType.float32:
                return f"{out.name(buffer, buffer.name)}[{index(value.offset)}]"
            case Op("mul", (left, right)):
                return f"{text(left)} * {text(right)}"
        raise LoweringError("it can only multiply float32 values")

    for step in steps:
        if isinstance(step, For):
            with out.indented(f"for {index(step.var.index)} in range({step.var.extent}):"):
                write_steps(step.body, out)
        elif step.reducer != "add" or step.tile or step.guards or step.term_guards:
            raise LoweringError("it can only add up scalars, in loops that end evenly")
        else:
            out.line(f"{text(step.store)} += {text(step.value)}")


class SplitRows:
    def apply(self, sch, block):
        if as_contraction(sch.get(block).compute):
            rows, *others = sch.get_loops(block)
            _, tile = sch.split(rows, [None, sch.sample_categorical([1, 2, 4, 8], decision=0)])
            sch.reorder(*others, tile)
        return [sch]


class PythonTuner(TargetTuner):
    rules = {Phase.CONTRACTIONS: SplitRows()}  # noqa: RUF012


register_target(PythonBackend(), PythonTuner())
