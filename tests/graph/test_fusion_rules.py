"""For each fusion rule, a program that needs it, and a close one that it must leave apart."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from torch_autosched.faults import Faults
from torch_autosched.graph.nodes import operator_name
from torch_autosched.graph.partition import fusion_rules, grouping
from torch_autosched.graph.sizes import Sizes

# Each takes two square matrices, a vector, and positions if it has room for them. After the program come its groups.
CASES = {
    "attention": [
        (lambda x, w, v: (x @ w).softmax(-1) @ w, ["mm softmax mm"]),
        (lambda x, w, v: (x @ w).softmax(0) @ w, ["mm", "mm", "softmax"]),
    ],
    "epilogue": [
        (lambda x, w, v: (x @ w).tanh(), ["mm tanh"]),
        (lambda x, w, v: (x @ w).sum(1), ["mm", "sum"]),
    ],
    "halves": [
        (lambda x, w, v: torch.cat([-(y := x @ w)[:, 4:], y[:, :4]], -1), ["mm neg cat"]),
        (lambda x, w, v: -(x @ w)[:, 5:], ["mm", "neg"]),
    ],
    "twin_products": [
        (lambda x, w, v: (x @ w).relu() * (x @ w.t()), ["mm relu mm mul"]),
        (lambda x, w, v: (x @ w).relu() * (w @ x), ["mm", "mm relu mul"]),
    ],
    "operand_of_an_epilogue": [
        (lambda x, w, v: x @ w + x.exp(), ["mm exp add"]),
        (lambda x, w, v: x @ w + v.exp(), ["exp", "mm add"]),
    ],
    "prologue": [
        (lambda x, w, v: x.exp() @ w, ["exp mm"]),
        (lambda x, w, v: ((y := x.exp()) @ w, y), ["exp", "mm"]),
    ],
    "unpacking": [
        (lambda x, w, v, at, codes: x @ (w * codes[:, :1].float().exp()), ["to_copy exp mul mm"]),
        (lambda x, w, v, at, codes: w * codes[:, :1].float().exp(), ["mul", "to_copy exp"]),
    ],
    "picked_factor": [
        (lambda x, w, v, at: x[:, None].bmm(w.expand(3, 8, 8)[at]), ["index bmm"]),
        (lambda x, w, v, at: x @ w[at], ["index", "mm"]),
    ],
    "chain": [
        (lambda x, w, v: x.exp().sum(1), ["exp sum"]),
        (lambda x, w, v: x.exp()[:3].sum(1), ["exp", "sum"]),
    ],
    "cheap_broadcast": [
        (lambda x, w, v: x * (v + 1), ["add mul"]),
        (lambda x, w, v: x * v.exp(), ["exp", "mul"]),
    ],
    "small_vector": [
        (lambda x, w, v: x.expand(8, 8, 8) * v.exp(), ["exp mul"]),
        (lambda x, w, v: (x.expand(8, 8, 8) * (y := v.exp()), y), ["exp", "mul"]),
    ],
    "positions": [
        (lambda x, w, v, at: x[at.masked_fill(v > 0, 0)], ["gt masked_fill index"]),
        (lambda x, w, v, at: x[at // 2], ["floor_divide", "index"]),
    ],
    "row_statistic": [
        (lambda x, w, v: x - x.amax(1, keepdim=True), ["amax sub"]),
        (lambda x, w, v: x - v.amax(), ["amax", "sub"]),
    ],
    "terms_of_a_sequence": [
        (lambda x, w, v: x.exp().cumsum(1), ["exp cumsum"]),
        (lambda x, w, v: x.cumsum(1).exp(), ["cumsum", "exp"]),
    ],
    "siblings": [
        (lambda x, w, v: ((x @ w).tanh(), x @ w[:, :4]), ["mm tanh mm"]),
        (lambda x, w, v: ((y := x @ w), x @ y), ["mm", "mm"]),
    ],
    "norm_before_decoding": [
        (lambda x, w, v: (x - x.amax(1, keepdim=True)) @ w, ["amax sub mm"]),
        (lambda x, w, v: ((y := x - x.amax(1, keepdim=True)) @ w, y), ["amax sub", "mm"]),
    ],
    "sum_of_an_operand": [
        (lambda x, w, v: (x.t() @ w, w.sum(0)), ["mm sum"]),
        (lambda x, w, v: (x @ w, x.sum(0)), ["mm", "sum"]),
    ],
    "neighbours": [
        (lambda x, w, v: (x * v, w * v), ["mul mul"]),
        (lambda x, w, v: (x.exp(), w.sin()), ["exp", "sin"]),
    ],
}
FOR_LAUNCHES = {"halves", "small_vector", *(join.__name__ for join in grouping.JOINS)}


def groups(function, saves_launches):
    with FakeTensorMode():
        args = torch.empty(8, 8), torch.empty(8, 8), torch.empty(8), torch.empty(8, dtype=torch.int64)
        args += (torch.empty(8, 8, dtype=torch.int8),)
        graph = make_fx(function)(*args[: function.__code__.co_argcount]).graph
    parts = grouping.partition(graph, torch.device("cpu"), Sizes(), (), Faults(), True, saves_launches)
    return sorted(" ".join(map(operator_name, group)) for group in parts.groups)


@pytest.mark.parametrize("rule", [*fusion_rules.RULES, *grouping.JOINS], ids=lambda rule: rule.__name__)
def test_rule(rule, monkeypatch):
    (fused, together), (left_alone, apart) = CASES[rule.__name__]
    saves_launches = rule.__name__ in FOR_LAUNCHES
    assert rule.__doc__ and groups(fused, saves_launches) == together and groups(left_alone, saves_launches) == apart
    for module, name in ((fusion_rules, "RULES"), (grouping, "JOINS")):
        monkeypatch.setattr(module, name, [other for other in getattr(module, name) if other is not rule])
    assert len(groups(fused, saves_launches)) > 1
