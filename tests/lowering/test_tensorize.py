"""Products reach the hardware's instruction however they are written, and `tensorize` gives it or is refused."""

import random
from collections import Counter
from dataclasses import replace
from functools import reduce
from operator import mul

import pytest
import torch
from helpers import assert_matches, matmul_task, on_target, only_task

import torch_autosched as tas
from torch_autosched.lowering.ir.contraction import as_contraction, flat_factors
from torch_autosched.search.space.default import default_schedule

M, N, K = 40, 48, 70
F32, BF16, I8, I32, I64 = torch.float32, torch.bfloat16, torch.int8, torch.int32, torch.int64

# A term from a[i, k], b[k, j], w[k] and c[i, j], with the type of those four and of the result.
PRODUCTS = {
    "(a*w)*b": (lambda a, b, w, c: (a * w) * b, F32, F32),
    "(a*b)*w": (lambda a, b, w, c: (a * b) * w, F32, F32),
    "repeated factors": (lambda a, b, w, c: a * b * w * w * c * c * 0.1 * 0.1, F32, F32),
    "a*b*0.5": (lambda a, b, w, c: a * b * 0.5, F32, F32),
    "a*b*0.5 of halves": (lambda a, b, w, c: a * b * 0.5, BF16, F32),
    "a scale for each result": (lambda a, b, w, c: a * (c * b), F32, F32),
    "int8": (lambda a, b, w, c: a.to(I32) * b.to(I32), I8, I32),
    "int8, summed as int64": (lambda a, b, w, c: (a.to(I32) * b.to(I32)).to(I64), I8, I64),
    "int8 that wraps": (lambda a, b, w, c: a * b, I8, I8),
}


def product(name, target, depth=K):
    """Its task, its inputs, and its exact result."""
    term, dtype, result = PRODUCTS[name]
    shapes = (M, depth), (depth, N), (depth,), (M, N)
    a, b, w, c = (torch.randint(-128, 128, s, dtype=I8) if dtype is I8 else torch.randn(s).to(dtype) for s in shapes)

    def definition(op, a, b, w, c):
        op.result(lambda i, j, k: term(a[i, k], b[k, j], w[k], c[i, j]), over=[depth])

    inputs = on_target(target, [a, b, w, c])
    task = tas.define_task("product", definition, inputs, [torch.empty(M, N, dtype=result)], target=target)
    a, b, w, c = (x.long() if dtype is I8 else x.double() for x in (a, b, w, c))
    return task, inputs, term(a[:, :, None], b, w[:, None], c[:, None]).sum(1).to(result)


def tiled(task, depth=32):
    """A schedule with one tile loop for each axis, and the outermost of those."""
    sch = tas.Schedule(task)
    loops = sch.get_loops(sch.get_block(sch.state.blocks[0].name))
    outer, inner = zip(*(sch.split(loop, [None, size]) for loop, size in zip(loops, (16, 16, depth))))
    sch.reorder(*outer, *inner)
    return sch, inner


@pytest.mark.parametrize("name", PRODUCTS)
def test_the_rules_reach_the_dot_or_the_register_tile(name, target):
    task, inputs, expected = product(name, target)
    kernel = tas.build(sch := default_schedule(task))
    torch.testing.assert_close(kernel(*inputs).cpu(), expected, rtol=2e-5 * expected.is_floating_point(), atol=5e-5)
    if target == "cpu":
        (block,) = (block for block in sch.state.blocks if block.compute.reducer)
        assert [loop.kind for loop in (block.parent.parent, block.parent)] in (["unrolled", "vector"], ["vector"] * 2)
    else:
        assert "tl.dot(" in kernel.source and "sch.tensorize(" in sch.trace.as_python()
        assert bool(kernel.resources[0].tensor_cores) == (inputs[0].dtype is not F32)


def test_regrouping_keeps_every_factor():
    """Any product of these, with repeats, in any order."""
    rng, found = random.Random(0), 0
    for _ in range(200):
        names = rng.choices("aabbwcs", k=rng.randint(3, 7))

        def definition(op, a, b, w, c, names=names):
            def term(i, j, k):
                factors = {"a": a[i, k], "b": b[k, j], "w": w[k], "c": c[i, j], "s": c[0, 0]}
                return reduce(mul, map(factors.get, names))

            op.result(term, over=[4])

        inputs = [torch.empty(shape) for shape in ((2, 4), (4, 3), (4,), (2, 3))]
        (compute,) = tas.define_task("product", definition, inputs, [torch.empty(2, 3)]).program.computes
        shape = as_contraction(compute)
        assert shape or not {"a", "b"} <= set(names)
        if shape:
            parts = [part for part in (shape.left, shape.right, shape.scale) if part is not None]
            assert Counter(f for part in parts for f in flat_factors(part)) == Counter(flat_factors(compute.body))
            found += 1
    assert found > 50


def test_a_product_that_the_model_spells_out_is_found_too(target):
    def function(a, b, w):
        return (a[:, :, None] * b * w[:, None] * 0.5).sum(1)

    args = torch.randn(M, K), torch.randn(K, N), torch.randn(K)
    kernel = tas.build(default_schedule(only_task(function, *args, target=target)))
    assert_matches(kernel(*on_target(target, args)), function, *args)
    assert ("fma_f32x" if target == "cpu" else "tl.dot(") in kernel.source


@pytest.mark.parametrize("name", ["(a*b)*w", "int8"])
def test_the_search_accepts_them(name, database):
    (result,) = tas.tune(product(name, "cpu")[0], trials=3, database=database)
    assert all(trial.time_us for trial in result.history) and len(result.history) == 3


@pytest.mark.parametrize(
    ("name", "intrinsic"), [("(a*b)*w", "dot_float32"), ("a*b*0.5", "dot_float32"), ("int8", "dot_int8")]
)
def test_by_hand_it_needs_no_regrouping_and_replays(name, intrinsic):
    task, inputs, expected = product(name, "interpreter")
    sch, (tile, *_) = tiled(task)
    sch.tensorize(tile, intrinsic)
    kernel = tas.build(tas.Trace.from_json(sch.trace.as_json()).apply(tas.Schedule(task)))
    assert "tl.dot(" in kernel.source and f"on {intrinsic}" in str(sch.mod)
    torch.testing.assert_close(kernel(*inputs), expected, rtol=2e-5 * expected.is_floating_point(), atol=5e-5)


@pytest.mark.parametrize(
    ("name", "intrinsic", "depth", "remedy"),
    [
        ("int8", "dot_fp4", 32, "it has .*dot_int8, dot_bfloat16"),
        ("int8", "dot_int8", 16, "at least 32 terms"),
        ("int8", "dot_float32", 32, "choose another instruction"),
        ("(a*w)*b", "dot_bfloat16", 32, "choose another instruction"),
        ("a*b*0.5 of halves", "dot_bfloat16", 32, "regroup the block"),
        ("a scale for each result", "dot_float32", 32, "regroup the block"),
    ],
)
def test_a_refusal_names_a_remedy_and_changes_nothing(name, intrinsic, depth, remedy):
    sch, (tile, *_) = tiled(product(name, "interpreter")[0], depth)
    before = str(sch.mod)
    with pytest.raises(tas.ScheduleError, match=remedy):
        sch.tensorize(tile, intrinsic)
    assert str(sch.mod) == before


def test_a_sum_that_could_overflow_the_accumulator_keeps_its_own_type():
    def definition(op, a, b):
        op.result(lambda i, j, k: a[i, k].to(I64) * b[j, k].to(I64), over=[a.shape[1]])

    a = torch.empty(16, 1 << 17, dtype=I8)
    task = tas.define_task("deep", definition, [a, a], [torch.empty(16, 16, dtype=I64)], target="interpreter")
    sch, (tile, *_) = tiled(task)
    with pytest.raises(tas.ScheduleError, match="into int64"):
        sch.tensorize(tile, "dot_int8")


def test_a_tile_that_is_spoilt_later_is_not_built_without_its_instruction():
    sch, (tile, _, depth) = tiled(matmul_task(32, 32, 32, "interpreter"))
    sch.tensorize(tile, "dot_float32")
    sch.unroll(depth)
    with pytest.raises(tas.LoweringError, match="dot_float32 can no longer do"):
        tas.build(sch)


@pytest.mark.parametrize("dtype", [F32, BF16, torch.float16])
def test_a_trace_without_it_gives_the_same_kernel(dtype):
    task = matmul_task(32, 32, 64, "interpreter", dtype)
    (plain, loops), (marked, (tile, *_)) = tiled(task), tiled(task)
    for loop in loops:
        plain.vectorize(loop)
    marked.tensorize(tile, f"dot_{str(dtype).removeprefix('torch.')}")
    assert tas.build(plain).source == tas.build(marked).source


@pytest.mark.parametrize("is_side_by_side", [True, False])
def test_pairs_on_any_processor(is_side_by_side):
    a, b = torch.randn(4, 32).bfloat16(), torch.randn(16, 32).bfloat16()
    b = b.t() if is_side_by_side else b.t().contiguous()
    task = only_task(torch.mm, a, b)
    sch = tas.Schedule(replace(task, target=replace(task.target, limits=replace(task.target.cpu, vector_bytes=16))))
    _, columns, depth = sch.get_loops(sch.get_block("mm"))
    steps, pair = sch.split(depth, [None, 2])
    sch.reorder(steps, columns, pair)
    sch.tensorize(columns, "bfloat16_pairs")
    if is_side_by_side:
        kernel = tas.build(sch)
        assert "bfloat16_pairs" in kernel.source
        torch.testing.assert_close(kernel(a, b), (a.double() @ b.double()).bfloat16())
    else:
        with pytest.raises(tas.LoweringError, match="side by side"):
            tas.build(sch)


def test_a_search_breeds_from_a_winner_that_was_stored_without_it(database):
    task = matmul_task(64, 64, 64, "interpreter")
    space = tas.RuleSpace().generate(task)[0].trace.simplified()
    steps = space.with_decision(next(iter(space.decisions)), 0).as_json()
    (position,) = (n for n, step in enumerate(steps) if step["kind"] == "tensorize")
    tile = next(step["inputs"][0][-3:] for step in reversed(steps[:position]) if step["kind"] == "reorder")
    steps[position : position + 1] = [{"kind": "vectorize", "inputs": [loop], "attrs": {}} for loop in tile]
    stored = tas.Candidate(tas.Trace.from_json(steps).apply(tas.Schedule(task)))

    strategy, context = tas.EvolutionarySearch(), tas.TuneContext(task)
    strategy.initialize(context)
    strategy.pre_tuning(4, 4, context.generate_design_spaces())
    adopted = strategy._adopt(stored.trace)
    assert adopted.fingerprint == stored.fingerprint and "tensorize" in adopted.trace.as_python()
