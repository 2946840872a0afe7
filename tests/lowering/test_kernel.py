"""Calling a built kernel."""

import pytest
import torch
from helpers import assert_matches, matmul_task, on_target, only_task

import torch_autosched as tas
from torch_autosched.search.space.default import default_schedule


def test_other_strides_give_the_right_answer(target):
    kernel = tas.build(default_schedule(matmul_task(8, 12, 16, target)))
    transposed, sliced = on_target(target, (torch.randn(16, 8).t(), torch.randn(16, 25)[:, 1::2]))
    expanded, unaligned = on_target(target, (torch.randn(16).expand(8, 16), torch.randn(193)[1:].view(16, 12)))
    for args in ((transposed, sliced), (expanded, unaligned), (transposed.contiguous()._neg_view(), sliced)):
        assert_matches(kernel(*args), torch.mm, *args)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ([torch.ones(8, 16)], "takes 2 tensors"),
        ([torch.ones(8, 16), torch.ones(16, 13)], r"must have shape \[16, 12\]"),
        ([torch.ones(8, 16).double(), torch.ones(16, 12)], "dtype float64"),
        ([torch.ones(8, 16), torch.ones(16, 12, device="meta")], "not on cpu and meta"),
        ([torch.ones(8, 16), [1.0]], "must be a dense tensor"),
    ],
)
def test_wrong_arguments_raise(args, cause):
    with pytest.raises(tas.AutoschedError, match=cause):
        tas.build(default_schedule(matmul_task(8, 12, 16)))(*args)


def test_several_results_come_as_a_tuple_of_new_tensors(target):
    def function(x):
        return (y := x * 1), y.sum(1)

    x = on_target(target, torch.randn(4, 9))
    kernel = tas.build(default_schedule(only_task(function, x, target=target)))
    first, second = kernel(x), kernel(x)
    assert isinstance(first, tuple) and len({tensor.data_ptr() for tensor in (x, *first, *second)}) == 5
    assert_matches(first, function, x)
