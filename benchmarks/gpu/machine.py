"""What the GPU check and the GPU suite need to know of the machine, and how they save what they find."""

import json
import os

import torch
import triton

from torch_autosched.lowering.files import write_atomically
from torch_autosched.lowering.ir.target import SIMULATED

LARGEST_ERROR = 0.03  # relative to eager, in bfloat16
INVENTED = "This GPU is simulated, so every time here is invented or an interpreter's. None may be published."


def is_simulated(device):
    return device == "cuda" and torch.cuda.get_device_name().startswith(SIMULATED)


def is_dry(device):
    """Whether nothing is computed, so that results cannot be judged."""
    return is_simulated(device) and os.environ.get("SIM_DRY", "") not in ("", "0")


def description(device):
    return {
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
    }


def relative_error(actual, expected):
    """Over all of two lists of tensors."""
    pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(actual, expected, strict=True)]
    return (sum(float((a - b).norm()) ** 2 for a, b in pairs) / sum(float(b.norm()) ** 2 for _, b in pairs)) ** 0.5


def save(results, path):
    """Atomically, as the machine may be taken away at any moment."""
    write_atomically(path, json.dumps(results, indent=1))
