"""What `optimize` returns for a module stands in for it, also in code that looks at its class."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from torch import nn

import torch_autosched as tas


@pytest.fixture
def untuned(database):
    return lambda model, *args, **more: tas.optimize(model, args, trials=0, library=False, database=database, **more)


@torch.no_grad()
def test_what_is_made_from_its_class_runs_its_own_layers(untuned, launches):
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).eval(), torch.randn(3, 4)
    fast = untuned(model, x)
    for part in (fast[:2], copy.deepcopy(fast[:2]), pickle.loads(pickle.dumps(fast[:2])), type(fast)(*model[:2])):
        assert torch.equal(part(x), model[:2](x))
    assert not launches and fast(x).shape == (3, 2) and launches


@torch.no_grad()
def test_its_forward_can_be_inspected_and_wrapped(untuned, launches):
    model, x = nn.Linear(4, 2).eval(), torch.randn(3, 4)
    fast = untuned(model, x)
    assert inspect.signature(type(fast).forward) == inspect.signature(nn.Linear.forward)
    assert inspect.signature(fast.forward) == inspect.signature(model.forward)
    tuned = fast.forward
    fast.forward = lambda x: tuned(x) + 1
    torch.testing.assert_close(fast(x), model(x) + 1)
    assert len(launches) == 1


def test_transformers_reads_its_class_as_the_models(untuned):
    from transformers import BertConfig, BertForSequenceClassification
    from transformers.utils import can_return_loss, find_labels

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 0, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, **sizes)).eval()
    fast = untuned(model, torch.tensor([[1, 2]]))
    assert find_labels(type(fast)) == ["labels"] and not can_return_loss(type(fast))  # as its Trainer does


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("is_training", [False, True])
def test_a_dropped_model_is_freed_without_the_garbage_collector(untuned, freeze, is_training):
    def weights_of_one():
        model, x = nn.Sequential(nn.Linear(256, 256), nn.ReLU()).train(is_training), torch.randn(3, 256)
        with torch.set_grad_enabled(is_training):
            untuned(model, x, freeze=freeze)(x)
        return weakref.ref(model[0].weight.untyped_storage())

    gc.disable()
    try:
        assert [weights() for weights in [weights_of_one() for _ in range(3)]] == [None] * 3
    finally:
        gc.enable()
