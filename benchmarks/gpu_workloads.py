"""The models and operators that GPU kernels are judged on, in bfloat16 and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Workload:
    """`make(device, scale)` gives a function and its arguments. A `scale` above 1 shrinks them, for a rehearsal."""

    family: str
    make: Callable


def _randn(device, *shape, scale=1.0):
    return torch.randn(shape, device=device, dtype=DTYPE) * scale


def _linear(m, n, k, epilogue, device, scale):
    m, n, k = (max(1, size // scale) for size in (m, n, k))
    x, weight = _randn(device, m, k), _randn(device, n, k, scale=k**-0.5)
    if epilogue is None:
        return lambda x, weight: F.linear(x, weight), (x, weight)
    return lambda x, weight, bias: epilogue(F.linear(x, weight, bias)), (x, weight, _randn(device, n))


def _rows(function, rows, length, device, scale):
    rows, length = rows // scale, length // scale
    return function, (_randn(device, rows, length), _randn(device, rows, length), _randn(device, length))


def _cross_entropy(device, scale):
    rows, classes = 8192 // scale, 32000 // scale
    labels = torch.randint(classes, (rows,), device=device)
    return lambda logits, labels: F.cross_entropy(logits, labels), (_randn(device, rows, classes), labels)


def _attention(head, is_causal, device, scale):
    shape = (max(1, 4 // scale), max(1, 16 // scale), 4096 // scale, head)
    return (
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=is_causal),
        tuple(_randn(device, *shape) for _ in range(3)),
    )


class LlamaBlock(torch.nn.Module):
    """One layer of Llama 3 8B. `keys` and `values` are those of earlier tokens, of which prefill has none."""

    def __init__(self, hidden=4096, inner=14336, head=128):
        super().__init__()
        linear, self.head = partial(torch.nn.Linear, bias=False), head
        self.before_attention, self.before_mlp = torch.nn.RMSNorm(hidden, 1e-5), torch.nn.RMSNorm(hidden, 1e-5)
        self.q, self.k, self.v = (linear(hidden, width) for width in (hidden, hidden // 4, hidden // 4))
        self.o, self.down = linear(hidden, hidden), linear(inner, hidden)
        self.gate, self.up = linear(hidden, inner), linear(hidden, inner)

    def forward(self, x, cos, sin, keys=None, values=None):
        normed = self.before_attention(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat([-t[..., self.head // 2 :], t[..., : self.head // 2]], -1) * sin for t in (q, k))
        if keys is not None:
            k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=keys is None, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


def _llama(batch, tokens, earlier, device, scale):
    hidden, head, tokens = 4096 // scale, 128 // min(scale, 8), max(1, tokens // scale)
    block = _built(lambda: LlamaBlock(hidden, 14336 // scale, head), device)
    cache = [_randn(device, batch, hidden // 4 // head, earlier // scale, head) for _ in range(2 * bool(earlier))]
    return block, (_randn(device, batch, tokens, hidden), *(_randn(device, tokens, head) for _ in range(2)), *cache)


def _built(make, device):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(DTYPE)
    try:
        with torch.device(device):
            return make().eval()
    finally:
        torch.set_default_dtype(previous)


def _text(model, config, batch, tokens, device, scale):
    settings = config(num_hidden_layers=max(1, 12 // scale), use_cache=False)
    ids = torch.randint(settings.vocab_size, (max(1, batch // scale), tokens // scale), device=device)
    return _built(lambda: model(settings), device), (ids,)


def _image(model, config, device, scale):
    return _built(lambda: model(config), device), (_randn(device, max(1, 32 // scale), 3, 224, 224),)


WORKLOADS = {
    "bert": Workload("models", partial(_text, hf.BertModel, hf.BertConfig, 16, 512)),
    "gpt2": Workload("models", partial(_text, hf.GPT2LMHeadModel, hf.GPT2Config, 8, 1024)),
    "llama_prefill": Workload("models", partial(_llama, 1, 2048, 0)),
    "llama_decode": Workload("models", partial(_llama, 1, 1, 4095)),
    "vit": Workload("models", partial(_image, hf.ViTModel, hf.ViTConfig())),
    "resnet50": Workload("models", partial(_image, hf.ResNetModel, hf.ResNetConfig())),
    "matmul_4096": Workload("large matmuls", partial(_linear, 4096, 4096, 4096, None)),
    "matmul_8192": Workload("large matmuls", partial(_linear, 8192, 8192, 8192, None)),
    "linear_gelu": Workload("fused and skinny matmuls", partial(_linear, 8192, 3072, 768, F.gelu)),
    "skinny_silu": Workload("fused and skinny matmuls", partial(_linear, 16, 14336, 4096, F.silu)),
    "deep_relu": Workload("fused and skinny matmuls", partial(_linear, 256, 256, 32768, F.relu)),
    "softmax": Workload("rows", partial(_rows, lambda x, _, w: x.softmax(-1), 16384, 4096)),
    "residual_norm": Workload("rows", partial(_rows, lambda x, y, w: F.layer_norm(x + y, w.shape, w, w), 16384, 4096)),
    "rms_norm": Workload("rows", partial(_rows, lambda x, _, w: F.rms_norm(x, w.shape, w), 16384, 4096)),
    "swiglu": Workload("rows", partial(_rows, lambda x, y, _: F.silu(x) * y, 8192, 14336)),
    "cross_entropy": Workload("rows", _cross_entropy),
    **{
        f"attention_{head}{'_causal' * is_causal}": Workload("attention", partial(_attention, head, is_causal))
        for head in (64, 128)
        for is_causal in (False, True)
    },
}
