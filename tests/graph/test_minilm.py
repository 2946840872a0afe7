"""A real model, with its real weights."""

import copy

import pytest
import torch

import torch_autosched as tas

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.mark.slow
@pytest.mark.parametrize(("target", "tokens"), [("cpu", 128), ("interpreter", 16)])
@torch.no_grad()
def test_minilm_matches_eager_on_generated_kernels(target, tokens, database, launches, request):
    from transformers import AutoModel, AutoTokenizer

    layers = 6 if target == "cpu" or request.config.getoption("--all-layers") else 2
    model = AutoModel.from_pretrained(MODEL, num_hidden_layers=layers).eval()
    text = "Kernels are searched for, not written."
    inputs = dict(
        AutoTokenizer.from_pretrained(MODEL)(text, padding="max_length", max_length=tokens, return_tensors="pt")
    )
    fast = tas.optimize(model, (), inputs, target=target, trials=0, library=False, database=database)
    exact = copy.deepcopy(model).double()(**inputs).to_tuple()  # on some processors eager itself is off by 2e-5
    torch.testing.assert_close(fast(**inputs).to_tuple(), exact, rtol=1e-5, atol=1e-5, check_dtype=False)

    report = fast.report.to_dict()
    linears = sum(isinstance(module, torch.nn.Linear) for module in model.modules())
    assert sum(task["count"] * task["ops"].count("addmm") for task in report["tasks"]) == linears == 6 * layers + 1
    assert all(task["source"] == "default" for task in report["tasks"]) and launches
    assert report["generated_flop_share"] > 0.999
