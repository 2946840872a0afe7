"""TVM's side of `tvm_matmul`. It prints its seconds of tuning, then for each line of input its kernel's time."""

import os
import sys
import time
from statistics import median

import numpy as np
import tvm
from tvm import te
from tvm.s_tir import meta_schedule


def tuned_kernel(m, n, depth, trials, threads, folder):
    left, right, k = te.placeholder((m, depth)), te.placeholder((depth, n)), te.reduce_axis((0, depth))
    product = te.compute((m, n), lambda i, j: te.sum(left[i, k] * right[k, j], axis=k))
    function = te.create_prim_func([left, right, product])
    processor = tvm.target.codegen.llvm_get_system_cpu()
    target = tvm.target.Target({"kind": "llvm", "mcpu": processor, "num-cores": threads})
    database = meta_schedule.tune_tir(function, target, folder, trials, num_tuning_cores=threads, seed=0)
    return tvm.compile(meta_schedule.tir_integration.compile_tir(database, function, target).mod, target=target)


def main():
    m, n, k, trials, threads = map(int, sys.argv[1:6])
    os.environ["TVM_NUM_THREADS"] = str(threads)  # by default it takes half of them
    start = time.perf_counter()
    kernel = tuned_kernel(m, n, k, trials, threads, sys.argv[6])
    seconds = time.perf_counter() - start
    a, b, result = (np.random.randn(*shape).astype("float32") for shape in ((m, k), (k, n), (m, n)))
    tensors = [tvm.runtime.tensor(array) for array in (a, b, result)]

    def call_ms():
        start = time.perf_counter()
        kernel(*tensors)
        return (time.perf_counter() - start) * 1e3

    call_ms()
    np.testing.assert_allclose(tensors[2].numpy(), a @ b, rtol=1e-4, atol=1e-3)
    print("\n=", seconds, flush=True)
    for _ in sys.stdin:
        print("=", median([call_ms() for _ in range(5)][1:]), flush=True)


if __name__ == "__main__":
    main()
