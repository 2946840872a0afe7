"""The GPU workloads against eager, default Inductor and max-autotune. It needs no network.

One call works for a slice of under 8 minutes, on the most telling steps that are left, and prints the table so far.
Call it again until it is finished. After each step all that it has done is in the output folder: `results.json`, and
every (task, trace, time) in `measurements.sqlite.xz`. Rehearse it on the simulated GPU, or with `--device cpu`.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from uuid import uuid4

import torch
from torch.utils._pytree import tree_leaves

import torch_autosched as tas
from benchmarks.gpu import machine
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.side_by_side import median_ms
from torch_autosched.search.measure.timing import time_calls
from torch_autosched.search.targets.gpu.timer import graph_stopwatch
from torch_autosched.search.targets.timer import seconds_of_second_run

RIVALS = ("inductor", "max-autotune")
# One of each kind meets the rivals at once. The others are all tuned first, which is what a prior learns from.
FIRST = ("bert", "attention_128_causal", "matmul_4096", "residual_norm", "llama_decode_in_place")
MODEL_S, OPERATOR_S = 45, 12  # of search
LONGEST_STEP_S = 600  # over several slices, after which a step is given up
_REPEATS = 4  # of an operator in a CUDA graph; those here take at least tens of microseconds


def steps_in_order(names):
    """Each runs in its own process. Compilers leave their caches to the comparison."""
    first, later = [name for name in FIRST if name in names], [name for name in names if name not in FIRST]
    return [
        *((name, step) for name in first for step in ("autosched", *RIVALS, "compare")),
        *((name, "autosched") for name in later),
        *((name, step) for name in later for step in (*RIVALS, "compare")),
    ]


class Contest:
    """One workload. A model runs in a CUDA graph of its compiler's making, and an operator in the stopwatch's."""

    def __init__(self, name, settings):
        torch.manual_seed(0)
        self.settings, self.workload = settings, WORKLOADS[name]
        self.function, self.args = self.workload.make(settings.device, settings.scale)
        self.is_model = self.workload.family.endswith("models")
        torch.set_grad_enabled(self.workload.is_training)

    def compiled(self, compiler, **options):
        if compiler == "autosched":
            settings = {"library": self.is_model, "cuda_graphs": self.is_model}
            database = self.settings.output / "measurements.sqlite"
            return tas.optimize(self.function, self.args, database=database, **settings, **options)
        if compiler == "inductor":
            return torch.compile(self.function, dynamic=False)
        tuned = {"max_autotune": True, "coordinate_descent_tuning": True, "triton.enable_persistent_tma_matmul": True}
        if machine.is_simulated(self.settings.device):  # there is nothing to learn from more configs there
            tuned |= {"coordinate_descent_tuning": False, "test_configs.max_mm_configs": 1}
        return torch.compile(self.function, dynamic=False, options=tuned | {"triton.cudagraphs": self.is_model})

    def call(self, function):
        """Its first result, or for a training step the gradients."""
        torch.compiler.cudagraph_mark_step_begin()
        result = tree_leaves(function(*self.args))[0]
        return torch.autograd.grad(result, list(self.function.parameters())) if self.workload.is_training else [result]

    def against_eager(self, functions):
        wanted, is_dry = self.call(self.function), machine.is_dry(self.settings.device)
        errors = {name: machine.relative_error(self.call(f), wanted) for name, f in functions.items()}
        calls = {name: lambda f=f: self.call(f) for name, f in ({"eager": self.function} | functions).items()}
        if self.workload.family == "rows":  # a copy that moves as many bytes as the kernels must
            moved = sum(task.program.bytes_moved for task in tas.extract_tasks(self.function, self.args))
            source, copy = torch.zeros(2, moved // 2, dtype=torch.uint8, device=self.settings.device)
            calls["copy"] = lambda: copy.copy_(source)
        if self.is_model:
            turns = 1 if machine.is_simulated(self.settings.device) else 15
            times = {name: ms * 1e3 for name, ms in median_ms(calls, turns).items()}
        else:
            timings = time_calls([self.stopwatch(call) for call in calls.values()], 0.2)
            times = {name: timing.us for name, timing in zip(calls, timings)}
        report = functions["autosched"].report.to_dict()
        return {"us": times, "relative_error": dict.fromkeys(errors) if is_dry else errors, "report": report}

    def stopwatch(self, call):
        if self.settings.device == "cuda":
            return graph_stopwatch(call, _REPEATS)
        return partial(seconds_of_second_run, call)

    def limits(self):
        """Seconds mean nothing on the simulated GPU, so there each task gets its first trial, and a few get more."""
        budget_s, trials = self.settings.budget, self.settings.trials
        if machine.is_simulated(self.settings.device):
            return {"budget_s": budget_s, "trials": trials or len(tas.extract_tasks(self.function, self.args)) + 2}
        return {"budget_s": budget_s or (MODEL_S if self.is_model else OPERATOR_S), "trials": trials}

    def step(self, step, done):
        if step == "compare":
            working = ["autosched", *(rival for rival in RIVALS if "error" not in done.get(rival, {}))]
            return self.against_eager({name: self.compiled(name, trials=0) for name in working})
        limits, start = self.limits() if step == "autosched" else {}, time.perf_counter()
        self.call(function := self.compiled(step, **limits))
        seconds = {"seconds": time.perf_counter() - start}
        return seconds | (self.against_eager({step: function}) if step == "autosched" else {})


def run_slice(results, settings):
    """Returns whether every step is done."""
    deadline = time.monotonic() + settings.seconds
    # Not in the output folder, which is to be taken away. They start empty, so that tuning times are fair.
    caches = Path(tempfile.gettempdir(), f"gpu-suite-{results['caches']}")
    variables = {"TORCH_AUTOSCHED_CACHE": str(caches), "TORCHINDUCTOR_CACHE_DIR": str(caches / "inductor")}
    for name, step in steps_in_order(settings.workloads):
        if step in (done := results["workloads"].setdefault(name, {})):
            continue
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--step", name, step]
        start, earlier_s = time.monotonic(), done.pop(f"{step} so far", 0)
        timeout = min(deadline - start, settings.longest_step - earlier_s)
        try:
            ended = subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=timeout)
            failure = {"error": ended.stderr.decode(errors="replace")[-3000:]}
            done[step] = failure if ended.returncode else json.loads(ended.stdout.splitlines()[-1])
        except subprocess.TimeoutExpired:
            if time.monotonic() >= deadline:  # its caches are kept, so the time that it has had counts
                done[f"{step} so far"] = earlier_s + time.monotonic() - start
                save(results, settings.output)
                return False
            done[step] = {"error": f"it was given up after {settings.longest_step:.0f} s"}
        if "seconds" in done[step]:
            done[step]["seconds"] += earlier_s
        save(results, settings.output)
        print(name, step, {key: value for key, value in done[step].items() if key != "report"}, flush=True)
    return True


def save(results, folder):
    machine.save(results, folder / "results.json")
    if (database := folder / "measurements.sqlite").exists():
        tas.SqliteDatabase(database)  # which undoes a write that a killed step left half done
        (draft := folder / "measurements.part").write_bytes(lzma.compress(database.read_bytes(), preset=1))
        draft.replace(folder / "measurements.sqlite.xz")


def print_table(results):
    print(f"On {results['device']}, each rival's time divided by ours; then seconds of tuning, ours and max-autotune's")
    by_rival = {}
    for name, done in results["workloads"].items():
        row = next((done[step] for step in ("compare", "autosched") if "us" in done.get(step, {})), None)
        failed = [step for step, outcome in done.items() if isinstance(outcome, dict) and "error" in outcome]
        if row and not (row["relative_error"]["autosched"] or 0) < machine.LARGEST_ERROR:
            row, failed = None, [*failed, "the comparison of our results with eager's"]
        note = f"FAILED: {', '.join(failed)}" * bool(failed)
        if row is None:
            print(f"{name:22} {note or 'not reached'}")
            continue
        tasks = row["report"]["tasks"]
        if unmeasured := sum(task["time_us"] is None for task in tasks):
            note += f" ({unmeasured} of {len(tasks)} tasks unmeasured)"
        ratios = {rival: us / row["us"]["autosched"] for rival, us in row["us"].items() if rival != "autosched"}
        for rival, ratio in ratios.items():
            by_rival.setdefault((WORKLOADS[name].family, rival), []).append(ratio)
        seconds = [f"{done[c]['seconds']:5.0f}" for c in ("autosched", "max-autotune") if "seconds" in done.get(c, {})]
        print(f"{name:22}", *(f"{rival} {ratio:5.2f}" for rival, ratio in ratios.items()), *seconds, note, sep="  ")
    for (family, rival), ratios in sorted(by_rival.items()):
        print(f"{family}, {rival}: geomean {geometric_mean(ratios):.2f} of {len(ratios)}")


def parsed():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--output", type=Path, default=Path("gpu-suite"))
    parser.add_argument("--seconds", type=float, default=440, help="the length of a slice")
    parser.add_argument("--longest-step", type=float, default=LONGEST_STEP_S, metavar="SECONDS")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=int, default=1, help="divide sizes by this")
    parser.add_argument("--budget", type=float, help=f"seconds of search: {MODEL_S} for a model, else {OPERATOR_S}")
    parser.add_argument("--trials", type=int, help="for each workload, on top of its limit in seconds")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if unknown := [name for name in settings.workloads if name not in WORKLOADS]:
        parser.error(f"there is no workload {unknown[0]}")
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "the suite needs a CUDA GPU, and torch finds none\n")
    settings.output = settings.output.absolute()
    return settings


def main():
    settings = parsed()
    (folder := settings.output).mkdir(parents=True, exist_ok=True)
    setup = machine.description(settings.device) | {"scale": settings.scale}
    saved, database, packed = (folder / n for n in ("results.json", "measurements.sqlite", "measurements.sqlite.xz"))
    results = json.loads(saved.read_text()) if saved.exists() else setup | {"workloads": {}}
    if any(results[key] != value for key, value in setup.items()):
        sys.exit(f"{saved} is from another device, scale or version; choose another --output")
    if settings.step:
        name, step = settings.step
        return print(json.dumps(Contest(name, settings).step(step, results["workloads"].get(name, {}))))

    results.setdefault("caches", uuid4().hex)
    if machine.is_simulated(settings.device):
        results["warning"] = machine.INVENTED
    if packed.exists() and not database.exists():
        database.write_bytes(lzma.decompress(packed.read_bytes()))
    is_finished = run_slice(results, settings)
    print_table(results)
    print(results.get("warning", ""))
    print("The suite is finished." if is_finished else "The slice is over. Run this again to go on.")


if __name__ == "__main__":
    main()
