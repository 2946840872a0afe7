"""A program with run-time sizes, as the fixed one that it is at one setting of them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch_autosched.lowering.ir.expr import Expr, Gather, Load, rewrite, substitute
from torch_autosched.lowering.ir.index import ZERO, Index, Size, Var, as_index
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.ir.write import Write


def specialise(program: Program, values: Mapping[Size, int]) -> Program:
    if not program.sizes:
        return program
    constants: dict[Var, Index] = {size: as_index(value) for size, value in values.items()}

    def leaf(node: Expr) -> Expr:
        if isinstance(node, Gather):
            return Gather(Load(node.table.buffer.at(values), node.table.indices), node.dims, node.args, node.wraps)
        return Load(node.buffer.at(values), node.indices) if isinstance(node, Load) else node

    def fixed(compute: Compute) -> Compute:
        axes = {axis: axis for axis in compute.all_axes}
        for guard in compute.domain + compute.store.run_time_bounds:  # each is `axis - size < 0`
            (axis,) = guard.index.vars - constants.keys()
            axes[axis] = Var(axis.name, guard.bound - guard.index.substitute(constants | {axis: ZERO}).constant)
        body = rewrite(substitute(compute.body, constants | {old: new.index for old, new in axes.items()}), leaf)
        spatial, reducing = (tuple(axes[axis] for axis in group) for group in (compute.axes, compute.reduce_axes))
        return Compute(compute.name, compute.output.at(values), spatial, body, reducing, compute.reducer)

    inputs, outputs = (tuple(buffer.at(values) for buffer in group) for group in (program.inputs, program.outputs))
    computes = {compute.output: fixed(compute) for compute in program.computes}

    def fixed_write(write: Write) -> Write:
        copy = computes[write.source]
        place = rewrite(substitute(write.place_of(copy.store.indices), constants), leaf)
        assert isinstance(place, Load | Gather)
        return replace(write, source=copy.output, axes=copy.axes, place=place)

    writes = tuple(map(fixed_write, program.writes))
    scans = tuple(replace(scan, output=scan.output.at(values)) for scan in program.scans)
    return replace(program, inputs=inputs, computes=(*computes.values(),), outputs=outputs, writes=writes, scans=scans)
