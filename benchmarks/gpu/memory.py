"""The GPU memory that checking and timing each task of the GPU suite takes, against its limit.

The limit is twice the task's tensors and 1 GiB. A dry run on the simulated GPU gives these figures too.
"""

import argparse
import gc
import sys

import torch

import torch_autosched as tas
from benchmarks.gpu.workloads import WORKLOADS
from torch_autosched.lowering.build import lower
from torch_autosched.search.measure.bench import Bench
from torch_autosched.search.measure.checking.room import tensor_bytes
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.targets.gpu import timer


def empty_the_card():
    timer._eviction_buffer.cache_clear()
    gc.collect()
    torch.cuda.empty_cache()


@torch.no_grad()
def peak_of_measuring(task):
    """The most that the allocator holds for two trials of the default schedule, of which the first sets the scale."""
    empty_the_card()
    torch.cuda.reset_peak_memory_stats()
    before, kernel, bench = torch.cuda.memory_reserved(), lower(default_schedule(task).mod), Bench(task)
    for _ in range(2):
        if isinstance(outcome := bench.measure([kernel])[0], str):
            raise RuntimeError(f"{task.name}: {outcome}")
    return torch.cuda.max_memory_reserved() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    shares = {}
    for name in parser.parse_args().workloads:
        torch.compiler.reset()
        for task in tas.extract_tasks(*WORKLOADS[name].make("cuda", 1)):
            if task.key not in shares:
                peak, tensors = peak_of_measuring(task), tensor_bytes(task.program)
                shares[task.key] = share = peak / (2 * tensors + (1 << 30))
                print(f"{name:22}{task.name:60}{tensors >> 20:6} MiB, peak {peak >> 20:6}, {share:4.0%} of its limit")
    print(f"{len(shares)} tasks were checked; the largest peak is {max(shares.values()):.0%} of its limit")
    sys.exit(max(shares.values()) > 1)


if __name__ == "__main__":
    main()
