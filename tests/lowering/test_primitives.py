"""Each primitive's effect on the generated code, and its refusals."""

import math
import re
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from helpers import assert_matches, on_target, only_task

import torch_autosched as tas


def linear(a, b):
    return (a @ b).relu()


def chain(x):
    return (x.sin() * 2).tanh()


class Case:
    """A schedule, with what it takes to check its kernel."""

    def __init__(self, target, function, *shapes):
        self.args = on_target(target, [torch.randn(shape) for shape in shapes])
        self.function, self.is_triton = function, target != "cpu"
        self.sch = tas.Schedule(only_task(function, *self.args, target=target), debug=True)

    def loops(self, name):
        return self.sch.get_loops(self.sch.get_block(name))

    def source(self):
        """The generated code, less C's helper functions, once it has given the right answer."""
        kernel = self.kernel = tas.build(self.sch)
        assert_matches(kernel(*self.args), self.function, *self.args)
        return kernel.source.split("static void kernel")[-1]

    def workspaces(self):
        self.source()
        return {buffer.name: buffer for buffer in self.kernel.lowered.workspaces}

    @contextmanager
    def refuses(self, remedy):
        before = str(self.sch.mod), self.sch.trace
        with pytest.raises(tas.ScheduleError, match=remedy):
            yield
        assert (str(self.sch.mod), self.sch.trace) == before


@pytest.fixture
def mm(target):
    return Case(target, linear, (5, 6), (6, 7))


@pytest.fixture
def rows(target):
    return Case(target, chain, (6, 10))


def test_sample_categorical(mm):
    draws = {mm.sch.get(mm.sch.sample_categorical([2, 4, 8], probs=[1, 0, 1])) for _ in range(40)}
    assert draws == {2, 8}
    assert mm.sch.get(mm.sch.sample_categorical([2, 4, 8], decision=1)) == 4
    with mm.refuses("position in 0..2"):
        mm.sch.sample_categorical([2, 4, 8], decision=3)
    with mm.refuses("give 3 probs"):
        mm.sch.sample_categorical([2, 4, 8], probs=[1])


def test_sample_perfect_tile(rows):
    _, j = rows.loops("sin")
    tilings = {tuple(map(rows.sch.get, rows.sch.sample_perfect_tile(j, 3, 5))) for _ in range(60)}
    assert len(tilings) > 4 and all(math.prod(tiling) == 10 and tiling[-1] <= 5 for tiling in tilings)
    with rows.refuses("2 factors of 10"):
        rows.sch.sample_perfect_tile(j, 2, decision=[3, 3])


def test_queries(rows):
    sch = rows.sch
    mul = sch.get_block("mul")
    assert [sch.get(loop).extent for loop in sch.get_loops(mul)] == [6, 10]
    assert [sch.get(block).name for block in sch.get_producers(mul) + sch.get_consumers(mul)] == ["sin", "tanh"]
    outer = sch.get_loops(mul)[0]
    sch.compute_at(sch.get_block("sin"), outer)
    assert [sch.get(block).name for block in sch.get_child_blocks(outer)] == ["sin", "mul"]
    root = sch.get_block("root")
    assert len(sch.get_child_blocks(root)) == 3
    with rows.refuses("pass it to get_child_blocks"):
        sch.parallel(root)
    with rows.refuses("use one of sin, mul, tanh"):
        sch.get_block("relu")
    with rows.refuses("must be a block"):
        sch.get_loops(outer)


def test_split(mm):
    _, j, _ = mm.loops("mm")
    with mm.refuses("make one factor None"):
        mm.sch.split(j, [2, 3])
    with mm.refuses("at most one None"):
        mm.sch.split(j, [None, None])
    parts = mm.sch.split(j, [None, 4])
    assert [mm.sch.get(loop).extent for loop in parts] == [2, 4]
    assert re.search(r"j_\d \* 4 \+ j_\d", mm.source())


def test_split_refuses_to_repeat_a_block_that_ignores_the_loop(target):
    case = Case(target, lambda x: (x + 1).sum(), (1, 8))
    i, j = case.loops("add")
    case.sch.reverse_compute_at(case.sch.get_block("sum"), j)
    with case.refuses("split it before placing"):
        case.sch.split(i, [None, 4])


def test_fuse(mm):
    i, j, k = mm.loops("mm")
    with mm.refuses("fuse each sort separately"):
        mm.sch.fuse(j, k)
    with mm.refuses("reorder them"):
        mm.sch.fuse(j, i)
    assert mm.sch.get(mm.sch.fuse(i, j)).extent == 35
    assert "ij % 7" in mm.source()


def test_reorder(mm):
    (i, j, _), other = mm.loops("mm"), mm.loops("relu")[0]
    with mm.refuses("one get_loops"):
        mm.sch.reorder(i, other)
    mm.sch.reorder(j, i)
    assert re.findall(r"for \(?(?:long )?(\w+)", mm.source())[:3] == ["j", "i", "k"]


def test_parallel(mm):
    i, _, k = mm.loops("mm")
    with mm.refuses("rfactor it first"):
        mm.sch.parallel(k)
    mm.sch.parallel(i)
    assert ("i = tl.program_id(0)" if mm.is_triton else "omp parallel for") in mm.source()


def test_bind(mm):
    i, j, _ = mm.loops("mm")
    with mm.refuses("vectorize the loop" if mm.is_triton else "use parallel"):
        mm.sch.bind(i, "threadIdx.x")
    if mm.is_triton:
        mm.sch.bind(i, "blockIdx.z")
        mm.sch.bind(j, "blockIdx.x")
        assert "i = tl.program_id(2)" in mm.source()
        assert mm.kernel.lowered.launches[0].grid == (7, 1, 5)


def test_vectorize(mm):
    block = mm.sch.get_block("mm")
    _, j, k = mm.sch.get_loops(block)
    with mm.refuses("must be a loop"):
        mm.sch.vectorize(block)
    mm.sch.vectorize(j)
    assert ("tl.arange(0, 8)" if mm.is_triton else "fma_f32x") in mm.source()
    mm.sch.vectorize(k)
    assert ("tl.sum(" if mm.is_triton else "fold_add") in mm.source()


def test_unroll(mm):
    block = mm.sch.get_block("mm")
    k = mm.sch.get_loops(block)[2]
    with mm.refuses("must be a loop"):
        mm.sch.unroll(block)
    mm.sch.unroll(k)
    assert ("tl.static_range(6)" if mm.is_triton else "unroll 6") in mm.source()


def test_a_huge_unroll_is_refused_when_built(target):
    case = Case(target, torch.sin, (300,))
    case.sch.unroll(case.loops("sin")[0])
    with pytest.raises(tas.LoweringError, match="split the loops first"):
        tas.build(case.sch)


def test_cache_read_global_repacks(mm):
    block = mm.sch.get_block("mm")
    with mm.refuses(r"0 \(input\), 1 \(mat2\)"):
        mm.sch.cache_read(block, 2, "global")
    with mm.refuses("use 'local'"):
        mm.sch.cache_read(block, 1, "shared")
    mm.sch.cache_read(block, 1, "global", order=[0, 1])
    packed = mm.workspaces()["mat2_global"]
    assert (packed.shape, packed.strides) == ((7, 6), (6, 1))


def test_cache_read_local_hoists_the_load(mm):
    block = mm.sch.get_block("mm")
    i, _, k = mm.sch.get_loops(block)
    mm.sch.vectorize(k)
    mm.sch.compute_at(mm.sch.cache_read(block, 0, "local"), i)
    source = mm.source()
    assert source.rindex("input_ptr") < re.search(r"for \(?(long )?j\b", source).start()
    assert "input_local" not in mm.workspaces()


def test_cache_write(target):
    case = Case(target, torch.mm, (5, 6), (6, 7))
    block = case.sch.get_block("mm")
    with case.refuses("use index 0"):
        case.sch.cache_write(block, 1, "local")
    copy = case.sch.cache_write(block, 0, "local")
    with pytest.raises(tas.LoweringError, match="fuse them"):
        tas.build(case.sch)
    case.sch.reverse_compute_at(copy, case.sch.get_loops(block)[1])
    assert not case.workspaces() and (case.is_triton or "mm_local_panel" in case.source())
    case = Case(target, torch.mm, (5, 6), (6, 7))
    case.sch.cache_write(case.sch.get_block("mm"), 0, "global")
    assert list(case.workspaces()) == ["mm_global"]


def test_set_scope(mm):
    block, relu = mm.sch.get_block("mm"), mm.sch.get_block("relu")
    mm.sch.reverse_compute_at(relu, mm.sch.get_loops(block)[1])
    assert not mm.workspaces()
    with mm.refuses("cache_write it first"):
        mm.sch.set_scope(relu, 0, "local")
    mm.sch.set_scope(block, 0, "global")
    assert list(mm.workspaces()) == ["mm"]


def test_storage_align(mm):
    block = mm.sch.get_block("mm")
    with mm.refuses("0 <= offset < factor"):
        mm.sch.storage_align(block, 0, 0, 8, 8)
    with pytest.raises(tas.ScheduleError, match="at most 65,536"):
        mm.sch.storage_align(block, 0, 0, 1 << 40, 1)
    mm.sch.storage_align(block, 0, axis=0, factor=16, offset=1)
    assert mm.workspaces()["mm"].strides == (17, 1)
    if mm.is_triton:
        mm.sch.set_scope(block, 0, "local")
        with mm.refuses("'global' first"):
            mm.sch.storage_align(block, 0, 0, 8, 0)


def test_pack_layout(mm):
    block = mm.sch.get_block("mm")
    with mm.refuses("plain copy"):
        mm.sch.pack_layout(block, 0, 4)
    copy = mm.sch.cache_read(block, 1, "global")
    mm.sch.pack_layout(copy, axis=0, factor=4)
    assert mm.workspaces()["mat2_global"].shape[-1] == 4


@pytest.mark.parametrize(
    ("shape", "groups"), [((2, 4, 3, 6), 1), pytest.param((1, 4, 4, 5), 2, marks=pytest.mark.slow)]
)
def test_winograd(target, shape, groups):
    case = Case(target, partial(torch.conv2d, padding=1, groups=groups), shape, (2, 4 // groups, 3, 3))
    padded, block = map(case.sch.get_block, ("convolution_padded", "convolution"))
    with case.refuses("3×3 windows"):
        case.sch.winograd(padded)
    direct = case.sch.get(block).compute.points
    *_, products = case.sch.winograd(block)
    assert case.sch.get(products).compute.points < 0.7 * direct
    assert "convolution_tiles" in case.workspaces()


def test_winograd_refuses_a_stride():
    case = Case("cpu", partial(torch.conv2d, stride=2), (1, 2, 7, 7), (2, 2, 3, 3))
    block = case.sch.get_block("convolution")
    with case.refuses("one step apart"):
        case.sch.winograd(block)


def test_compute_at(rows):
    sin, mul_loop, tanh_loop = rows.sch.get_block("sin"), rows.loops("mul")[1], rows.loops("tanh")[0]
    with rows.refuses("encloses every consumer"):
        rows.sch.compute_at(sin, tanh_loop)
    assert list(rows.workspaces()) == ["sin", "mul"]
    rows.sch.compute_at(sin, mul_loop)
    assert list(rows.workspaces()) == ["mul"]


def test_compute_at_follows_a_tile_that_is_not_a_box(rows):
    outer, inner = rows.sch.split(rows.sch.fuse(*rows.loops("mul")), [None, 8])
    rows.sch.vectorize(inner)
    rows.sch.compute_at(rows.sch.get_block("sin"), outer)
    assert [rows.sch.get(loop).extent for loop in rows.loops("sin")] == [8, 8]
    assert "sin" not in rows.workspaces()


def test_reverse_compute_at(mm):
    relu, (_, j, k) = mm.sch.get_block("relu"), mm.loops("mm")
    with mm.refuses("choose an outer loop"):
        mm.sch.reverse_compute_at(relu, k)
    mm.sch.reverse_compute_at(relu, j)
    assert len(mm.sch.state.root.children) == 1 and not mm.workspaces()


def test_compute_inline(rows):
    tanh, mul = rows.sch.get_block("tanh"), rows.sch.get_block("mul")
    with rows.refuses("use reverse_compute_at"):
        rows.sch.compute_inline(tanh)
    rows.sch.compute_inline(mul)
    assert "tanh(sin[i_2, j_2] * 2.0)" in str(rows.sch.mod)
    assert list(rows.workspaces()) == ["sin"]


def test_compute_inline_does_not_strand_a_placed_producer(rows):
    mul = rows.sch.get_block("mul")
    rows.sch.compute_at(rows.sch.get_block("sin"), rows.loops("mul")[0])
    with rows.refuses("inline block mul before that"):
        rows.sch.compute_inline(mul)


def test_reverse_compute_inline(rows, mm):
    relu = mm.sch.get_block("relu")
    with mm.refuses("reverse_compute_at"):
        mm.sch.reverse_compute_inline(relu)
    rows.sch.reverse_compute_inline(rows.sch.get_block("tanh"))
    assert [block.name for block in rows.sch.state.blocks] == ["sin", "mul"]
    assert list(rows.workspaces()) == ["sin"]


def test_decompose_reduction(mm):
    block, relu = mm.sch.get_block("mm"), mm.sch.get_block("relu")
    _, j, k = mm.sch.get_loops(block)
    with mm.refuses("choose a reduction"):
        mm.sch.decompose_reduction(relu, j)
    mm.sch.reorder(k, j)
    mm.sch.vectorize(j)
    init = mm.sch.decompose_reduction(block, k)
    assert "= 0.0  # block mm_init" in str(mm.sch.mod) and mm.sch.get(init).name == "mm_init"
    assert ("mm_acc = tl.full((8,), 0.0" if mm.is_triton else "total = ") in mm.source()


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_decomposed_maximum_of_bools(target):
    a = torch.tensor([[False, False], [False, True]])
    sch = tas.Schedule(tas.extract_tasks(lambda a: a.amax(-1), (a,), target=target)[0])
    block = sch.get_block("amax")
    sch.decompose_reduction(block, sch.get_loops(block)[1])
    assert tas.build(sch)(a).tolist() == [False, True]


@pytest.mark.parametrize("programs", [2, 4, 11, 64])
def test_stream_k(mm, programs):
    sch, product, relu = mm.sch, mm.sch.get_block("mm"), mm.sch.get_block("relu")
    i, j, _ = mm.loops("mm")
    with mm.refuses("first fuse the tiles" if mm.is_triton else "no waves"):
        sch.stream_k(product, programs)
    if not mm.is_triton:
        return
    tiles = sch.fuse(i, j)
    with mm.refuses("does not divide the 35 tiles"):
        sch.stream_k(product, 7)
    with mm.refuses("is no sum"):
        sch.stream_k(relu, programs)
    pieces, _ = sch.stream_k(product, programs)
    sch.parallel(tiles)
    sch.reverse_compute_at(relu, tiles)
    with mm.refuses("first fuse the tiles"):
        sch.stream_k(pieces, programs)
    (workspace,) = mm.workspaces().values()
    assert workspace.name == "mm_pieces" and workspace.shape[0] <= programs


def test_rfactor(mm):
    i, j, k = mm.loops("mm")
    with mm.refuses("reduces exactly one block"):
        mm.sch.rfactor(j, 0)
    outer, _ = mm.sch.split(k, [None, 4])
    mm.sch.rfactor(outer, 0)
    mm.sch.reorder(outer, i, j)
    mm.sch.parallel(outer)
    assert mm.workspaces()["mm_rf"].shape == (2, 5, 7)


def test_annotate_and_unannotate(mm):
    block = mm.sch.get_block("mm")
    k, plain = mm.sch.get_loops(block)[2], mm.source()
    key, effect = ("num_stages", "num_stages=2)") if mm.is_triton else ("unroll_factor", "unroll 2")
    with mm.refuses("use one of"):
        mm.sch.annotate(k, "speed", 11)
    with mm.refuses("use one of"):
        mm.sch.annotate(k, key, 99)
    with mm.refuses("use a key that it has"):
        mm.sch.unannotate(k, key)
    mm.sch.annotate(k, key, 2)
    assert effect in mm.source()
    mm.sch.unannotate(k, key)
    assert mm.source() == plain


def test_annotations_reach_the_triton_compiler():
    case = Case("interpreter", torch.sin, (64,))
    block = case.sch.get_block("sin")
    case.sch.vectorize(case.loops("sin")[0])
    case.sch.annotate(block, "num_warps", 2)
    case.sch.annotate(block, "eviction_policy", "evict_first")
    case.source()
    assert '"ttg.num-warps" = 2' in case.kernel.stage("ttgir") and "evict_first" in case.kernel.stage("ptx")


def test_a_cpu_annotation_on_the_wrong_kind_of_loop_is_refused_when_built():
    case = Case("cpu", torch.sin, (64,))
    (i,) = case.loops("sin")
    case.sch.vectorize(i)
    case.sch.annotate(i, "unroll_factor", 2)
    with pytest.raises(tas.LoweringError, match="is for a serial loop"):
        tas.build(case.sch)


def test_enter_postproc(mm):
    i = mm.loops("mm")[0]
    searchable = mm.sch.trace
    mm.sch.enter_postproc()
    mm.sch.parallel(i)
    assert mm.sch.trace.without_postproc() == searchable != mm.sch.trace


def test_rolling_update(target):
    case = Case(target, lambda x: (x * 9).softmax(1), (3, 21))
    total, (*_, k) = case.sch.get_block("softmax_sum"), case.loops("softmax_max")
    outer, inner = case.sch.split(k, [None, 8])
    case.sch.vectorize(inner)
    scaling = case.sch.get_block("mul")
    with case.refuses("choose a sum of exp"):
        case.sch.rolling_update(scaling, outer)
    with case.refuses("choose the outermost reducing loop"):
        case.sch.rolling_update(total, inner)
    case.sch.rolling_update(total, outer)
    assert "softmax_max_repair" in case.source()
    with case.refuses("in order"):
        case.sch.vectorize(outer)


def test_a_second_sum_cannot_roll_in_longer_steps_than_the_first():
    case = Case("cpu", lambda q, k, v: (q @ k).softmax(1) @ v, (3, 2), (2, 12), (12, 5))
    *_, k = case.loops("softmax_max")
    case.sch.rolling_update(case.sch.get_block("mm_1"), k)
    (outer, _), total = case.sch.split(k, [None, 4]), case.sch.get_block("softmax_sum")
    with case.refuses("roll all sums before splitting"):
        case.sch.rolling_update(total, outer)


def test_a_guard_on_an_axis_of_size_one_survives_decomposition():
    case = Case("cpu", lambda x: x.sin().sum(1), (3, 1))
    i, j = case.loops("sin")
    case.sch.split(j, [None, 4])
    total = case.sch.get_block("sum")
    case.sch.reverse_compute_at(total, i)
    case.sch.decompose_reduction(total, case.sch.get_loops(total)[1])
    assert "sum_init" in str(case.sch.mod) and case.source()
