"""A bad config costs one trial, and the caller's tensors are written once."""

import threading

import pytest
import torch
import triton
import triton.language as tl
from planted import DEVICE, GOOD, IS_INTERPRETED, config, double, launch, needs_triton, rows, tuned

import torch_autosched as tas

pytestmark = [*needs_triton, pytest.mark.slow, pytest.mark.filterwarnings("error::torch_autosched.AutotuneWarning")]


def fastest_if_flawed():
    """Options under which a flawed config is timed as the fastest."""
    latest = {}

    def do_bench(call, quantiles):
        call()
        return 0.1 if latest["FLAW"] else 1.0

    return {"pre_hook": lambda args, reset_only=False: latest.update(args), "do_bench": do_bench}


def reasons(row):
    return {one["config"]["FLAW"]: one["reason"] for one in row["rejected"]}


@pytest.mark.parametrize("holds_the_answer", [False, True])
def test_the_fastest_config_is_not_chosen_if_it_is_wrong(holds_the_answer):
    flawed = [config(1024, flaw) for flaw in ("skips the end", "inexact")]
    kernel = tuned([*flawed, *GOOD], **fastest_if_flawed())
    with pytest.warns(tas.AutotuneWarning, match="rejected 2 of the configs of double"):
        row = launch(kernel, holds_the_answer=holds_the_answer)
    assert reasons(row)["inexact"] == "wrong result: its out differs from what 2 other configs agree on"
    assert ("leaves elements unwritten" if holds_the_answer else "its out differs") in reasons(row)["skips the end"]
    assert kernel.best_config in GOOD and kernel.configs == GOOD  # which is all that Inductor would see


def test_in_a_tie_the_config_that_writes_more_stands():
    with pytest.warns(tas.AutotuneWarning, match="No result has a majority"):
        row = launch(tuned([config(1024, "skips the end"), GOOD[0]]))
    assert list(reasons(row)) == ["skips the end"]


@pytest.mark.parametrize(
    "reference",
    [lambda a: 2 * a, lambda size, x: {"out": x + x}, lambda x, out, **_: torch.mul(x, 2, out=out).numel()],
    ids=["returns", "names", "writes"],
)
def test_a_reference_outvotes_a_majority(reference):
    kernel = tuned([config(512, "inexact"), config(1024, "inexact"), GOOD[0]], reference=reference)
    with pytest.warns(tas.AutotuneWarning, match="differs from the reference"):
        launch(kernel)
    assert kernel.best_config is GOOD[0]


def test_a_majority_does_not_profit_from_an_output_that_holds_the_answer():
    kernel = tuned([config(512, "skips the end"), config(1024, "skips the end"), GOOD[0]])
    with pytest.warns(tas.AutotuneWarning, match="rejected 2"):
        launch(kernel, holds_the_answer=True)
    assert kernel.best_config is GOOD[0]


def test_an_input_cannot_stand_in_for_the_references_result():
    x, out = torch.randn(2, 64, device=DEVICE).unbind()
    with pytest.raises(tas.AutoschedError, match="differs from the reference"):
        tuned(reference=lambda x: x.clone())[(4,)](x.clone(), out.clone(), 64)


def test_a_launch_that_writes_nothing_proves_nothing():
    kernel = tas.autotune([GOOD[0], config(1024, "inexact")], [], **fastest_if_flawed())(double)
    assert launch(kernel, 0) is None and not kernel.cache
    kernel[(1,)](x := torch.ones(8, device=DEVICE), x, 0)
    assert kernel.best_config is GOOD[0] and rows()[-1]["source"] == "guess" and not tas.report().choices.configs


def test_a_config_that_was_wrong_for_one_key_is_not_guessed_or_compiled_for_another(tmp_path):
    def doubled(kernel, size):
        kernel[(1,)](x := torch.ones(size, device=DEVICE), out := torch.zeros_like(x), size)
        assert (out == 2).all()

    configs = [config(16, "fast"), config(64), config(128)]
    kernel = tuned(configs, **fastest_if_flawed())
    with pytest.warns(tas.AutotuneWarning, match="rejected 1"):
        doubled(kernel, 10), doubled(kernel, 50)
    tas.export(file := tmp_path / "kernels.json")
    with pytest.warns(tas.MissingKernelWarning):
        doubled(tuned(configs, kernels=file), 20)
    again = tuned(configs)
    assert rows()[0]["config"]["BLOCK"] == 16 and again.configs == configs[1:]
    doubled(again, 50)
    assert rows()[-1]["source"] == "database"


def test_a_crash_a_hang_an_overrun_and_a_failed_compile_each_cost_one_trial():
    flaws = ["reads far away", "hangs", "overruns", "does not compile"]
    with pytest.warns(tas.AutotuneWarning, match="rejected [34] of"):
        row = launch(tuned([*(config(1024, flaw) for flaw in flaws), GOOD[1]], timeout_s=3))
    found = reasons(row)
    assert row["trials"] == 5 and list(found) == flaws and "timed out" in found["hangs"]
    assert ("Segmentation" if IS_INTERPRETED else "illegal memory access") in found["reads far away"]
    assert found["overruns"] == "wrong result: it writes outside out"


def test_if_none_works_nothing_is_written():
    x, out = torch.ones(2, 64, device=DEVICE)
    with pytest.raises(tas.AutoschedError, match=r"(?s)no config .* double\(size=64\) works.*BLOCK=16.*BLOCK=32"):
        tuned(reference=lambda x: 3 * x)[(4,)](x, out, 64)
    assert (out == 1).all()


@triton.jit
def add_up(x, total, scratch, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    part = tl.sum(tl.load(x + places, places < size, 0.0))
    tl.store(scratch + tl.program_id(0), part)
    tl.atomic_add(total, part)


@pytest.mark.parametrize(
    "options", [{}, {"restore_value": ["total"]}, {"reset_to_zero": ["total"]}, {"in_process": True}]
)
def test_a_kernel_that_accumulates_gives_the_right_first_result(options):
    for source in ("search", "database"):
        kernel = tas.autotune(knobs={"BLOCK": [16, 32]}, unchecked=["scratch"], **options)(add_up)
        x, total, scratch = (torch.ones(size, device=DEVICE) for size in (100, 1, 8))
        kernel[lambda meta: (triton.cdiv(100, meta["BLOCK"]),)](x, total, scratch, 100)
        assert total.item() == 100 + ("reset_to_zero" not in options) and rows()[-1]["source"] == source


def test_sums_that_cancel_agree_also_in_a_shared_buffer():
    kernel = tas.autotune(knobs={"BLOCK": [16, 64, 512]}, unchecked=["scratch"], reference=lambda x: x.sum())(add_up)
    x, buffer = torch.randn(512, device=DEVICE), torch.zeros(48, dtype=torch.int32, device=DEVICE)
    scratch, total = buffer[:32], buffer[32:33].view(torch.float32)
    kernel[lambda meta: (512 // meta["BLOCK"],)](x - x.mean(), total, scratch, 512)
    assert rows()[-1]["rejected"] == [] and abs(total.item()) < 1e-4


def test_a_kernel_that_cannot_be_sent_is_tuned_here_and_says_so(monkeypatch):
    monkeypatch.setitem(double.fn.__dict__, "lock", threading.Lock())
    with pytest.warns(tas.AutotuneWarning, match="double is tuned in this process.*cannot be sent.*lock"):
        row = launch(tuned())
    assert row["trials"] == 2 and "tuned in the process" in row["note"]


@pytest.mark.skipif(IS_INTERPRETED, reason="the host's addresses need not be large")
def test_a_table_of_addresses_keeps_the_trials_in_this_process():
    @tas.autotune(knobs={"BLOCK": [16, 32]})
    @triton.jit
    def through(table, out, BLOCK: tl.constexpr):
        places = tl.arange(0, BLOCK)
        tl.store(out + places, tl.load(tl.load(table).to(out.dtype) + places, places < 16), places < 16)

    x, out = torch.randn(16, device=DEVICE), torch.zeros(16, device=DEVICE)
    with pytest.warns(tas.AutotuneWarning, match="table seems to hold addresses"):
        through[(1,)](torch.tensor([x.data_ptr()], device=DEVICE), out)
    assert torch.equal(out, x)


@pytest.mark.skipif(IS_INTERPRETED, reason="it has no graphs")
def test_nothing_is_tuned_during_a_capture():
    kernel, (x, out) = tuned(), torch.randn(2, 16, device=DEVICE)
    double[(1,)](x, torch.empty_like(x), 16, 16)
    with (
        pytest.warns(tas.AutotuneWarning, match="before the capture"),
        torch.cuda.graph(graph := torch.cuda.CUDAGraph()),
    ):
        kernel[(1,)](x, out, 16)
    graph.replay()
    assert torch.equal(out, 2 * x) and not kernel.cache
