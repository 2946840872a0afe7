"""The invariants that every primitive keeps, checked after each step of a schedule in debug mode."""

from typing import get_args

from torch_autosched.lowering.errors import ScheduleError
from torch_autosched.lowering.ir.index import variables
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.lowering.ir.tree import Block, Loop, LoopKind, Node, kernel_of, loops_around, walk


def verify(nest: Nest) -> None:
    def require(condition: object, problem: str, node: Node) -> None:
        if not condition:
            raise ScheduleError(f"the nest is broken: {node} {problem}\n\n{nest.format([node])}")

    loop_names: set[str] = set()
    written = set(nest.program.inputs)
    for node in walk(nest.root):
        if isinstance(node, Loop):
            if node.kind not in get_args(LoopKind):
                raise ScheduleError(f"the nest is broken: the kind of {node} must be one of {get_args(LoopKind)}")
            require(node.children, "is empty", node)
            require(all(child.parent is node for child in node.children), "has a child with another parent", node)
            require(node is nest.root or node.name not in loop_names, "has the name of another loop", node)
            loop_names.add(node.name)
            continue
        around = loops_around(node)
        require(set(node.bindings) == set(node.compute.all_axes), "does not bind each axis once", node)
        used = variables([*node.bindings.values(), *(guard.index for guard in node.guards)])
        require(
            used <= {*(loop.var for loop in around), *nest.program.sizes}, "uses a loop that does not enclose it", node
        )
        require(not node.spatial_vars & node.reduce_vars, "has a loop that is both spatial and reducing", node)
        racing = any(loop.kind == "parallel" and loop.var in node.reduce_vars for loop in around)
        require(not racing, "is reduced by a parallel loop", node)
        require(written.issuperset(node.compute.reads), "reads a buffer before it is written", node)
        require(
            (node.output in written) == (node.role in ("update", "rescale")), "is not its buffer's one producer", node
        )
        written.add(node.output)
        for consumer in nest.consumers(node):
            require(_may_read(node, consumer), f"reads {node} where that is incomplete", consumer)
    require(written.issuperset(nest.program.outputs), "leaves an output unwritten", nest.root)


def _may_read(producer: Block, consumer: Block) -> bool:
    if producer.on_demand and kernel_of(producer) is not kernel_of(consumer):
        return False
    return consumer.role in ("running", "rescale") or not any(
        loop.var in producer.reduce_vars for loop in loops_around(consumer)
    )
