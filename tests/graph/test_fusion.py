"""Which operators share a task, and a kernel."""

import pytest
import torch
import torch.nn.functional as F
from helpers import assert_matches, only_task
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import torch_autosched as tas
from torch_autosched.graph.partition.extraction import extract
from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.search.space.default import default_schedule

R = torch.randn


def groups(function, *args):
    return sorted(" ".join(task.ops) for task in tas.extract_tasks(function, args))


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_prologue_is_computed_as_its_operand_is_loaded(target):
    def dequantised(w, scale, x):
        return (x @ (w * scale)).relu()

    args = torch.randint(-9, 9, (24, 64), dtype=torch.int8), torch.rand(64), R(20, 24)
    sch = default_schedule(only_task(dequantised, *args, target=target))
    assert len(sch.state.root.children) == 1
    assert_matches(tas.build(sch)(*args), dequantised, *args)


def test_a_gate_is_applied_in_the_pass_that_its_activation_needs():
    def gated(gate, up, w):
        return (F.gelu(gate) * up) @ w

    args = R(64, 96), R(64, 96), R(96, 48)
    task = only_task(gated, *args, target="interpreter")
    for space in tas.RuleSpace().generate(task):
        assert {len(block.compute.reads) for block in space.state.blocks if len(block.compute.all_axes) == 3} == {2}
    assert_matches(tas.build(default_schedule(task))(*args), gated, *args)


def test_a_prologue_and_an_epilogue_survive_the_librarys_product(database, launches):
    def function(x, w):
        return F.conv1d(x.sin() * 2, w).tanh() + 1

    args = R(2, 3, 9).double(), R(4, 3, 2).double()  # unmeasured, the library keeps products of this type
    fast = tas.optimize(function, args, trials=0, database=database)
    torch.testing.assert_close(fast(*args), function(*args))
    sources = {" ".join(task["ops"]): task["source"] for task in fast.report.to_dict()["tasks"]}
    assert sources == {"sin mul convolution tanh add": "library", "sin mul": "default", "tanh add": "default"}
    assert len(launches) == 2


def test_rotary_embedding_is_one_task():
    def rope(x, w, cos, sin):
        q = x @ w
        return q * cos + torch.cat([-q[:, 4:], q[:, :4]], 1) * sin

    assert groups(rope, R(5, 8), R(8, 8), R(5, 8), R(5, 8)) == ["mm", "mul neg cat mul add"]


def test_a_norms_squares_stay_with_the_norm():
    def block(x, w):
        y = x + x @ w
        return y, y * (y.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt()

    assert groups(block, R(5, 8), R(8, 8)) == ["mm add", "pow mean add rsqrt mul"]


def test_repeated_heads_are_read_in_place():
    def grouped(q, k):
        k = k[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)
        return F.scaled_dot_product_attention(q, k, k)

    args = R(1, 4, 9, 16), R(1, 2, 9, 16)
    assert_matches(tas.build(default_schedule(only_task(grouped, *args)))(*args[::-1]), grouped, *args)


def test_cpu_tensors_in_a_gpu_graph_stay_with_pytorch():
    def function(x, scale, table):
        return (x * scale.exp()).relu() + table.sin().to(x.device)

    with FakeTensorMode():
        args = torch.empty(4, 8, device="cuda"), torch.empty(()), torch.empty(8)
        module = make_fx(function)(*args)
    extraction = extract(module, make_target("cuda"), args[0].device)
    assert [site.task.ops for site in extraction.sites] == [("relu", "add")]
    assert len(extraction.fallbacks) == 4 and all("is on cpu" in left.reason for left in extraction.fallbacks)
