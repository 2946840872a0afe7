"""Launches and bytes for each call of a model: ours, with default schedules, and Inductor's.

    SIM_DRY=1 tests/simulated_gpu/run .venv/bin/python -m benchmarks.gpu.counts

Each side is compiled and then called on the simulated GPU, which lists the launches. A library operator counts as one.
Inductor's `max-autotune` picks each product by timing it, so it lies between the two columns that are given for it.
"""

import argparse
import gc
import sys
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from unittest.mock import patch

import torch
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.scheduler import ExternKernelSchedulerNode, NopKernelSchedulerNode, Scheduler
from transformers.initialization import no_init_weights

import torch_autosched as tas
from benchmarks.gpu import machine, traffic
from benchmarks.gpu.counted_workloads import INFERENCE, QUANTISED, TRAINING
from torch_autosched.capture.wrapper import wrapper_of

# Coordinate descent is part of `max-autotune`, and also makes Inductor generate its matrix-vector products.
_INDUCTOR = {
    "coordinate_descent_tuning": True,
    "force_disable_caches": True,
    "compile_threads": 1,
    "size_asserts": False,
    "triton.autotune_pointwise": False,
}
_TEMPLATES = {
    "max_autotune_gemm": True,
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "max_autotune_conv_backends": "TRITON",
    "benchmark_epilogue_fusion": False,
    "test_configs.max_mm_configs": 1,
}


def _call(compiled, function, args):
    result = compiled(*args)
    if torch.is_grad_enabled():
        torch.autograd.grad(result, list(function.parameters()))


def _counted(call, generated):
    """Each launch's name and bytes. `generated` are those of the Triton kernels, as their compiler gives them."""
    from simulated_gpu import timeline

    with timeline.ledger() as launches:
        call()
    library = [(launch.name, traffic.of_aten(launch)) for launch in launches if launch.arguments is not None]
    if len(library) + len(generated) != len(launches):
        raise RuntimeError(f"{len(launches) - len(library)} Triton kernels ran, and {len(generated)} were compiled")
    # The ledger keeps the library's tensors alive, so the peak of memory is that of another call.
    del launches
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    call()
    return library + generated


def _described(launch, used):
    spills = [f"spills {used.spill_bytes} bytes"] if used.spill_bytes else []
    return ", ".join([launch.name, f"{launch.grid[0]} programs", *spills, *used.warnings])


def ours(function, args, **options):
    with tempfile.TemporaryDirectory() as folder:
        fast = tas.optimize(function, args, trials=0, database=Path(folder, "empty.sqlite"), **options)
        session, generated = wrapper_of(fast).session, []
        for graph in session.graphs:
            for site, kernel in session.kernels.of(graph.extraction).items():
                moved = traffic.of_generated(session.kernels.results[site.task.identity].schedule, kernel.lowered)
                names = map(_described, kernel.lowered.launches, kernel.resources)
                generated += list(zip(names, moved)) * graph.calls
        _call(fast, function, args)
        return _counted(partial(_call, fast, function, args), generated)


@contextmanager
def _inductors_kernels():
    """A list that gains the name and the bytes of each Triton kernel that Inductor generates meanwhile."""
    kernels, generate = [], Scheduler.codegen

    def generate_and_note(scheduler):
        generate(scheduler)
        for node in scheduler.nodes:
            if not isinstance(node, ExternKernelSchedulerNode | NopKernelSchedulerNode):
                origins = {origin.name.rstrip("_0123456789") for n in node.get_nodes() for origin in n.node.origins}
                kernels.append((" ".join(sorted(origins)), traffic.of_inductors(node)))

    # The descent compiles many variants of each kernel, and changes no count.
    with (
        patch.object(Scheduler, "codegen", generate_and_note),
        patch.object(CachingAutotuner, "coordinate_descent_tuning", lambda self, launcher, *_, **__: launcher),
    ):
        yield kernels


def inductor(function, args, **options):
    with torch._inductor.config.patch(_INDUCTOR | options), _inductors_kernels() as generated:
        compiled = torch.compile(function, dynamic=False)
        _call(compiled, function, args)
        return _counted(partial(_call, compiled, function, args), generated)


SIDES = {
    "generated": partial(ours, library=False, exact_random=False),
    "default": ours,
    "inductor-library": inductor,
    "inductor-templates": partial(inductor, **_TEMPLATES),
}
_RATIOS = (("generated", "inductor-library"), ("generated", "inductor-templates"), ("default", "inductor-library"))


def count(make, side, is_training=False):
    torch.compiler.reset()
    with no_init_weights():
        function, args = make()
    with torch.set_grad_enabled(is_training):
        return SIDES[side](function, args)


def _print_ratios(totals):
    for side, rival in _RATIOS:
        rows = [row for name, row in totals.items() if name in INFERENCE and side in row and rival in row]
        for position, what in enumerate(("launches", "bytes") if rows else ()):
            ratios = [row[side][position] / row[rival][position] for row in rows]
            print(f"{what}, {side} / {rival}: geometric mean {geometric_mean(ratios):.2f}, at most {max(ratios):.2f}")


def main():
    workloads = INFERENCE | QUANTISED | TRAINING
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(workloads), help=f"of {', '.join(workloads)}")
    parser.add_argument("--sides", nargs="+", default=list(SIDES), choices=list(SIDES))
    parser.add_argument("--launches", action="store_true", help="list each launch")
    settings = parser.parse_args()
    if unknown := set(settings.workloads) - set(workloads):
        parser.error(f"there is no workload {unknown.pop()}")
    if not torch.cuda.is_available() or not machine.is_dry("cuda"):
        sys.exit(
            "this needs the simulated GPU, which must compute nothing: SIM_DRY=1 tests/simulated_gpu/run python ..."
        )

    print(f"| Launches / MB | {' | '.join(settings.sides)} |\n|{'---|' * (1 + len(settings.sides))}")
    totals = {}
    for name in settings.workloads:
        found, peaks = {}, []
        for side in settings.sides:
            found[side] = count(workloads[name], side, name in TRAINING)
            peaks.append(f"{torch.cuda.max_memory_allocated() / 1e6:,.0f}")
        totals[name] = {side: (len(rows), sum(moved for _, moved in rows)) for side, rows in found.items()}
        cells = (f"{launches} / {moved / 1e6:,.0f}" for launches, moved in totals[name].values())
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
        if name in TRAINING:
            print(f"| {name}: peak MB | {' | '.join(peaks)} |", flush=True)
        for side, rows in found.items() if settings.launches else ():
            for (kernel, moved), times in Counter(rows).items():
                print(f"    {side}: {times} x {moved / 1e6:.1f} MB, {kernel}")
    print("\nOver the inference workloads:")
    _print_ratios(totals)


if __name__ == "__main__":
    main()
