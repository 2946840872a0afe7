"""Tuning copies only what a call writes, and the model and the inputs still stay as they were."""

import copy

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import torch_autosched as tas
from torch_autosched.comparing import sharing
from torch_autosched.comparing.example import Example

ROWS = 5000  # of 64 float32 values: too large to be copied in any case


@torch.library.custom_op("tests::add_one_", mutates_args=["tensor"])
def add_one_(tensor: torch.Tensor) -> None:
    tensor.add_(1)


def through_numpy(tensor):
    tensor.numpy()[0] += 1


WRITES = {
    "in place": lambda tensor: tensor.add_(1),
    "through a view": lambda tensor: tensor.t()[:, 0].add_(1),
    "through data": lambda tensor: tensor.data.add_(1),
    "as out": lambda tensor: torch.add(tensor, 1, out=tensor),
    "in a list": lambda tensor: torch._foreach_add_([tensor], 1),
    "by a custom operator": lambda tensor: add_one_(tensor),
    "through numpy": through_numpy,
}


class Stateful(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.table = write, nn.Embedding(ROWS, 64)
        self.written = nn.Parameter(torch.zeros(ROWS, 64), requires_grad=False)
        self.register_buffer("cache", torch.zeros(ROWS, 64))

    def forward(self, ids, state):
        earlier_view = self.cache[:1]
        self.write(self.written)  # in a loop, a graph break would leave the whole function to Python
        self.write(self.cache)
        self.write(state)
        return self.table(ids).sin() + earlier_view + self.written[0] + state[0]


@pytest.mark.parametrize("is_traced", [True, False])
@pytest.mark.parametrize("write", WRITES)
def test_no_kind_of_write_reaches_the_originals(write, is_traced):
    model = Stateful(WRITES[write] if is_traced else torch.compiler.disable(WRITES[write])).eval()
    args = torch.tensor([1, 2]), torch.zeros(ROWS, 64)
    tensors = [*model.state_dict().values(), *args]
    before = [(tensor.clone(), tensor.data_ptr(), tensor._version) for tensor in tensors]

    assert tas.extract_tasks(model, args)
    example = Example(model, args, {})
    expected = model.table(args[0]).sin() + 3
    for result in (*example.results(lambda twin: twin), *(example.prepared(lambda twin: twin)() for _ in range(2))):
        torch.testing.assert_close(result, expected)
    for tensor, (values, address, version) in zip(tensors, before):
        assert torch.equal(tensor, values) and (tensor.data_ptr(), tensor._version) == (address, version)


@pytest.mark.parametrize("is_training", [False, True])
def test_what_is_only_read_is_not_copied(is_training):
    model, twins = Stateful(WRITES["in place"]).train(is_training), []
    example = Example(model, (torch.tensor([1, 2]), torch.zeros(ROWS, 64)), {})
    example.run(lambda twin: twins.append(twin) or torch.compile(twin, backend="aot_eager"))
    example.prepared(lambda twin: twins.append(twin) or twin)()
    for twin in twins:
        assert twin.table.weight is not model.table.weight and twin.cache.data_ptr() != model.cache.data_ptr()
        assert twin.table.weight.data_ptr() == model.table.weight.data_ptr()
    assert len(twins) == 2 and model.table.weight.grad is None


def test_small_parameters_are_safe_from_any_write():
    model = nn.Linear(8, 8).eval()
    model.register_forward_hook(lambda layer, *_: layer.bias.data.apply_(lambda _: 7.0))
    Example(model, (torch.ones(8),), {}).prepared(lambda twin: twin)()
    assert (model.bias != 7).all()


def test_a_model_that_frees_its_own_weights_is_copied_whole():
    model = nn.Embedding(ROWS, 64).eval()
    model.register_forward_hook(
        torch.compiler.disable(lambda layer, *_: layer.weight.untyped_storage().resize_(0) and None)
    )
    assert tas.extract_tasks(model, (torch.tensor([1]),)) and model.weight.untyped_storage().nbytes() == ROWS * 64 * 4


def test_a_collective_counts_as_a_write():
    assert (0, "tensors") in sharing._written_arguments(torch.ops.c10d.broadcast_.default)


def test_tensors_without_memory_need_no_kernel_to_stand_in():
    args = tuple(torch.empty(1, 4, 1024, 32, device="meta") for _ in range(3))
    assert len(tas.extract_tasks(lambda q, k, v: (q @ k.mT).softmax(-1) @ v, args)) == 1


def test_a_batch_norms_large_statistics_are_left_alone():
    norm = nn.BatchNorm1d(ROWS * 64)
    before = copy.deepcopy(norm.state_dict())
    Example(norm, (torch.randn(2, ROWS * 64),), {}).rehearse()
    torch.testing.assert_close(norm.state_dict(), before, rtol=0, atol=0)


def test_a_tensor_subclass_shares_the_tensors_inside_it():
    pair, twins = TwoTensor(torch.zeros(ROWS, 64), torch.zeros(ROWS, 64)), []
    Example(twins.append, (pair,), {}).run(lambda _: twins.append)
    Example(WRITES["in place"], (pair,), {}).run(lambda function: function)
    assert twins[0].a.data_ptr() == pair.a.data_ptr() and not pair.a.any() and not pair.b.any()


@torch.no_grad()
def test_the_first_real_call_is_not_traced_again(database):
    model, args = Stateful(WRITES["in place"]).eval(), (torch.tensor([1, 2]), torch.zeros(ROWS, 64))
    fast = tas.optimize(model, args, trials=0, library=False, database=database)
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(fast(*args), model.table(args[0]).sin() + 3)
