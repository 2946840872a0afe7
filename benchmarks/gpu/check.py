"""Run the GPU tests, then tune a BERT-shaped model and four operators, and write their times beside eager's.

It needs no network. Each result is saved as it comes, and a failure, a crash or a hang costs only its own step.
`--target cpu` rehearses all but the tests on a machine with no GPU, and the simulated GPU rehearses all of it.
"""

import argparse
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_autosched as tas
from benchmarks.gpu import machine
from benchmarks.side_by_side import median_ms

# On a real GPU the whole check should take about five minutes, of which searching takes under two.
TESTS_S = 180
SEARCH_S = {"bert": 50, "attention": 20, "matmul": 12, "linear_gelu": 12, "residual_norm": 8}  # the most telling first
SLACK_S = 60  # for starting, tracing and comparing, after which a workload is taken to hang
SIMULATOR_SLOWNESS = 10
_OUTCOME = re.compile(r"\b(PASSED|FAILED|ERROR|SKIPPED)\b")


def workload(name, device, size):
    """A function and its arguments."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def attention(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    def linear_gelu(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias))

    def residual_norm(x, residual, weight):
        return F.layer_norm(x + residual, (size,), weight, weight)

    def bert():
        from transformers import BertConfig, BertModel

        hidden, layers = size * 3 // 16, max(1, min(12, size // 128))
        widths = {"hidden_size": hidden, "intermediate_size": 4 * hidden, "num_attention_heads": max(1, hidden // 64)}
        config = BertConfig(**widths, num_hidden_layers=layers)
        return BertModel(config).eval().to(device, dtype), (torch.randint(config.vocab_size, (8, 128), device=device),)

    scale = size**-0.5
    return {
        "bert": bert,
        "attention": lambda: (attention, tuple(randn(1, max(1, size // 128), size, 128) for _ in range(3))),
        "matmul": lambda: (torch.mm, (randn(size, size), randn(size, size) * scale)),
        "linear_gelu": lambda: (linear_gelu, (randn(size // 4, size), randn(size, size) * scale, randn(size))),
        "residual_norm": lambda: (residual_norm, (randn(size, size), randn(size, size), randn(size))),
    }[name]()


@torch.no_grad()
def compare(name, settings, database):
    torch.manual_seed(0)
    function, args = workload(name, settings.target, settings.size)
    limits = {"budget_s": SEARCH_S[name] * settings.slowness, "trials": settings.trials}
    fast = tas.optimize(function, args, target=settings.target, library=False, database=database, **limits)
    got, wanted = (tree_leaves(f(*args))[:1] for f in (fast, function))
    calls = {"eager": lambda: function(*args), "tuned": lambda: fast(*args)}
    times = median_ms(calls, turns=1 if settings.is_simulated else 15)
    return {
        "eager_ms": times["eager"],
        "tuned_ms": times["tuned"],
        "relative_error": None if machine.is_dry(settings.target) else machine.relative_error(got, wanted),
        "report": fast.report.to_dict(),
    }


def is_sound(row, settings):
    if "error" in row or not (row["relative_error"] or 0) < machine.LARGEST_ERROR:
        return False
    is_measured = settings.trials == 0 or row["report"]["tasks"][0]["time_us"] is not None
    return is_measured and row["report"]["generated_flop_share"] > 0.9


def run_workloads(results, settings, database):
    """In a process that is replaced after any failure, since some leave CUDA unusable."""
    child = None
    for name, seconds in SEARCH_S.items():
        child = child or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            row = child.submit(compare, name, settings, database).result((seconds + SLACK_S) * settings.slowness)
        except Exception:
            row, child = {"error": traceback.format_exc()}, None
            for process in multiprocessing.active_children():
                process.kill()
        results["workloads"][name] = row
        machine.save(results, settings.output)
        print(name, {key: value for key, value in row.items() if key != "report"}, flush=True)
    if child:
        child.shutdown()


def run_tests(results, settings):
    processes = ["-n", str(min(8, len(os.sched_getaffinity(0))))] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu and not network", "-p", "no:cacheprovider", *processes]
    results["tests"], results["test_outcomes"] = "timed out", {}
    # Several processes would each start a thread for every core.
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive", "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen([*command, "--tb=short"], env=environment, stdout=subprocess.PIPE, text=True) as tests:
        # Interrupted, pytest still prints the failures so far.
        steps = ((TESTS_S, signal.SIGINT), (TESTS_S + 15, signal.SIGKILL))
        timers = [threading.Timer(seconds * settings.slowness, tests.send_signal, [end]) for seconds, end in steps]
        for timer in timers:
            timer.daemon = True
            timer.start()
        for line in tests.stdout:
            outcome, test = _OUTCOME.search(line), re.search(r"tests/\S+::\w+(\[.*?\](?=\s))?", line)
            if outcome and test:
                results["test_outcomes"][test[0]] = outcome[0].lower()
                machine.save(results, settings.output)
            if not (test and (not outcome or outcome[0] == "PASSED")):
                print(line, end="", flush=True)
    if timers[0].is_alive():
        results["tests"] = "failed" if tests.returncode else "passed"
    for timer in timers:
        timer.cancel()
    machine.save(results, settings.output)


def parsed():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--target", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", type=int, help="the operators' side, a multiple of 64: 4096, or 128 if interpreted")
    parser.add_argument("--trials", type=int, help="for each workload, on top of its limit in seconds")
    settings = parser.parse_args()
    if settings.target == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "gpu-check needs a CUDA GPU, and torch finds none\n")
    settings.is_simulated = machine.is_simulated(settings.target)
    settings.slowness = SIMULATOR_SLOWNESS if settings.is_simulated else 1
    settings.size = settings.size or (128 if settings.is_simulated and not machine.is_dry(settings.target) else 4096)
    if settings.is_simulated and settings.trials is None:
        settings.trials = 12
    return settings


def main():
    settings = parsed()
    results = machine.description(settings.target) | {"tests": "not run", "workloads": {}}
    if settings.is_simulated:
        print(results.setdefault("warning", machine.INVENTED))
    if settings.target == "cuda" and not machine.is_dry(settings.target):
        run_tests(results, settings)
    with tempfile.TemporaryDirectory() as folder:
        is_worth_keeping = settings.target == "cuda" and not settings.is_simulated
        database = settings.output.with_suffix(".sqlite") if is_worth_keeping else Path(folder, "check.sqlite")
        run_workloads(results, settings, database)

    faults = [name for name, row in results["workloads"].items() if not is_sound(row, settings)]
    faults += ["the tests"] * (results["tests"] in ("failed", "timed out"))
    sys.exit(f"These failed: {', '.join(faults)}. See {settings.output}." if faults else 0)


if __name__ == "__main__":
    main()
