from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, matmul_task, only_task, run_python

import torch_autosched as tas
from torch_autosched.lowering.backends.cpu.hardware import Cpu
from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.build import compile_to_cache, load, lower
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.space.default import default_schedule


def gated(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


@pytest.mark.parametrize(
    ("rows", "dtype", "frozen"),
    [
        (1, torch.float32, ()),
        (37, torch.float32, ()),
        pytest.param(37, torch.float32, (1, 2), marks=pytest.mark.slow),
        pytest.param(37, torch.bfloat16, (), marks=pytest.mark.slow),
    ],
)
def test_gate_and_up_store_only_their_product_in_every_form(rows, dtype, frozen):
    task = only_task(gated, *(torch.randn(shape, dtype=dtype) for shape in [(rows, 70), (150, 70), (150, 70)]))
    program = replace(task.program, frozen=frozenset(task.program.inputs[position].name for position in frozen))
    for space in tas.RuleSpace().generate(replace(task, program=program)):
        lowered = lower(space.mod)
        assert not lowered.workspaces
        assert all(check(lowered, load(lowered), case) is None for case in make_cases(program, "cpu"))


def test_gate_and_up_stay_apart_where_both_must_be_stored():
    def keeping_both(x, gate, up):
        return (opened := F.silu(x @ gate)) * (lifted := x @ up), opened, lifted

    tasks = tas.extract_tasks(keeping_both, (torch.randn(8, 16), torch.randn(16, 24), torch.randn(16, 24)))
    assert [task.ops.count("mm") for task in tasks] == [1, 1]


def test_the_default_matmul_is_threaded_packed_and_tiled_in_registers():
    x, weight = torch.randn(130, 96), torch.randn(200, 96) / 10
    kernel = tas.build(default_schedule(only_task(F.linear, x, weight)))
    assert kernel.stage("c") == kernel.source
    assert all(text in kernel.source for text in ("omp parallel for", "_local_panel[", "mm_acc[", "fma_f32x"))
    assert_matches(kernel(x, weight), F.linear, x, weight)


@pytest.mark.parametrize(
    ("cpu", "feature"), [(Cpu(32, 16, 2, ("-mavx2", "-mfma")), "avx2"), (Cpu(16, 16, 2, ()), "")], ids=["avx2", "plain"]
)
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: F.gelu(a @ b), [(37, 29), (29, 53)]),
        (lambda a: a.softmax(-1), [(5, 77)]),
        (F.scaled_dot_product_attention, [(1, 2, 19, 8)] * 3),
    ],
)
def test_narrower_vectors(cpu, feature, function, shapes):
    if feature not in processor().features:
        pytest.skip(f"this processor has no {feature}")
    args = [torch.randn(shape) for shape in shapes]
    task = only_task(function, *args)
    kernel = tas.build(default_schedule(replace(task, target=replace(task.target, limits=cpu))))
    assert f"f32x{cpu.lanes} " in kernel.source and f"f32x{2 * cpu.lanes}" not in kernel.source
    assert_matches(kernel(*args), function, *args)


@pytest.mark.parametrize("function", [torch.exp, torch.exp2, lambda x: x.exp() + 1, torch.log, torch.tanh, torch.erf])
def test_vector_functions_are_within_four_ulp(function):
    every_kind = torch.randint(-(1 << 31), 1 << 31, (1 << 19,)).int().view(torch.float32)
    edges = torch.tensor([0.0, -0.0, 1.0, torch.inf, -torch.inf, 88.7, 88.8, -87.3, -103.9, 1e-45])
    x = torch.cat([every_kind, edges, torch.randn(1 << 18) * 3, torch.rand(1 << 18) * 200 - 100])
    got, exact = tas.build(default_schedule(only_task(function, x)))(x), function(x.double())
    rounded = exact.float()
    finite = rounded.isfinite()
    torch.testing.assert_close(got[~finite], rounded[~finite], equal_nan=True)
    ulp = torch.nextafter(rounded.abs(), torch.tensor(torch.inf)) - rounded.abs()
    assert ((got - exact).abs() / ulp)[finite].max() <= 4


def test_a_sigmoids_shorter_exponential_changes_no_bit():
    x = torch.cat(
        [torch.randint(-(1 << 31), 1 << 31, (1 << 16,)).int().view(torch.float32), torch.arange(-99, 99, 0.01)]
    )
    sigmoid, exp = (tas.build(default_schedule(only_task(function, x))) for function in (torch.sigmoid, torch.exp))
    assert "exp_plus_one" in sigmoid.source
    torch.testing.assert_close(sigmoid(x), 1 / (exp(-x) + 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_conversions_are_exact(dtype):
    halves = torch.arange(-(1 << 15), 1 << 15).short().view(dtype)
    widened = tas.build(default_schedule(only_task(lambda h: h.float(), halves)))(halves)
    torch.testing.assert_close(widened, halves.float(), rtol=0, atol=0, equal_nan=True)
    x = torch.cat([widened, (widened[1:] + widened[:-1]) / 2, widened * 1.0003, widened * 1e-4])
    narrowed = tas.build(default_schedule(only_task(lambda f: f.to(dtype), x)))(x)
    torch.testing.assert_close(narrowed, x.to(dtype), rtol=0, atol=0, equal_nan=True)


def test_binaries_are_cached_on_disk(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(tmp_path / "a folder; $(with) 'quotes'"))
    lowered = lower(default_schedule(matmul_task()).mod)
    compile_to_cache(lowered)
    (binary,) = tmp_path.rglob("*.so")
    built = binary.stat().st_mtime_ns
    compile_to_cache(lowered)
    assert [path.stat().st_mtime_ns for path in tmp_path.rglob("*.so")] == [built]


def test_a_missing_compiler_is_named(monkeypatch, database):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tas.CompileError, match="needs a C compiler"):
        tas.optimize(torch.sin, (torch.randn(4),), target="cpu", database=database)
    with pytest.warns(UserWarning, match="Using Triton's interpreter"):
        assert tas.extract_tasks(torch.sin, (torch.randn(4),))[0].target.kind == "interpreter"


def test_a_function_has_the_same_bits_in_any_tile():
    x = torch.rand(4096) * 9
    task = only_task(lambda a: (a.exp().log() - 4).tanh().erf(), x)
    assert torch.equal(tas.build(tas.Schedule(task))(x), tas.build(default_schedule(task))(x))


def test_strided_panels_that_gcc_12_would_vectorise_wrongly():
    def function(a):
        return a.tanh() * 3 - 1

    x = torch.randn(3, 13, 13)
    sch = tas.Schedule(only_task(function, x))
    mul, sub = sch.get_block("mul"), sch.get_block("sub")
    b, i, _ = sch.get_loops(sch.get_block("tanh"))
    sch.reverse_compute_at(mul, i)
    sch.vectorize(i)
    outer, _ = sch.split(i, [2, None])
    sch.reverse_compute_at(sub, b)
    sch.unroll(outer)
    sch.annotate(b, "unroll_factor", 1)
    sch.storage_align(mul, 0, 1, 8, 0)
    assert_matches(tas.build(sch)(x), function, x)


@pytest.mark.slow
def test_kernels_need_no_large_stack():
    script = """
import threading, torch, torch_autosched as tas
import torch.nn.functional as F
torch.set_num_threads(2)
R, results = torch.randn, []
cases = [
    (F.linear, R(512, 3072), R(768, 3072)),
    (F.scaled_dot_product_attention, *R(3, 1, 2, 512, 128)),
    (lambda x: x.softmax(-1), R(4, 100_000)),
]
for function, *args in cases:
    (result,) = tas.tune(tas.extract_tasks(function, tuple(args)), trials=0, library=False)
    threading.stack_size(128 << 10)
    (thread := threading.Thread(target=lambda kernel=result.kernel: results.append(kernel(*args)))).start()
    thread.join()
    threading.stack_size(0)
    torch.testing.assert_close(results.pop(), function(*args), rtol=1e-3, atol=1e-3)
    print("thread_memory" in result.kernel.source)
"""
    assert run_python("-c", script, OMP_STACKSIZE="128K").split()[0] == "True"


def test_a_reshuffle_after_a_product_with_a_run_time_batch(database, launches):
    def shuffled(a, b):
        return F.pixel_unshuffle(a @ b, 2)

    options = {"trials": 0, "library": False, "database": database}
    fast = torch.compile(shuffled, backend="autosched", options=options)
    for batch in (13, 2):
        args = torch.randn(batch, 12, 4).double(), torch.randn(batch, 4, 4).double()
        assert_matches(fast(*args), shuffled, *args)
    assert len(launches) == 2


def test_a_write_of_two_neighbouring_halves_is_no_copy_of_pairs():
    def stepped(first, second, other):
        return first.mul_(0.5).add_(second + other), second.mul_(0.5).add_(first + other)

    args = [torch.randn(7, 2, 2).bfloat16().permute(2, 1, 0), *torch.randn(2, 2, 2, 7).bfloat16()]
    args = [arg.clone() for arg in args]
    kernel, wanted = tas.build(default_schedule(only_task(stepped, *args))), stepped(*(arg.clone() for arg in args))
    torch.testing.assert_close(kernel(*args), wanted, rtol=0, atol=0)
