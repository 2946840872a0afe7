"""The examples check their own answers. They run in this process, where every Triton kernel is compiled too."""

import runpy

import pytest
from helpers import ROOT, run_python


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("matmul_schedules", "tl.dot(", 4),
        ("new_einsum", "100.0% of the FLOPs in generated kernels", 1),
        ("tune_one_operator", "the best generated kernel is", 1),
        ("custom_strategy", " us\n", 6),
    ],
)
def test_example(name, text, count, capsys, launches):
    runpy.run_path(f"{ROOT}/examples/{name}.py", run_name=name)
    assert capsys.readouterr().out.count(text) == count and launches


@pytest.mark.slow
def test_the_hand_written_kernel():
    """In its own process, since it switches all of Triton to the interpreter."""
    assert "The best of 24 trials is {'ROWS'" in run_python("examples/hand_written_kernel.py")


@pytest.mark.slow
def test_exporting_and_serving():
    tuned, served = run_python("examples/export_and_serve.py").splitlines()
    assert tuned.startswith("tuned with 12 trials") and served.startswith("served with 0 trials")
    assert tuned.split()[-1] == served.split()[-1]
