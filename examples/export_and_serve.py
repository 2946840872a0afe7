"""Tune once and export; then serve from that one file, in another process with an empty cache.

python export_and_serve.py          # both steps, each in a folder of its own
python export_and_serve.py tune     # in CI: writes model.kernels.json
python export_and_serve.py serve    # in production: measures nothing

The command line takes this model as export_and_serve.py:build.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

import torch_autosched as tas

KERNELS = "model.kernels.json"


def build():
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256), nn.LayerNorm(256))
    return model.eval().to(device), (torch.randn(128, 256, device=device),)


def tune():
    model, args = build()
    fast = tas.optimize(model, args, trials=12)
    fast.export(KERNELS)
    describe("tuned", fast, args)


def serve():
    model, args = build()
    fast = tas.optimize(model, args, kernels=KERNELS, strict=True)
    describe("served", fast, args)


def describe(step, fast, args):
    with torch.no_grad():
        digest = hashlib.sha256(fast(*args).cpu().numpy().tobytes()).hexdigest()[:16]
    print(f"{step} with {fast.report.to_dict()['trials']} trials; the result's hash is {digest}")


def run(step, folder):
    environment = {**os.environ, "TORCH_AUTOSCHED_CACHE": str(Path(folder, "cache"))}
    subprocess.run([sys.executable, Path(__file__).absolute(), step], cwd=folder, env=environment, check=True)


if __name__ == "__main__" and len(sys.argv) > 1:
    {"tune": tune, "serve": serve}[sys.argv[1]]()
elif __name__ == "__main__":
    with tempfile.TemporaryDirectory() as ci, tempfile.TemporaryDirectory() as production:
        run("tune", ci)
        shutil.copy(Path(ci, KERNELS), production)
        run("serve", production)
