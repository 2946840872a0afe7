"""The bytes that one launch moves: each element that it reads or writes, once. Caches are ignored."""

from collections import Counter
from math import prod

from torch._inductor.dependencies import MemoryDep
from torch._inductor.virtualized import V

from torch_autosched.lowering.codegen.stages import stages
from torch_autosched.lowering.ir.expr import free_vars, gathers, loads

_PICKING = ("embedding", "gather", "index", "index_select")  # they read as much of their first argument as they return
_PLACING = ("index_copy_", "_index_put_impl_", "scatter_")  # they write as much of it as their last one holds


def _distinct_elements(shape, strides):
    return prod(int(size) for size, stride in zip(shape, strides) if stride != 0)


def of_aten(launch):
    arguments, results = (
        [_distinct_elements(tensor.shape, tensor.stride()) * tensor.itemsize for tensor in tensors]
        for tensors in (launch.arguments, launch.results)
    )
    if launch.name in _PICKING + _PLACING:
        arguments[0] = min(arguments[0], (results or arguments)[-1])
    return sum(arguments) + sum(results)


def of_generated(schedule, lowered):
    """For each launch of one of our kernels."""
    _, stage = stages(schedule.mod)
    signature, inputs = schedule.task.signature, schedule.task.program.inputs
    # Several views of one argument are together no larger than that.
    owners = {view: signature.arguments[argument] for view, (argument, _) in zip(inputs, signature.views)}

    def size(buffer):
        return _distinct_elements(buffer.shape, buffer.strides)

    def launch_bytes(kernels, launch):
        positions = [*launch.arguments, *(position for position, _ in launch.descriptors)]
        in_memory = {lowered.buffers[position] for position in positions if position < len(lowered.buffers)}
        written, read = Counter(), Counter()
        for statement in (statement for kernel in kernels for statement in kernel.statements):
            written[statement.destination] = size(statement.store.buffer)
            for value in statement.read_values:
                read.update({load.buffer: size(load.buffer) for load in loads(value)})
            for gather in gathers(statement.value):
                read[gather.table.buffer] += prod(var.extent for var in free_vars(gather))
        by_owner = Counter()
        for buffer in in_memory.intersection(read):
            if buffer in owners or buffer not in written:
                by_owner[owners.get(buffer, buffer)] += min(read[buffer], size(buffer))
        total = sum(min(count, size(owner)) * owner.dtype.bytes for owner, count in by_owner.items())
        return total + sum(written[buffer] * buffer.dtype.bytes for buffer in in_memory)

    return [launch_bytes(*pair) for pair in zip(stage.launches, lowered.launches, strict=True)]


def of_inductors(node):
    """For a node of Inductor's scheduler that becomes a Triton kernel. Only while its graph is being compiled."""
    graph, members = V.graph, node.get_nodes()
    made_here = {name for member in members for name in member.get_buffer_names()}

    def elements(access):
        sizes = zip(access.var_names, access.size)
        return prod(int(size) for var, size in sizes if access.is_indirect() or var in access.index.free_symbols)

    read, written = Counter(), Counter()
    for member in members:
        if member.is_template():  # its loops are not in the scheduler's terms
            read.update({x.get_name(): _distinct_elements(x.get_size(), x.get_stride()) for x in member.node.inputs})
        else:
            for access in member.read_writes.reads:
                read[access.name] += elements(access) if isinstance(access, MemoryDep) else 0
        for access in member.read_writes.writes:
            if access.name not in graph.removed_buffers:
                written[access.name] += elements(access) if isinstance(access, MemoryDep) else 1 << 62
    moved = [*((name, count) for name, count in read.items() if name not in made_here), *written.items()]
    return sum(min(count, int(graph.get_numel(name))) * graph.get_dtype(name).itemsize for name, count in moved)
