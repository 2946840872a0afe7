"""Tune one fp32 matmul here and with TVM MetaSchedule, from cold caches, and time the two kernels in turns.

TVM needs a Python of its own, without torch, which each of its many worker processes would otherwise import:
`pip install apache-tvm xgboost cloudpickle psutil tornado`, then `pip install apache-tvm-ffi==0.1.14`.
"""

import argparse
import os
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median

import torch

import torch_autosched as tas
from benchmarks.side_by_side import median_ms
from torch_autosched.lowering.backends.cpu.peaks import peak_flops

M, N, K = 512, 768, 768
_TURNS = 30
_SPIN_S = 0.2  # each side's threads spin for a while after a call, on the cores that the other needs


def ours(trials):
    """The seconds of tuning, and a function that times the winner."""
    a, b, start = torch.randn(M, K), torch.randn(K, N), time.perf_counter()
    (task,) = tas.extract_tasks(torch.mm, (a, b), target="cpu")
    (result,) = tas.tune(task, trials=trials, library=False, early_stop=False, verbose=False)
    kernel, seconds = result.kernel, time.perf_counter() - start
    assert result.trials == trials
    torch.testing.assert_close(kernel(a, b), a @ b, rtol=1e-4, atol=1e-3)
    print(f"the multiply-add peak is {peak_flops(task.target.cpu) / 1e9:.0f} GFLOP/s")
    return seconds, lambda: median_ms({"ours": lambda: kernel(a, b)}, turns=2)["ours"]


def theirs(trials, python, folder):
    arguments = M, N, K, trials, torch.get_num_threads(), folder
    command = [python, "-P", Path(__file__).with_name("tvm_peer.py"), *map(str, arguments)]
    peer = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def answer():
        return float(next(line for line in peer.stdout if line.startswith("= "))[2:])

    def time_it():
        print(file=peer.stdin, flush=True)
        return answer()

    return answer(), time_it


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the Python that has TVM")
    parser.add_argument("--trials", type=int, default=128)
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_AUTOSCHED_CACHE"] = folder
        sides = {"torch-autosched": ours(settings.trials), "TVM": theirs(settings.trials, settings.python, folder)}
        turns = [[time.sleep(_SPIN_S) or time_it() for _, time_it in sides.values()] for _ in range(_TURNS)]
    times = [median(column) for column in zip(*turns)]
    for (name, (seconds, _)), ms in zip(sides.items(), times):
        print(f"{name:16} tuned in {seconds:6.1f} s, to {2 * M * N * K / ms / 1e6:4.0f} GFLOP/s")
    (our_s, _), (their_s, _) = sides.values()
    print(f"{our_s / their_s:.3f} of its time, and a kernel {times[1] / times[0]:.2f} times as fast")


if __name__ == "__main__":
    main()
