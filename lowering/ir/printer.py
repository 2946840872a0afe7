"""Loop nests as indented, Python-like text."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from torch_autosched.lowering.ir.expr import Buffer, Const, Expr, Gather, IndexValue, Load, Op, nodes, substitute
from torch_autosched.lowering.ir.index import substitute_guards
from torch_autosched.lowering.ir.program import Program
from torch_autosched.lowering.ir.tree import Block, Loop, Node

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "eq": "==", "ne": "!=", "lt": "<", "le": "<="}
_LOOP_WORDS = {"serial": "range", "unrolled": "unrolled", "parallel": "parallel", "vector": "vectorized"}


def format_kernels(program: Program, kernels: Sequence[Node], marked: Collection[Node]) -> str:
    inputs = ", ".join(f"{buffer.name}: {format_buffer(buffer)}" for buffer in program.inputs)
    outputs = ", ".join(f"{buffer.name}: {format_buffer(buffer)}" for buffer in program.outputs)
    lines = [f"def {program.name}({inputs}) -> ({outputs}):"]
    for write in program.writes:
        element = ", ".join(axis.name for axis in write.axes)
        how = f"is combined by {write.reducer} with" if write.reducer else "is stored at"
        order = ", in order" if write.in_order else ""
        lines.append(f"    # {write.source.name}[{element}] {how} {format_expr(write.place)}{order}")
    for scan in program.scans:
        lines.append(f"    # {scan.output.name} is scanned by {scan.combiner} along dimension {scan.dim}")
    for kernel in kernels:
        lines += _lines(kernel, 1, marked)
    return "\n".join(lines)


def format_buffer(buffer: Buffer) -> str:
    dense = Buffer.dense(buffer.name, buffer.shape, buffer.dtype).strides
    is_dense = all(size == 1 or a == b for size, a, b in zip(buffer.shape, buffer.strides, dense))
    sizes = ", ".join(str(n) if isinstance(n, int) else f"{n.name} <= {n.hi}" for n in buffer.extents)
    return f"{buffer.dtype}[{sizes}]" + ("" if is_dense else f" strides {buffer.strides}")


def _lines(node: Node, depth: int, marked: Collection[Node]) -> Iterator[str]:
    indent = "    " * depth
    text = _loop_header(node) if isinstance(node, Loop) else _block_statement(node)
    notes = [f"{key}={value}" for key, value in node.annotations.items()]
    if isinstance(node, Block):
        notes = [f"block {node.name}", *([node.scope] if node.scope else []), *notes]
        if node.launched_with:
            notes.append(f"launched with {node.launched_with}")
        if node.intrinsic:
            notes.append(f"on {node.intrinsic}")
        notes += [f"stride {dim} % {factor} == {offset}" for dim, factor, offset in node.alignment]
    yield indent + text + (f"  # {', '.join(notes)}" if notes else "")
    if node in marked:
        yield indent + "^" * len(text)
    if isinstance(node, Loop):
        for child in node.children:
            yield from _lines(child, depth + 1, marked)


def _loop_header(loop: Loop) -> str:
    word = _LOOP_WORDS[loop.kind] if loop.grid_axis is None else f"blockIdx.{'xyz'[loop.grid_axis]}"
    return f"for {loop.name} in {word}({loop.extent}):"


def _block_statement(block: Block) -> str:
    compute = block.compute
    assign = {None: "=", "add": "+="}.get(compute.reducer, f"{compute.reducer}=")
    text = f"{format_expr(block.store)} {assign} {format_expr(substitute(compute.body, block.bindings))}"
    guards = block.guards + substitute_guards(compute.domain, block.bindings)
    return f"if {' and '.join(map(str, guards))}: {text}" if guards else text


def format_expr(expr: Expr) -> str:
    """A value that is used twice is named with `:=`, so that the text grows no faster than the expression."""
    uses = Counter(arg for node in nodes(expr) if isinstance(node, Op) for arg in node.args)
    names: dict[Expr, str] = {}

    def text(node: Expr, nested: bool = False) -> str:
        match node:
            case Const():
                return node.text
            case IndexValue(index):
                return f"({index})"
            case Load(buffer, indices):
                return f"{buffer.name}[{', '.join(map(str, indices))}]"
            case Gather(table, dims, positions):
                indices_by_dim = dict(enumerate(map(str, table.indices))) | dict(zip(dims, map(text, positions)))
                return f"{table.buffer.name}[{', '.join(indices_by_dim.values())}]"
        assert isinstance(node, Op)
        if node in names:
            return names[node]
        if node.name in _INFIX:
            result = f" {_INFIX[node.name]} ".join(text(arg, nested=True) for arg in node.args)
        else:
            result = f"{node.dtype if node.name == 'cast' else node.name}({', '.join(map(text, node.args))})"
        if uses[node] > 1:
            names[node] = f"t{len(names)}"
            return f"({names[node]} := {result})"
        return f"({result})" if nested and node.name in _INFIX else result

    return text(expr)
