"""The recipes of `docs/workloads.md` as they stand there, with small models and no search."""

import re
from functools import partial

import pytest
import torch
from helpers import ROOT

import torch_autosched as tas
from benchmarks.compilations import Compilations, counting_compilations

pytestmark = pytest.mark.slow
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}


@pytest.fixture
def follow(tmp_path, database, monkeypatch, launches):
    """Runs a recipe and gives its variables. Its last line must run kernels that were ready before it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tas, "optimize", partial(tas.optimize, trials=0, library=False, database=database))

    def follow(heading, model, inputs):
        from transformers import AutoTokenizer

        model.save_pretrained("small")
        AutoTokenizer.from_pretrained(TOKENIZER, model_input_names=inputs).save_pretrained("small")
        page = (ROOT / "docs" / "workloads.md").read_text()
        code = re.search(rf"## `{heading}`\n\n```python\n(.*?)\n```", page, re.DOTALL)[1]
        preparing, _, using = re.sub(r'"[\w-]+/[\w-]+"', '"small"', code).rpartition("\n")
        exec(preparing, found := {})
        launches.clear()
        with counting_compilations() as counts:
            exec(using, found)
        assert launches and counts == Compilations()
        return found

    return partial(follow, inputs=["input_ids", "attention_mask"])


def test_encode(follow):
    from transformers import BertConfig, BertModel

    found = follow("encode", BertModel(BertConfig(**SIZES)))
    texts = ["one", "and another"]
    torch.testing.assert_close(found["fast"].encode(texts), found["model"].encode(texts))


def test_generate(follow):
    from transformers import LlamaConfig, LlamaForCausalLM

    found = follow("generate", LlamaForCausalLM(LlamaConfig(vocab_size=30522, initializer_range=0.5, **SIZES)))
    assert torch.equal(found["result"], found["answer"](found["model"], "Why is the sky blue?"))


def test_trainer(follow):
    from transformers import BertConfig, BertForSequenceClassification

    plain = BertForSequenceClassification(BertConfig(**SIZES))
    found = follow("Trainer", plain)
    loss = found["train"](plain, num_train_epochs=2).training_loss
    assert found["result"].training_loss == pytest.approx(loss, rel=1e-5)
    torch.testing.assert_close(found["model"].classifier.weight, plain.classifier.weight)
