"""A real model with its real weights: searched and exported here, and served by a fresh process."""

import pytest
import torch
from helpers import IS_SIMULATED, run_python

import torch_autosched as tas

pytestmark = [pytest.mark.gpu, pytest.mark.network]
MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TYPES = ("float32", "bfloat16")

SERVING = """
import os, sys, torch, torch_autosched as tas
from transformers import AutoModel
from torch_autosched.lowering.runtime.launcher import Launcher

sys.unraisablehook = lambda ignored, exit=os._exit: exit(7)  # such as from a kernel that is dropped at exit
runs, launch, results = [], Launcher.__call__, {}
Launcher.__call__ = lambda self, *tensors, **sizes: runs.append(1) or launch(self, *tensors, **sizes)
first, second = torch.load("inputs.pt")
for name in sys.argv[3:]:
    model = AutoModel.from_pretrained(sys.argv[1], num_hidden_layers=int(sys.argv[2]), dtype=name).cuda().eval()
    for cuda_graphs in (False, True):
        options = {"kernels": f"{name}.json", "strict": True, "library": False, "cuda_graphs": cuda_graphs}
        served = tas.optimize(model, (), first, target="cuda", **options)
        with torch.no_grad():
            for _ in range(2 * cuda_graphs):  # the second call records the graph
                served(**first)
            runs.clear()
            result = served(**second).last_hidden_state
        results[name, cuda_graphs] = result, bool(runs), served.report.to_dict()
torch.save(results, "results.pt")
"""


@pytest.mark.slow
@torch.no_grad()
def test_minilm_is_searched_exported_and_served(tmp_path, database, request):
    from transformers import AutoModel, AutoTokenizer

    layers = 6 if request.config.getoption("--all-layers") or not IS_SIMULATED else 1  # each takes it a second a call

    def minilm(dtype):
        return AutoModel.from_pretrained(MODEL, num_hidden_layers=layers, dtype=dtype).cuda().eval()

    tokenize = AutoTokenizer.from_pretrained(MODEL)
    first, second = (
        dict(tokenize(text, padding="max_length", max_length=16, return_tensors="pt").to("cuda"))
        for text in ("Kernels are searched for, not written.", "A second sentence shows a stale result.")
    )
    exact, eager = minilm("float64")(**second).last_hidden_state, {}
    for name in TYPES:
        model = minilm(name)
        eager[name] = model(**second).last_hidden_state
        # Deciding on CUDA graphs has its own tests, and would interpret the whole model ten times.
        options = {"trials": 14, "library": False, "cuda_graphs": False if IS_SIMULATED else None}
        fast = tas.optimize(model, (), first, target="cuda", database=database, **options)
        fast.export(tmp_path / f"{name}.json")
        tasks = fast.report.to_dict()["tasks"]
        assert all(task["time_us"] for task in tasks) and max(task["trials"] for task in tasks) > 1
        assert ("invented" in str(fast.report)) == IS_SIMULATED

    torch.save((first, second), tmp_path / "inputs.pt")
    run_python("-c", SERVING, MODEL, layers, *TYPES, cwd=tmp_path)
    results = torch.load(tmp_path / "results.pt")
    assert len(results) == 4
    for (name, cuda_graphs), (result, ran_from_python, report) in results.items():
        assert report["generated_flop_share"] > 0.999 and not report["trials"] and ran_from_python != cuda_graphs
        assert (result - exact).norm() <= 2 * (eager[name] - exact).norm()
        assert torch.equal(result, results[name, False][0])
