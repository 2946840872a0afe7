"""Tune a hand-written Triton kernel with `tune_knobs`. Without a GPU it runs in Triton's interpreter."""

import os
import timeit

import torch

ON_GPU = torch.cuda.is_available()
os.environ.setdefault("TRITON_INTERPRET", "0" if ON_GPU else "1")  # Triton reads it as it is imported

import triton  # noqa: E402
import triton.language as tl  # noqa: E402

import torch_autosched as tas  # noqa: E402


@triton.jit
def matmul(a, b, c, SIZE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, SIZE, DEPTH):
        k = start + tl.arange(0, DEPTH)
        total = tl.dot(tl.load(a + rows * SIZE + k[None, :]), tl.load(b + k[:, None] * SIZE + columns), total)
    tl.store(c + rows * SIZE + columns, total)


size, device = (2048, "cuda") if ON_GPU else (128, "cpu")
a, b = torch.randn(2, size, size, dtype=torch.float16, device=device)
wanted = a.float() @ b.float()


def measure(config):
    """Milliseconds. A config that does not compile, or whose result is wrong, raises and so is a failed trial."""
    c = torch.full_like(wanted, torch.nan)

    def launch():
        matmul[size // config["ROWS"], size // config["COLUMNS"]](a, b, c, size, **config)

    launch()
    torch.testing.assert_close(c, wanted, rtol=1e-3, atol=1e-2)
    return triton.testing.do_bench(launch) if ON_GPU else timeit.timeit(launch, number=1) * 1e3


def allowed(config):
    """At most 128 accumulators for each thread."""
    return config["ROWS"] * config["COLUMNS"] <= 128 * 32 * config["num_warps"]


tiles = [32, 64, 128]
knobs = {"ROWS": tiles, "COLUMNS": tiles, "DEPTH": tiles, "num_warps": [2, 4, 8], "num_stages": [2, 3, 4]}
best = tas.tune_knobs(knobs, measure, trials=24, allowed=allowed)
clock = torch.cuda.get_device_name() if ON_GPU else "Triton's interpreter, which says nothing about a GPU"
print(f"The best of {len(best.history)} trials is {best.config}: {best.cost:.3f} ms on {clock}")
