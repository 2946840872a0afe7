"""The examples check their own answers. They run in this process, where every Triton kernel is compiled too."""

import runpy

import pytest
from helpers import ROOT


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
