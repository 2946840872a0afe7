"""A real cluster of two nodes. `scenario.py` lives through it once, and one test reads all that it saw."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import ROOT, matmul_task, run_python

import torch_autosched as tas
from torch_autosched import options


@pytest.mark.slow
def test_a_cluster_that_loses_an_actor_a_node_and_its_head(tmp_path):
    pytest.importorskip("ray")
    output = run_python(Path(__file__).with_name("scenario.py"), tmp_path, PYTHONPATH=f"{ROOT}:{ROOT / 'tests'}")
    seen = json.loads(output.splitlines()[-1])

    assert torch.cuda.is_available() or "has no runner for cuda/sm_90" in seen["no such GPU"]["error"]
    assert "a node with that processor and 2 CPUs" in seen["too few cores"]["error"]

    assert all(seen["killed"]) and len(seen["killed"]) == 2
    assert seen["losses"]["trials"] == 40 and seen["losses"]["errors"] == [None] * 40
    assert any("was lost" in warning for warning in seen["losses"]["warnings"])
    assert seen["built by"] == ["node-0", "node-1"] and min(seen["binaries"]) > 4
    (first,), (second,) = seen["cores"]
    assert not set(first) & set(second) or len(os.sched_getaffinity(0)) <= len(first)
    assert seen["databases on nodes"] == seen["left over"] == []

    assert seen["head lost"]["trials"] == len(seen["head lost"]["errors"]) == 7 and seen["head lost"]["time_us"]
    assert any("the search stops early" in warning for warning in seen["head lost"]["warnings"])
    assert "cannot connect to a Ray cluster at 127.0.0.2:" in seen["no cluster"]["error"]


def test_a_wrong_address_and_a_missing_ray_are_named(monkeypatch):
    with pytest.raises(tas.AutoschedError, match="'auto' or 'host:port'"):
        tas.tune(matmul_task(), ray_address="somewhere")
    monkeypatch.setattr(options, "find_spec", lambda name: None)
    with pytest.raises(tas.AutoschedError, match=r"needs Ray.*\[ray\]"):
        tas.tune(matmul_task(), ray_address="auto")
