"""For each fusion rule, a program that needs it, and a close one that it must leave apart."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from torch_autosched.faults import Faults
from torch_autosched.graph.nodes import operator_name
from torch_autosched.graph.partition import fusion_rules
from torch_autosched.graph.partition.grouping import partition
from torch_autosched.graph.sizes import Sizes

# Each takes two square matrices and a vector. After the program come its groups.
CASES = {
    "attention": [
        (lambda x, w, v: (x @ w).softmax(-1) @ w, ["mm softmax mm"]),
        (lambda x, w, v: (x @ w).softmax(0) @ w, ["mm", "mm", "softmax"]),
    ],
    "epilogue": [
        (lambda x, w, v: (x @ w).tanh(), ["mm tanh"]),
        (lambda x, w, v: (x @ w).sum(1), ["mm", "sum"]),
    ],
    "operand_of_an_epilogue": [
        (lambda x, w, v: x @ w + x.exp(), ["mm exp add"]),
        (lambda x, w, v: x @ w + v.exp(), ["exp", "mm add"]),
    ],
    "prologue": [
        (lambda x, w, v: x.exp() @ w, ["exp mm"]),
        (lambda x, w, v: ((y := x.exp()) @ w, y), ["exp", "mm"]),
    ],
    "chain": [
        (lambda x, w, v: x.exp().sum(1), ["exp sum"]),
        (lambda x, w, v: x.exp()[:3].sum(1), ["exp", "sum"]),
    ],
    "cheap_broadcast": [
        (lambda x, w, v: x * (v + 1), ["add mul"]),
        (lambda x, w, v: x * v.exp(), ["exp", "mul"]),
    ],
    "row_statistic": [
        (lambda x, w, v: x - x.amax(1, keepdim=True), ["amax sub"]),
        (lambda x, w, v: x - v.amax(), ["amax", "sub"]),
    ],
}


def groups(function):
    with FakeTensorMode():
        graph = make_fx(function)(torch.empty(8, 8), torch.empty(8, 8), torch.empty(8)).graph
    parts = partition(graph, torch.device("cpu"), Sizes(), (), Faults(), fuses=True)
    return sorted(" ".join(map(operator_name, group)) for group in parts.groups)


@pytest.mark.parametrize("rule", fusion_rules.RULES, ids=lambda rule: rule.__name__)
def test_rule(rule, monkeypatch):
    (fused, together), (left_alone, apart) = CASES[rule.__name__]
    assert rule.__doc__ and groups(fused) == together and groups(left_alone) == apart
    monkeypatch.setattr(fusion_rules, "RULES", [other for other in fusion_rules.RULES if other is not rule])
    assert len(groups(fused)) > 1
