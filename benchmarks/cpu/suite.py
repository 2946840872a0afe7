"""The CPU target beside eager, Inductor, ONNX Runtime and OpenVINO. It prints a table for each group.

All rivals of a workload are ready before any is timed. They then take turns, and a ratio is the median of the turns'.
"""

import argparse
import json
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

import numpy as np
import torch

import torch_autosched as tas
from benchmarks import plots
from benchmarks.cpu.rivals import OURS, SPIN_S, Rival
from benchmarks.cpu.workloads import GROUPS
from torch_autosched.comparing.race import seconds_of
from torch_autosched.lowering.backends.cpu.peaks import peak_flops, reader
from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.lowering.runtime.launcher import Call, Launcher

_MOST_ERROR = 1e-4  # the norm of a result's difference from eager's, over the norm of eager's
_MEMORY_SLACK = 1.2
_CHAIN = 100
_MIB = 1 << 20


def compare(group, name, turns, overrides):
    cpu, workload = make_target("cpu").cpu, GROUPS[group][name]
    with ExitStack() as processes:
        rivals = {n: processes.enter_context(Rival(n, group, name, overrides)) for n in (*workload.peers, OURS)}
        eager = rivals["eager"].facts
        errors = errors_against_eager(name, rivals)
        weights = [torch.ones(eager["weight_bytes"] + 64, dtype=torch.uint8)]
        rounds, read_weights = [], reader(cpu, weights)
        for _ in range(turns):
            seconds = {n: rival.turn() for n, rival in rivals.items()}
            time.sleep(SPIN_S)
            rounds.append(seconds | {"peak": peak_flops(cpu), "read": min(seconds_of(read_weights) for _ in range(2))})
        memory = {n: rival.peak_bytes() for n, rival in rivals.items()}
    return {
        "ms": {n: median(r[n] for r in rounds) * 1e3 for n in rivals},
        "speed-up": {n: median(r[n] / r[OURS] for r in rounds) for n in workload.peers},
        "ready_s": {n: rival.facts["ready_s"] for n, rival in rivals.items()},
        "error": errors[OURS],
        "generated": rivals[OURS].facts["report"]["generated_flop_share"],
        "peak_gflops": median(r["peak"] for r in rounds) / 1e9,
        "of_peak": {n: median(eager["flops"] / r[n] / r["peak"] for r in rounds) for n in rivals},
        "gb_per_s": median(eager["weight_bytes"] / r["read"] for r in rounds) / 1e9,
        "of_bandwidth": median(r["read"] / r[OURS] for r in rounds),
        "mib": {n: size / _MIB for n, size in memory.items()},
        "allowed_mib": (_MEMORY_SLACK * memory["eager"] + eager["weight_bytes"] * ("freeze" in workload.options))
        / _MIB,
    }


def errors_against_eager(name, rivals):
    errors = {n: _relative_error(rival.facts["result"], rivals["eager"].facts["result"]) for n, rival in rivals.items()}
    if wrong := {n: error for n, error in errors.items() if not error <= _MOST_ERROR}:
        raise SystemExit(f"{name}: these are far from eager: {wrong}")
    return errors


def _relative_error(got, wanted):
    return float(np.linalg.norm((got - wanted).astype(float)) / np.linalg.norm(wanted.astype(float)))


def table(group, results):
    rows = []
    for name, result in results.items():
        row = {group: name} | {f"{rival}, ms": f"{ms:.4g}" for rival, ms in result["ms"].items()}
        row["Over the fastest peer"] = f"{min(result['speed-up'].values()):.2f}×"
        if group == "decoding":
            row["Of the memory's bandwidth"] = f"{result['of_bandwidth']:.0%} of {result['gb_per_s']:.0f} GB/s"
        elif group != "rows":
            row["Of the peak"] = f"{result['of_peak'][OURS]:.0%} of {result['peak_gflops']:.0f} GFLOP/s"
        row |= {"Ready in": f"{result['ready_s'][OURS]:.0f} s", "Generated FLOPs": f"{result['generated']:.0%}"}
        row["Error"] = f"{result['error']:.1e}"
        if group not in ("rows", "products"):
            row["Peak MiB: eager, ours, allowed"] = "{eager:.0f}, {:.0f}, {:.0f}".format(
                result["mib"][OURS], result["allowed_mib"], **result["mib"]
            )
        rows.append(row)
    lines = [rows[0], ["---"] * len(rows[0]), *(row.values() for row in rows)]
    mean = geometric_mean(min(result["speed-up"].values()) for result in results.values())
    return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\nGeometric mean: {mean:.2f}×\n"


def call_overhead():
    """Microseconds for each further kernel of a run, on one vector: in one thread, and waking all of them."""
    x, costs = torch.randn(16), {}
    (task,) = tas.extract_tasks(torch.neg, (x,), target="cpu")
    for kind in ("vectorize", "parallel"):
        sch = tas.Schedule(task)
        getattr(sch, kind)(*sch.get_loops(sch.get_block("neg")))
        calls = [Call(tas.build(sch).lowered, [(n, 0)], {}) for n in range(_CHAIN + 1)]
        runs = (Launcher([(task.program.inputs[0], {})], calls[:count], [count]) for count in (1, _CHAIN + 1))
        one, chain = (median(seconds_of(lambda run=run: run(x)) for _ in range(2000)) * 1e6 for run in runs)
        costs |= {kind: (chain - one) / _CHAIN, "run": costs.get("run", one)}
    return "A kernel call: {vectorize:.2f} µs, or {parallel:.2f} µs with threads. Starting a run: {run:.1f} µs".format(
        **costs
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "groups", nargs="*", default=[group for group in GROUPS if group != "quantised"], help=f"of {', '.join(GROUPS)}"
    )
    parser.add_argument("--only", default="", help="run only the workloads whose names contain this")
    parser.add_argument("--turns", type=int, default=15)
    parser.add_argument("--budget-s", type=float, help="in the place of each group's own")
    parser.add_argument("--output", type=Path, help="write every figure to this JSON file")
    parser.add_argument("--plot", type=Path, help="draw the frozen models in this file")
    settings = parser.parse_args()
    if unknown := set(settings.groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(sorted(unknown))}")
    overrides, results = {} if settings.budget_s is None else {"budget_s": settings.budget_s}, {}

    print(f"{make_target('cpu').key}, torch {torch.__version__}\n{call_overhead()}\n", flush=True)
    for group in settings.groups:
        for name in (name for name in GROUPS[group] if settings.only in name):
            results.setdefault(group, {})[name] = compare(group, name, settings.turns, overrides)
            if settings.output:
                settings.output.write_text(json.dumps(results, indent=1))
        if group in results:
            print(table(group, results[group]), flush=True)
    if settings.plot and "frozen" in results:
        plots.speeds(settings.plot, {name: result["ms"] for name, result in results["frozen"].items()})


if __name__ == "__main__":
    main()
