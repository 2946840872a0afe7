"""The GPU workloads against eager, default Inductor and max-autotune. It needs no network.

One call works for a slice of under 8 minutes; call it again until it prints the table. All that it has done is in the
output folder: `results.json`, and every (task, trace, time) in `measurements.sqlite.xz`.
`--device cpu --scale 32` rehearses it with no GPU.
"""

import argparse
import json
import lzma
import os
import subprocess
import sys
import time
from contextlib import nullcontext, suppress
from pathlib import Path
from statistics import geometric_mean

import torch
import triton
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

import torch_autosched as tas
from benchmarks.gpu_workloads import WORKLOADS
from benchmarks.side_by_side import median_ms
from torch_autosched.search.measure.timing import stopwatch, time_calls

COMPILERS = ("inductor", "max-autotune", "autosched")
STEPS = (*COMPILERS, "compare")  # each in its own process; compilers leave their caches to the comparison
_LARGEST_ERROR = 0.03


def compiled(compiler, function, args, family, settings, **options):
    """Whole models run in CUDA graphs of their compiler's making. Operators are put in one by the stopwatch."""
    is_model = family == "models"
    if compiler == "autosched":
        database, library = settings.output / "measurements.sqlite", is_model
        return tas.optimize(function, args, database=database, library=library, cuda_graphs=is_model, **options)
    if compiler == "inductor":
        return torch.compile(function, dynamic=False)
    tuned = {"max_autotune": True, "coordinate_descent_tuning": True, "triton.enable_persistent_tma_matmul": True}
    return torch.compile(function, dynamic=False, options=tuned | {"triton.cudagraphs": is_model})


def compare(function, args, family, settings):
    rivals = {name: compiled(name, function, args, family, settings, trials=0) for name in COMPILERS}
    wanted = tree_leaves(function(*args))[0].float()
    errors = {n: float((tree_leaves(f(*args))[0].float() - wanted).norm() / wanted.norm()) for n, f in rivals.items()}

    def eager():
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if family == "attention" else nullcontext():
            return function(*args)

    calls = {"eager": eager} | {name: lambda f=f: f(*args) for name, f in rivals.items()}
    if family == "rows":  # a copy that moves as many bytes as the kernels must
        moved = sum(task.program.bytes_moved for task in tas.extract_tasks(function, args))
        source, copy = torch.zeros(2, moved // 2, dtype=torch.uint8, device=settings.device)
        calls["copy"] = lambda: copy.copy_(source)
    if family == "models":
        times = {name: ms * 1e3 for name, ms in median_ms(calls, turns=15).items()}
    else:
        timings = time_calls([stopwatch(call, settings.device, 1) for call in calls.values()], 0.2)
        times = {name: timing.us for name, timing in zip(calls, timings)}
    return {"us": times, "relative_error": errors, "report": rivals["autosched"].report.to_dict()}


@torch.no_grad()
def run_step(name, step, done, settings):
    torch.manual_seed(0)
    family, (function, args) = WORKLOADS[name].family, WORKLOADS[name].make(settings.device, settings.scale)
    if step == "compare":
        return compare(function, args, family, settings)
    # We get no longer than max-autotune took, of which a fifth is kept for tracing and building.
    budget_s = 0.8 * min(done.get("max-autotune", {}).get("seconds", 60), 300)
    start = time.perf_counter()
    compiled(step, function, args, family, settings, budget_s=budget_s, trials=settings.trials)(*args)
    return {"seconds": time.perf_counter() - start}


def run_slice(results, settings):
    """Returns whether every step is done."""
    deadline, folder = time.monotonic() + settings.seconds, settings.output
    caches = {"TORCH_AUTOSCHED_CACHE": str(folder / "cache"), "TORCHINDUCTOR_CACHE_DIR": str(folder / "cache/inductor")}
    for name in settings.workloads:
        done = results["workloads"].setdefault(name, {})
        for step in (step for step in STEPS if step not in done):
            command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--step", name, step]
            start = time.monotonic()
            try:
                ended = subprocess.run(command, env=os.environ | caches, capture_output=True, timeout=deadline - start)
            except subprocess.TimeoutExpired:  # its caches are kept, so the time that it has had counts
                done[f"{step} so far"] = done.get(f"{step} so far", 0) + time.monotonic() - start
                return False
            failure = {"error": ended.stderr.decode(errors="replace")[-3000:]}
            done[step] = failure if ended.returncode else json.loads(ended.stdout.splitlines()[-1])
            if "seconds" in done[step]:
                done[step]["seconds"] += done.pop(f"{step} so far", 0)
            print(name, step, done[step].get("error") or done[step].get("us") or done[step], flush=True)
            (folder / "results.json").write_text(json.dumps(results, indent=1))
    return True


def print_table(results):
    print(f"On {results['device']}, each rival's time divided by ours; then seconds of tuning, ours and max-autotune's")
    by_family = {}
    for name, done in results["workloads"].items():
        row = done.get("compare", {})
        if "us" not in row or not row["relative_error"]["autosched"] < _LARGEST_ERROR:
            print(f"{name:22} failed or wrong; see results.json")
            continue
        ratios = {rival: us / row["us"]["autosched"] for rival, us in row["us"].items() if rival != "autosched"}
        by_family.setdefault(WORKLOADS[name].family, []).append(ratios)
        seconds = " ".join(f"{done[compiler].get('seconds', 0):5.0f}" for compiler in ("autosched", "max-autotune"))
        print(f"{name:22}", *(f"{rival} {ratio:5.2f}" for rival, ratio in ratios.items()), seconds, sep="  ")
    for family, rows in by_family.items():
        print(f"{family}, geomean:", *(f"{r} {geometric_mean(row[r] for row in rows):.2f}" for r in rows[0]), sep="  ")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--output", type=Path, default=Path("gpu-suite"))
    parser.add_argument("--seconds", type=float, default=440, help="the length of a slice")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--scale", type=int, default=1, help="divide sizes by this")
    parser.add_argument("--trials", type=int, help="for each workload, on top of its limit in seconds")
    parser.add_argument("--step", nargs=2, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "the suite needs a CUDA GPU, and torch finds none\n")
    settings.output = folder = settings.output.absolute()
    folder.mkdir(parents=True, exist_ok=True)
    setup = {
        "device": torch.cuda.get_device_name() if settings.device == "cuda" else "cpu",
        "scale": settings.scale,
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
    }
    saved, database, packed = (folder / n for n in ("results.json", "measurements.sqlite", "measurements.sqlite.xz"))
    results = json.loads(saved.read_text()) if saved.exists() else setup | {"workloads": {}}
    if any(results[key] != value for key, value in setup.items()):
        parser.exit(1, f"{saved} is from another device, scale or version; choose another --output\n")
    if settings.step:
        name, step = settings.step
        return print(json.dumps(run_step(name, step, results["workloads"].get(name, {}), settings)))

    if packed.exists() and not database.exists():
        database.write_bytes(lzma.decompress(packed.read_bytes()))
    is_finished = run_slice(results, settings)
    saved.write_text(json.dumps(results, indent=1))
    with suppress(FileNotFoundError):
        packed.write_bytes(lzma.compress(database.read_bytes()))
    return print_table(results) if is_finished else print("The slice is over. Run this again to go on.")


if __name__ == "__main__":
    main()
