"""Small configurations of real architectures: inference, generation and training."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_autosched as tas


def build(name):
    import transformers as hf

    text = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids = torch.randint(3, 50, (2, 7))
    tokens = {"input_ids": ids, "attention_mask": (torch.arange(7) < torch.tensor([[7], [5]])).long()}
    image = {"pixel_values": torch.randn(1, 3, 16, 16)}
    match name:
        case "bert":
            return hf.BertModel(hf.BertConfig(**text, intermediate_size=48)), tokens
        case "gpt2":
            return hf.GPT2LMHeadModel(hf.GPT2Config(**text, bos_token_id=1, eos_token_id=2)), tokens
        case "llama":
            return hf.LlamaForCausalLM(hf.LlamaConfig(**text, intermediate_size=48, num_key_value_heads=1)), tokens
        case "resnet":
            return hf.ResNetModel(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1])), image
    return hf.ViTModel(hf.ViTConfig(**text, intermediate_size=48, image_size=16, patch_size=8)), image


def left_to_pytorch(fast):
    fallbacks = fast.report.to_dict()["fallbacks"]
    return {f["op"] for f in fallbacks}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "resnet", "vit"])
@torch.no_grad()
def test_inference(name, target, database, launches):
    model, inputs = build(name)
    fast = tas.optimize(model.eval(), (), inputs, target=target, trials=0, library=False, database=database)
    torch.testing.assert_close(fast(**inputs)[0], model(**inputs)[0])
    assert launches and left_to_pytorch(fast) == set()


@pytest.mark.slow
@torch.no_grad()
def test_greedy_generation_with_a_cache(database, launches):
    model, inputs = build("llama")
    fast = tas.optimize(model.eval(), (), inputs, trials=0, library=False, database=database)
    settings = {"input_ids": inputs["input_ids"][:1], "max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    assert torch.equal(fast.generate(**settings), model.generate(**settings))
    assert len(launches) >= 8 and fast.report.to_dict()["generated_flop_share"] > 0.99


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(10, 16), nn.Linear(16, 10)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, activation="gelu", batch_first=True)

    def forward(self, ids):
        return self.head(self.layer(self.embed(ids))).mean(1)


def cnn():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 8, 3, stride=2, groups=2), nn.GroupNorm(2, 8), nn.SiLU(), nn.AvgPool2d(2), nn.Flatten()),
        nn.Linear(8, 10),
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "batch"),
    [(Transformer, lambda: torch.randint(10, (4, 6))), (cnn, lambda: torch.randn(4, 3, 12, 12))],
    ids=["transformer", "cnn"],
)
def test_twenty_training_steps_follow_eager(make, batch, database, launches):
    model = make()
    twin = copy.deepcopy(model)
    fast = tas.optimize(model, (batch(),), trials=0, library=False, database=database)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.05) for m in (fast, twin)]
    for _ in range(20):
        x, labels, losses = batch(), torch.randint(10, (4,)), []
        for m, optimizer in zip((fast, twin), optimizers):
            losses.append(F.cross_entropy(m(x), labels))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
        torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(fast.state_dict(), twin.state_dict(), rtol=1e-3, atol=1e-4)
    assert len(launches) >= 40 and left_to_pytorch(fast) == set()
