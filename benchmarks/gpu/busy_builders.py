"""How busy a GPU search keeps 16 builders, with stand-ins that take 3 s to build a kernel and 50 ms to time one.

It needs no GPU: the stand-ins sleep and make up times, so what is measured is the search's own scheduling.
"""

import argparse
import tempfile
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch_autosched as tas
from benchmarks.gpu.kernels import on, tasks_of

BUILDERS, BUILD_S, RUN_S, TASKS = 16, 3.0, 0.05, 27


class BatchBuilder:
    """As a user's own may be: it takes one batch at a time."""

    def __init__(self):
        self.starts, self._cores = [], ThreadPoolExecutor(BUILDERS)

    def _build(self, kernel):
        self.starts.append(time.monotonic())
        time.sleep(BUILD_S)
        return tas.BuildResult(BUILD_S)

    def build(self, kernels):
        return list(self._cores.map(self._build, kernels))


class ConcurrentBuilder(BatchBuilder):
    """As `LocalBuilder` is."""

    def concurrency(self):
        return BUILDERS


class Runner:
    def run(self, task, kernels):
        time.sleep(RUN_S * len(kernels))
        slowness = (1 + zlib.crc32(kernel.source.encode() if kernel else b"") / 2**32 for kernel in kernels)
        return [tas.Measurement(task.work / task.count / 1e8 * factor, RUN_S) for factor in slowness]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget", type=float, default=60, help="seconds")
    budget_s = parser.parse_args().budget
    tasks = [on("sm_90", task) for task in tasks_of("resnet50")][:TASKS]
    for builder in (ConcurrentBuilder(), BatchBuilder()):
        with tempfile.TemporaryDirectory() as folder:
            options = {"database": Path(folder, "trials.sqlite"), "builder": builder, "runner": Runner()}
            start = time.monotonic()
            trials = sum(result.trials for result in tas.tune(tasks, budget_s=budget_s, verbose=False, **options))
            end = time.monotonic()
        busy = sum(min(BUILD_S, end - began) for began in builder.starts) / BUILDERS / (end - start)
        rate = 60 * trials / (end - start)
        print(f"{type(builder).__name__}: {len(tasks)} tasks, {rate:.0f} trials a minute, builders {busy:.0%} busy")


if __name__ == "__main__":
    main()
