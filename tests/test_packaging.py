"""Installed copies work from outside the checkout."""

import shutil
import subprocess

import pytest
from helpers import ROOT, run_python

SCRIPT = """
import torch, torch_autosched as tas, torch_autosched.lowering.ir.index as deep
from torch_autosched.search.model import prior
model, x = torch.nn.Linear(16, 16).eval(), torch.randn(8, 16)
fast = tas.optimize(model, (x,), trials=2, library=False, database="measurements.sqlite")
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x))
assert prior.packaged_trees("cpu")
fast.report.save("report.html")
print(deep.__file__, fast.report.to_dict()["tasks"][0]["time_us"] > 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_tunes_a_model(source, tmp_path):
    copy, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, copy, symlinks=True, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build")
    )
    if source == "wheel":  # by way of the sdist
        run_python("-m", "build", "--no-isolation", "--outdir", tmp_path, copy, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm test"):
            subprocess.run(["git", *command.split()], cwd=copy, check=True)
        requirement = f"git+{copy.as_uri()}"
    run_python("-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, requirement, cwd=tmp_path)
    shutil.rmtree(copy)

    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info" and path.name != "bin"] == [
        "torch_autosched"
    ]
    assert run_python(site / "bin" / "torch-autosched", "--version", cwd=tmp_path, PYTHONPATH=str(site)).startswith(
        "torch-autosched "
    )
    location, measured = run_python("-c", SCRIPT, cwd=tmp_path, PYTHONPATH=str(site)).split()
    assert location.startswith(str(site)) and measured == "True"
