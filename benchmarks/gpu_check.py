"""Run the GPU tests, then tune a few operators and a BERT-shaped model, and write their times beside eager's.

It needs no network. `--target cpu` rehearses all but the tests on a machine with no GPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
from transformers import BertConfig, BertModel

import torch_autosched as tas
from benchmarks.side_by_side import median_ms

TESTS_S = 210  # with the budgets below, the whole check takes under 8 minutes
OPERATOR_S, MODEL_S = 15, 60


def workloads(device, size):
    """Names, each with a function, its arguments and its seconds of search."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def randn(*shape):
        return torch.randn(shape, device=device, dtype=dtype)

    def linear_gelu(x, weight, bias):
        return F.gelu(F.linear(x, weight, bias))

    def residual_norm(x, residual, weight):
        return F.layer_norm(x + residual, (size,), weight, weight)

    scale = size**-0.5
    yield "matmul", torch.mm, (randn(size, size), randn(size, size) * scale), OPERATOR_S
    yield "linear_gelu", linear_gelu, (randn(size // 4, size), randn(size, size) * scale, randn(size)), OPERATOR_S
    yield "softmax", lambda x: x.softmax(-1), (randn(size, size),), OPERATOR_S
    yield "residual_norm", residual_norm, (randn(size, size), randn(size, size), randn(size)), OPERATOR_S

    hidden = size * 3 // 16
    config = BertConfig(
        hidden_size=hidden, intermediate_size=4 * hidden, num_attention_heads=12, num_hidden_layers=min(12, size // 128)
    )
    ids = torch.randint(config.vocab_size, (8, 128), device=device)
    yield "bert", BertModel(config).eval().to(device, dtype), (ids,), MODEL_S


@torch.no_grad()
def compare(function, args, **options):
    fast = tas.optimize(function, args, library=False, **options)
    got, wanted = (torch.utils._pytree.tree_leaves(f(*args))[0].float() for f in (fast, function))
    times = median_ms({"eager": lambda: function(*args), "tuned": lambda: fast(*args)}, turns=15)
    return {
        "eager_ms": times["eager"],
        "tuned_ms": times["tuned"],
        "relative_error": float((got - wanted).norm() / wanted.norm()),
        "report": fast.report.to_dict(),
    }


def run_tests():
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-p", "no:cacheprovider"]
    try:
        return "passed" if subprocess.run(command, timeout=TESTS_S).returncode == 0 else "failed"
    except subprocess.TimeoutExpired:
        return "timed out"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--target", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--size", type=int, default=4096, help="the operators' side, a multiple of 64")
    parser.add_argument("--trials", type=int, help="for each workload, on top of its limit in seconds")
    settings = parser.parse_args()
    on_gpu = settings.target == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.exit(1, "gpu-check needs a CUDA GPU, and torch finds none\n")

    torch.manual_seed(0)
    rows = {}
    results = {
        "device": torch.cuda.get_device_name() if on_gpu else "cpu",
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
        "tests": run_tests() if on_gpu else "not run",
        "workloads": rows,
    }
    with tempfile.TemporaryDirectory() as folder:
        options = {"target": settings.target, "trials": settings.trials, "database": Path(folder, "check.sqlite")}
        for name, function, args, seconds in workloads(settings.target, settings.size):
            try:
                rows[name] = compare(function, args, budget_s=seconds, **options)
            except Exception:  # the other workloads are still worth their time
                rows[name] = {"error": traceback.format_exc()}
            print(name, {key: value for key, value in rows[name].items() if key != "report"}, flush=True)
            settings.output.write_text(json.dumps(results, indent=2))

    def is_sound(row):
        return "error" not in row and row["relative_error"] < 0.03 and row["report"]["generated_flop_share"] > 0.9

    sys.exit(results["tests"] in ("failed", "timed out") or not all(map(is_sound, rows.values())))


if __name__ == "__main__":
    main()
