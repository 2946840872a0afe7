"""Programs as JSON. Databases store this form, so it may gain fields but never change one."""

from typing import Any

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import (
    ARITY,
    Buffer,
    Const,
    Expr,
    Gather,
    IndexValue,
    Load,
    Op,
    apply,
    const,
    nodes,
)
from torch_autosched.lowering.ir.index import Div, Index, Scaled, Size, Var, as_index, less_than, weighted_sum
from torch_autosched.lowering.ir.program import Compute, Program
from torch_autosched.lowering.ir.scan import Scan
from torch_autosched.lowering.ir.write import Write


def program_to_json(program: Program) -> dict[str, Any]:
    multiples = {size.name: size.multiple for size in program.sizes if size.multiple > 1}
    return {
        "name": program.name,
        "precision": program.precision,
        "sizes": {size.name: size.hi for size in program.sizes},
        "inputs": [buffer_to_json(buffer) for buffer in program.inputs],
        "computes": [_compute_to_json(compute) for compute in program.computes],
        "outputs": [buffer.name for buffer in program.outputs],
        **({"multiples": multiples} if multiples else {}),
        **({"frozen": sorted(program.frozen)} if program.frozen else {}),
        **({"writes": list(map(_write_to_json, program.writes))} if program.writes else {}),
        **({"scans": [[s.output.name, s.dim, s.combiner] for s in program.scans]} if program.scans else {}),
    }


def program_from_json(data: dict[str, Any]) -> Program:
    multiples = data.get("multiples", {})
    sizes = {name: Size(name, int(most) + 1, int(multiples.get(name, 1))) for name, most in data["sizes"].items()}
    inputs = tuple(buffer_from_json(entry, sizes) for entry in data["inputs"])
    buffers = {buffer.name: buffer for buffer in inputs}
    computes = []
    for entry in data["computes"]:
        computes.append(compute := _compute_from_json(entry, buffers, sizes))
        buffers[compute.output.name] = compute.output
    outputs = tuple(buffers[name] for name in data["outputs"])
    frozen = frozenset(data.get("frozen", ()))
    writes = tuple(_write_from_json(entry, buffers, sizes) for entry in data.get("writes", ()))
    scans = tuple(Scan(buffers[name], int(dim), combiner) for name, dim, combiner in data.get("scans", ()))
    return Program(data["name"], inputs, tuple(computes), outputs, data["precision"], {}, frozen, writes, scans)


def _write_to_json(write: Write) -> dict[str, Any]:
    axes = [[axis.name, axis.extent] for axis in write.axes]
    plain = {"source": write.source.name, "axes": axes, "place": _expr_to_json(write.place)}
    return plain | ({"reducer": write.reducer, "in_order": write.in_order} if write.reducer or write.in_order else {})


def _write_from_json(data: dict[str, Any], buffers: dict[str, Buffer], sizes: dict[str, Size]) -> Write:
    axes = tuple(Var(name, int(extent)) for name, extent in data["axes"])
    place = _expr_from_json(data["place"], buffers, {axis.name: axis for axis in (*axes, *sizes.values())})
    if not isinstance(place, Load | Gather):
        raise DefinitionError(f"the place of {data['source']} is no element of an input")
    return Write(buffers[data["source"]], axes, place, data.get("reducer"), bool(data.get("in_order")))


def buffer_to_json(buffer: Buffer) -> dict[str, Any]:
    return {
        "name": buffer.name,
        "shape": [n if isinstance(n, int) else n.name for n in buffer.extents],
        "strides": [n if isinstance(n, int) else n.name for n in buffer.steps],
        "dtype": buffer.dtype.name,
        "aligned": buffer.aligned,
    }


def buffer_from_json(data: dict[str, Any], sizes: dict[str, Size]) -> Buffer:
    shape, strides = ([sizes[n] if isinstance(n, str) else int(n) for n in data[key]] for key in ("shape", "strides"))
    return Buffer.of(data["name"], shape, strides, DType(data["dtype"]), bool(data["aligned"]))


def _expr_to_json(expr: Expr) -> list[Any]:
    """A flat list, in which an operation names its operands by position."""
    positions = {node: position for position, node in enumerate(nodes(expr))}

    def encode(node: Expr) -> list[Any]:
        match node:
            case Const(literal, dtype):
                return ["const", literal, dtype.name]
            case IndexValue(index, dtype):
                return ["index", _index_to_json(index), dtype.name]
            case Gather(table, dims, args, wraps):
                return ["gather", list(dims), [positions[arg] for arg in args], wraps, *encode(table)[1:]]
            case Load(buffer, indices):
                return ["load", buffer.name, *map(_index_to_json, indices)]
            case Op("cast", (operand,), dtype):
                return ["cast", positions[operand], dtype.name]
        assert isinstance(node, Op)
        return [node.name, *(positions[arg] for arg in node.args)]

    return [encode(node) for node in positions]


def _compute_to_json(compute: Compute) -> dict[str, Any]:
    return {
        "name": compute.name,
        "output": buffer_to_json(compute.output),
        "axes": [[axis.name, axis.extent] for axis in compute.axes],
        "reduce_axes": [[axis.name, axis.extent] for axis in compute.reduce_axes],
        "reducer": compute.reducer,
        "domain": [[_index_to_json(guard.index), guard.bound] for guard in compute.domain],
        "body": _expr_to_json(compute.body),
    }


def _compute_from_json(data: dict[str, Any], buffers: dict[str, Buffer], sizes: dict[str, Size]) -> Compute:
    axes = tuple(Var(name, int(extent)) for name, extent in data["axes"])
    reduce_axes = tuple(Var(name, int(extent)) for name, extent in data["reduce_axes"])
    by_name = {axis.name: axis for axis in (*axes, *reduce_axes, *sizes.values())}
    body, output = _expr_from_json(data["body"], buffers, by_name), buffer_from_json(data["output"], sizes)
    domain = tuple(
        g for index, bound in data["domain"] for g in less_than(_index_from_json(index, by_name), int(bound))
    )
    return Compute(data["name"], output, axes, body, reduce_axes, data["reducer"], domain)


def _expr_from_json(data: list[Any], buffers: dict[str, Buffer], by_name: dict[str, Var]) -> Expr:
    body: list[Expr] = []
    for entry in data:
        match entry:
            case ["const", literal, dtype]:
                body.append(const(Const(literal, DType(dtype)).value, DType(dtype)))
            case ["index", index, dtype]:
                body.append(IndexValue(_index_from_json(index, by_name), DType(dtype)))
            case ["gather", dims, args, wraps, name, *indices]:
                table = buffers[name][tuple(_index_from_json(index, by_name) for index in indices)]
                body.append(Gather(table, tuple(map(int, dims)), tuple(body[arg] for arg in args), bool(wraps)))
            case ["load", name, *indices]:
                body.append(buffers[name][tuple(_index_from_json(index, by_name) for index in indices)])
            case ["cast", operand, dtype]:
                body.append(body[operand].to(DType(dtype)))
            case [name, *_] if name not in ARITY:
                raise DefinitionError(f"there is no operation {name!r}")
            case [name, *operands]:
                body.append(apply(name, *(body[operand] for operand in operands)))
    return body[-1]


def _index_to_json(index: Index) -> list[Any]:
    """`[constant, [coefficient, axis], [coefficient, "//" or "%", index, divisor], ...]`"""
    terms = [
        [coefficient, atom.name]
        if isinstance(atom, Var)
        else [coefficient, "//" if isinstance(atom, Div) else "%", _index_to_json(atom.operand), atom.divisor]
        for atom, coefficient in index.terms
        if not isinstance(atom, Scaled)  # which only offsets hold
    ]
    return [index.constant, *terms]


def _index_from_json(data: list[Any], axes: dict[str, Var]) -> Index:
    parts = [(as_index(int(data[0])), 1)]
    for coefficient, kind, *rest in data[1:]:
        if rest:
            operand, divisor = _index_from_json(rest[0], axes), int(rest[1])
            parts.append((operand // divisor if kind == "//" else operand % divisor, int(coefficient)))
        else:
            parts.append((axes[kind].index, int(coefficient)))
    return weighted_sum(tuple(parts))
