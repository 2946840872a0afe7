import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_autosched as tas

ROOT = Path(__file__).parent.parent
IS_SIMULATED = "SIM_LIBRARY" in os.environ


def allow_tf32_convolutions(allowed):
    """Importing PyTorch's operator samples locks the public flag."""
    torch._C._set_cudnn_allow_tf32(allowed)


class NoBuilder:
    def build(self, kernels):
        return [tas.BuildResult(0.0) for _ in kernels]


def on_target(target, value):
    """The tensors in `value` on the target's device, with their strides and offsets."""
    if target != "cuda":
        return value

    def moved(tensor):
        whole = tensor.as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0).cuda()
        return whole.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    return tree_map_only(torch.Tensor, moved, value)


def only_task(function, *args, target="cpu"):
    (task,) = tas.extract_tasks(function, on_target(target, args), target=target)
    return task


def matmul_task(m=8, n=12, k=16, target="cpu", dtype=torch.float32):
    return only_task(torch.mm, torch.randn(m, k, dtype=dtype), torch.randn(k, n, dtype=dtype), target=target)


def in_float64(function, *args):
    """What `function` gives on float64 copies, as one tensor or a tuple."""
    return function(*tree_map_only(torch.Tensor, lambda t: t.double() if t.is_floating_point() else t, args))


def assert_matches(actual, function, *args):
    """For float32 kernels with short sums: close to float64, whatever the order of summation."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(in_float64(function, *args)), strict=True):
        torch.testing.assert_close(got.cpu(), wanted.to(got.dtype).cpu(), rtol=2e-5, atol=2e-5, equal_nan=True)


def run_simulated(*arguments, **settings):
    """As `run_python`, on simulated cards of its own. `settings` include the simulator's variables."""
    if torch.cuda.is_available() and not IS_SIMULATED:
        pytest.skip("the simulator does not run beside a real GPU")
    return run_python(*arguments, launcher=[ROOT / "tests/simulated_gpu/run"], **settings)


def run_python(*arguments, cwd=ROOT, launcher=(), **variables):
    """A fresh interpreter's output. It must succeed."""
    path = os.pathsep.join([*filter(None, [os.environ.get("PYTHONPATH")]), str(ROOT)])
    environment = {**os.environ, "PYTHONPATH": path, **variables}
    command = [*launcher, sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout
