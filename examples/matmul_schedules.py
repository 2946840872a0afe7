"""Four Triton matmuls from one definition, by traces alone. Without a GPU they run in the interpreter."""

import torch

import torch_autosched as tas

TILE = 32


def tile(sch):
    """Returns the loops over tiles. Those inside a tile become the dimensions of a `tl.dot`."""
    pairs = [sch.split(loop, [None, TILE]) for loop in sch.get_loops(sch.get_block("mm"))]
    outer, inner = zip(*pairs)
    sch.reorder(*outer, *inner)
    sch.tensorize(inner[0], "dot_float32")
    return outer


def plain(sch):
    """One program for each tile of the result."""
    rows, columns, _ = tile(sch)
    sch.bind(rows, "blockIdx.x")
    sch.bind(columns, "blockIdx.y")


def grouped(sch):
    """Neighbouring programs share rows and columns, and so find them in the L2 cache."""
    rows, columns, _ = tile(sch)
    group, row_in_group = sch.split(rows, [None, 2])
    sch.reorder(group, columns, row_in_group)
    sch.parallel(sch.fuse(group, columns, row_in_group))


def split_k(sch):
    """Programs share out K too, and a second kernel adds up their partial results."""
    rows, columns, depth = tile(sch)
    part, _ = sch.split(depth, [4, None])
    sch.rfactor(part, 0)
    for loop in (rows, columns, part):
        sch.parallel(loop)
    i, j, k = sch.get_loops(sch.get_block("mm"))
    programs, elements = sch.split(sch.fuse(i, j), [None, 512])
    sch.parallel(programs)
    sch.vectorize(elements)
    sch.vectorize(k)


def persistent(sch):
    """A fixed number of programs, each of which works through many tiles."""
    rows, columns, _ = tile(sch)
    turn, program = sch.split(sch.fuse(rows, columns), [None, 5])
    sch.reorder(program, turn)
    sch.parallel(program)


device, target = ("cuda", "cuda") if torch.cuda.is_available() else ("cpu", "interpreter")
a, b = torch.randn(100, 250, device=device), torch.randn(250, 90, device=device)
(task,) = tas.extract_tasks(torch.mm, (a, b), target=target)

for schedule in (plain, grouped, split_k, persistent):
    sch = tas.Schedule(task)
    schedule(sch)
    kernel = tas.build(sch)
    torch.testing.assert_close(kernel(a, b), a @ b, rtol=1e-4, atol=1e-4)
    assert "tl.dot" in kernel.source and kernel.stage("ptx")
    print(f"# {schedule.__name__}: {schedule.__doc__}\n\n{sch.mod}\n\n{kernel.source}")
