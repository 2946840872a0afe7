"""Audit the GPU workloads' kernels with no GPU: do they compile and fit, and is their PTX what it should be?"""

import argparse
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import torch
from torch._subclasses import FakeTensorMode
from transformers.initialization import no_init_weights

import torch_autosched as tas
from benchmarks.gpu.workloads import WORKLOADS
from torch_autosched.lowering.backends.triton.backend import CudaBackend
from torch_autosched.lowering.backends.triton.descriptors import has_aligned_rows
from torch_autosched.lowering.backends.triton.gpus import GPU_PRESETS
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.candidate import Candidate
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.targets.gpu.estimate import footprints

ARCHS = ("sm_80", "sm_89", "sm_90", "sm_100", "gfx942")
_WORTH_VECTORS = 1 << 20  # bytes


def tasks_of(name):
    """Traced on the CPU, because fake CUDA tensors would take attention apart."""
    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True), no_init_weights():
        function, args = WORKLOADS[name].make("cpu", 1)
    return tas.extract_tasks(function, args, target="interpreter")


def on(arch, task):
    return replace(task, target=Target(CudaBackend(), "no device", GPU_PRESETS[arch]))


def shortcomings(task, kernel):
    """What the kernel, compiled for sm_90, lacks."""
    program, ptx, used = task.program, kernel.stage("ptx"), kernel.resources
    products = [compute for compute in program.computes if as_contraction(compute)]
    found = ["spills"] * any(launch.spill_bytes for launch in used)
    if products and min(_rows(compute) for compute in products) >= 64:
        factors = [b for b in program.inputs if any(b in compute.reads for compute in products)]
        found += ["no wgmma"] * ("wgmma.mma_async" not in ptx)
        has_steps = "for " in kernel.source  # or there is nothing to load ahead
        if has_steps and all(map(has_aligned_rows, factors)) and "cp.async" not in ptx:
            found.append("no asynchronous copies")
    if program.bytes_moved >= _WORTH_VECTORS:
        found += ["no 128-bit accesses"] * (not re.search(r"ld\.global\S*\.(v4\.b32|v2\.b64)|cp\.async", ptx))
    return found


def _rows(compute):
    return torch.Size(axis.extent for axis in as_contraction(compute).rows).numel()


def audit_default(task):
    """A line on the task's default schedules, and whether they are all sound."""
    faults, line = [], ""
    for arch in ARCHS:
        try:
            schedule = default_schedule(on(arch, task))
            kernel = tas.build(schedule)
        except tas.AutoschedError as error:
            faults.append(f"{arch}: {error}")
            continue
        if arch == "sm_90":
            faults += shortcomings(task, kernel)
            for launch, used, guess in zip(kernel.lowered.launches, kernel.resources, footprints(schedule.mod)):
                line += (
                    f" [grid {launch.grid[0]}, {launch.num_warps} warps, registers {used.registers}"
                    f" (~{guess.registers:.0f}), shared {used.shared_bytes} (~{guess.shared_bytes})"
                    f"{', TMA' * bool(launch.descriptors)}]"
                )
    return f"{task.name}{line} {'; '.join(faults).upper()}", not faults


def audit_candidates(task, count):
    """How many candidates of a search's first round reach the builder, how many fit, and how many are then timed."""
    context, strategy = tas.TuneContext(on("sm_90", task)), tas.ReplayTrace()
    strategy.initialize(context)
    strategy.pre_tuning(count, count, context.generate_design_spaces())
    candidates: list[Candidate] = strategy.generate_measure_candidates()
    fitting = []
    for candidate in candidates:
        try:
            candidate.resources = tas.build(candidate.schedule).resources
            fitting.append(candidate)
        except tas.CompileError as error:
            print(f"  {error}"[:200], flush=True)
    return len(candidates), len(fitting), sum(not candidate.flaw for candidate in fitting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=[n for n, w in WORKLOADS.items() if w.family == "models"])
    parser.add_argument("--candidates", type=int, default=4, help="random ones to compile for each task")
    settings = parser.parse_args()
    tasks = list({task.key: task for name in settings.workloads for task in tasks_of(name)}.values())
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        sound = 0
        for line, is_sound in pool.map(audit_default, tasks):
            print(line, flush=True)
            sound += is_sound
        print(f"{sound} of {len(tasks)} tasks have sound default schedules on {', '.join(ARCHS)}")
        if settings.candidates:
            counts = pool.map(audit_candidates, tasks, [settings.candidates] * len(tasks))
            built, fitting, timed = map(sum, zip(*counts))
            print(
                f"of {built} candidates, {fitting / built:.1%} compile and fit, and {timed / built:.1%} would be timed"
            )
    sys.exit(sound < len(tasks))


if __name__ == "__main__":
    main()
