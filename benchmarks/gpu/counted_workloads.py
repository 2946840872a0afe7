"""The models whose launches and bytes are counted: two layers of each, but all of ResNet, and one quantised layer."""

from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

from benchmarks.gpu.workloads import DTYPE, WORKLOADS, LlamaBlock, LlamaBlockWithCache, NextTokenLoss, built

LAYERS = 2


def _values(*shape):
    return torch.empty(shape, dtype=DTYPE, device="cuda")


def _ids(*shape):
    return torch.zeros(shape, dtype=torch.int64, device="cuda")


class Stack(nn.ModuleList):
    def forward(self, x, *rest):
        for layer in self:
            x = layer(x, *rest)
        return x


class ResidualStage(nn.Module):
    """The convolutional part of a U-Net's stage, which is told the time step."""

    def __init__(self, channels):
        super().__init__()
        self.norms = nn.ModuleList(nn.GroupNorm(32, channels) for _ in range(2))
        self.convolutions = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.time = nn.Linear(4 * channels, channels)

    def forward(self, image, time):
        hidden = self.convolutions[0](F.silu(self.norms[0](image))) + self.time(F.silu(time))[..., None, None]
        return image + self.convolutions[1](F.silu(self.norms[1](hidden)))


def _stack(layer):
    return built(lambda: Stack(layer() for _ in range(LAYERS)), "cuda")


def _from_config(name, **settings):
    model = getattr(hf, name)
    return built(lambda: model(model.config_class(**settings)), "cuda")


def _prefill():
    return _stack(LlamaBlock), (_values(1, 2048, 4096), _values(2048, 128), _values(2048, 128))


def _decode(batch):
    model = _stack(partial(LlamaBlockWithCache, 4096, 14336, 128, batch, 4096))
    return model, (_values(batch, 1, 4096), _values(1, 128), _values(1, 128), _ids(1))


def _repeated_heads():
    """Decoding as transformers does it under a mask: it copies each key and value head for its four query heads."""

    def attend(q, k, v, mask):
        k, v = (x[:, :, None].expand(-1, -1, 4, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask)

    return attend, (_values(32, 32, 1, 128), *(_values(32, 8, 4096, 128) for _ in "kv"), _values(1, 1, 1, 4096))


def _cross_entropy():
    return lambda logits, labels: F.cross_entropy(logits.float(), labels), (_values(4096, 128256), _ids(4096))


def _training():
    model = _from_config("GPT2LMHeadModel", n_layer=LAYERS, use_cache=False)
    return NextTokenLoss(model).train(), (_ids(8, 1024),)


# Each gives a function and its arguments.
INFERENCE = {
    "bert": lambda: (_from_config("BertModel", num_hidden_layers=LAYERS, use_cache=False), (_ids(32, 128),)),
    "prefill": _prefill,
    "decode1": partial(_decode, 1),
    "decode32": partial(_decode, 32),
    "vit": lambda: (_from_config("ViTModel", num_hidden_layers=LAYERS), (_values(32, 3, 224, 224),)),
    "resnet50": lambda: (_from_config("ResNetForImageClassification", num_labels=1000), (_values(32, 3, 224, 224),)),
    "unet": lambda: (_stack(partial(ResidualStage, 320)), (_values(8, 320, 64, 64), _values(8, 1280))),
    "repeat_kv": _repeated_heads,
    "ce128k": _cross_entropy,
}
QUANTISED = {
    name: partial(workload.make, "cuda", 1)
    for name, workload in WORKLOADS.items()
    if name.startswith(("llama_int", "llama_float8", "mixture"))
}
TRAINING = {"gpt2_train": _training}
