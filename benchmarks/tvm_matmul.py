"""Tune one fp32 matmul here and with TVM MetaSchedule, from cold caches, and time the two kernels in turns.

It needs `pip install apache-tvm apache-tvm-ffi==0.1.14 xgboost`.
"""

import argparse
import os
import tempfile
import time

import torch
import tvm
from tvm import te
from tvm.s_tir import meta_schedule

import torch_autosched as tas
from benchmarks.side_by_side import median_ms

M, N, K = 512, 768, 768
_SPIN_S = 0.1  # each side's threads spin for a while after a call, on the cores that the other needs


def ours(a, b, trials, folder):
    (task,) = tas.extract_tasks(torch.mm, (a, b), target="cpu")
    (result,) = tas.tune(task, trials=trials, library=False, early_stop=False, verbose=False)
    assert result.trials == trials
    return lambda: result.kernel(a, b)


def theirs(a, b, trials, folder):
    left, right, k = te.placeholder((M, K)), te.placeholder((K, N)), te.reduce_axis((0, K))
    product = te.compute((M, N), lambda i, j: te.sum(left[i, k] * right[k, j], axis=k))
    function = te.create_prim_func([left, right, product])
    processor = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": processor, "num-cores": torch.get_num_threads()})
    database = meta_schedule.tune_tir(function, target, folder, max_trials_global=trials, seed=0)
    kernel = tvm.compile(meta_schedule.tir_integration.compile_tir(database, function, target).mod, target=target)
    result = torch.empty(M, N)
    arguments = [tvm.runtime.from_dlpack(tensor) for tensor in (a, b, result)]
    return lambda: (kernel(*arguments), result)[1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=128)
    trials = parser.parse_args().trials
    os.environ["TVM_NUM_THREADS"] = str(torch.get_num_threads())  # by default it takes half of them
    a, b, kernels, seconds = torch.randn(M, K), torch.randn(K, N), {}, {}
    for name, tuner in {"torch-autosched": ours, "TVM": theirs}.items():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TORCH_AUTOSCHED_CACHE"], start = folder, time.perf_counter()
            kernels[name] = tuner(a, b, trials, folder)
            torch.testing.assert_close(kernels[name](), a @ b, rtol=1e-4, atol=1e-3)
            seconds[name] = time.perf_counter() - start
    times = median_ms(kernels, turns=30, pause_s=_SPIN_S)
    for name in kernels:
        print(f"{name:16} tuned in {seconds[name]:6.1f} s, to {2 * M * N * K / times[name] / 1e6:4.0f} GFLOP/s")
    (our_s, their_s), (our_ms, their_ms) = seconds.values(), times.values()
    print(f"{our_s / their_s:.3f} of its time, and a kernel {their_ms / our_ms:.2f} times as fast")


if __name__ == "__main__":
    main()
