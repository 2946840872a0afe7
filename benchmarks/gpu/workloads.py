"""The models and operators that GPU kernels are judged on, in bfloat16 and with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
import transformers as hf

from benchmarks.quantising import quantised

DTYPE = torch.bfloat16


@dataclass(frozen=True)
class Workload:
    """`make(device, scale)` gives a function and its arguments. A `scale` above 1 shrinks them, for a rehearsal."""

    family: str
    make: Callable
    is_training: bool = False  # the function is a module that returns a loss, whose gradients are timed too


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

    def attend(self, q, k, v, keys=None, values=None):
        if keys is not None:
            k, v = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return F.scaled_dot_product_attention(q, k, v, is_causal=keys is None, enable_gqa=True)

    def forward(self, x, cos, sin, *cache):
        normed = self.before_attention(x)
        q, k, v = (f(normed).unflatten(-1, (-1, self.head)).transpose(1, 2) for f in (self.q, self.k, self.v))
        q, k = (t * cos + torch.cat([-t[..., self.head // 2 :], t[..., : self.head // 2]], -1) * sin for t in (q, k))
        x = x + self.o(self.attend(q, k, v, *cache).transpose(1, 2).flatten(2))
        normed = self.before_mlp(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed))


class LlamaBlockWithCache(LlamaBlock):
    """It decodes as servers do: the cache has room for all tokens, and each new one is written in place."""

    def __init__(self, hidden, inner, head, batch, room):
        super().__init__(hidden, inner, head)
        for name in ("keys", "values"):
            self.register_buffer(name, torch.randn(batch, hidden // 4 // head, room, head))

    def attend(self, q, k, v, position):
        self.keys.index_copy_(2, position, k)
        self.values.index_copy_(2, position, v)
        seen = torch.arange(self.keys.shape[2], device=q.device) <= position
        return F.scaled_dot_product_attention(q, self.keys, self.values, seen[None, None, None], enable_gqa=True)


class DiffusionBlock(torch.nn.Module):
    """One stage of a U-Net at Stable Diffusion's sizes: two convolutions, then attention over pixels and a prompt."""

    def __init__(self, channels, head, prompt_width):
        super().__init__()
        nn, self.head = torch.nn, head
        self.image_norms = nn.ModuleList(nn.GroupNorm(min(32, channels), channels) for _ in range(3))
        self.convolutions = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.time = nn.Linear(4 * channels, channels)
        self.token_norms = nn.ModuleList(nn.LayerNorm(channels) for _ in range(3))
        self.attentions = nn.ModuleList(
            nn.ModuleList(nn.Linear(source, channels) for source in (channels, width, width, channels))
            for width in (channels, prompt_width)
        )
        self.up, self.down = nn.Linear(channels, 8 * channels), nn.Linear(4 * channels, channels)

    def attend(self, layers, tokens, context):
        *inward, outward = layers
        projected = (layer(x) for layer, x in zip(inward, (tokens, context, context)))
        q, k, v = (x.unflatten(-1, (-1, self.head)).transpose(1, 2) for x in projected)
        return outward(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    def forward(self, image, time, prompt):
        hidden = self.convolutions[0](F.silu(self.image_norms[0](image))) + self.time(F.silu(time))[..., None, None]
        image = image + self.convolutions[1](F.silu(self.image_norms[1](hidden)))
        tokens = self.image_norms[2](image).flatten(2).mT
        normed = self.token_norms[0](tokens)
        tokens = tokens + self.attend(self.attentions[0], normed, normed)
        tokens = tokens + self.attend(self.attentions[1], self.token_norms[1](tokens), prompt)
        value, gate = self.up(self.token_norms[2](tokens)).chunk(2, -1)
        tokens = tokens + self.down(value * F.gelu(gate))
        return image + tokens.mT.reshape(image.shape)


class NextTokenLoss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return F.cross_entropy(self.model(ids).logits.flatten(0, 1).float(), ids.roll(-1, 1).flatten())


def _llama_in_place(device, scale):
    hidden, head, batch, room = 4096 // scale, 128 // min(scale, 8), max(1, 32 // scale), 4096 // scale
    block = built(lambda: LlamaBlockWithCache(hidden, 14336 // scale, head, batch, room), device)
    position = torch.tensor([3 * room // 4], device=device)
    return block, (_randn(device, batch, 1, hidden), _randn(device, 1, head), _randn(device, 1, head), position)


def _diffusion(device, scale):
    batch, side, (channels, head) = max(1, 8 // scale), max(8, 64 // scale), (320, 64) if scale == 1 else (32, 16)
    shapes = (batch, channels, side, side), (batch, 4 * channels), (batch, 77, 1024)
    return built(lambda: DiffusionBlock(channels, head, 1024), device), tuple(_randn(device, *s) for s in shapes)


def _gpt2_training(device, scale):
    """Without dropout, so that the rivals' gradients can be compared."""
    model, args = _text("GPT2LMHeadModel", 8, 1024, device, scale, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0)
    return NextTokenLoss(model).train(), args


def _llama(batch, tokens, earlier, device, scale):
    hidden, head, tokens = 4096 // scale, 128 // min(scale, 8), max(1, tokens // scale)
    block = built(lambda: LlamaBlock(hidden, 14336 // scale, head), device)
    cache = [_randn(device, batch, hidden // 4 // head, earlier // scale, head) for _ in range(2 * bool(earlier))]
    return block, (_randn(device, batch, tokens, hidden), *(_randn(device, tokens, head) for _ in range(2)), *cache)


def quantised_llama(scheme, tokens, device, scale):
    """Of one token, it decodes."""
    block, args = _llama(1, tokens, 4095 if tokens == 1 else 0, device, scale)
    return quantised(block, scheme, group_size=128 if scale == 1 else 32), args


def mixture_layer(tokens, device, scale):
    """The router and the experts of one layer of Mixtral 8x7B."""
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    sizes = {"hidden_size": 4096 // scale, "intermediate_size": 14336 // scale, "experts_implementation": "grouped_mm"}
    layer = built(lambda: MixtralSparseMoeBlock(hf.MixtralConfig(**sizes)), device)
    for weight in layer.parameters():
        weight.detach().normal_(std=weight.shape[-1] ** -0.5)
    return layer, (_randn(device, 1, max(1, tokens // scale), 4096 // scale),)


def _bytes_product(dtype, device, scale):
    """Its eager call is cuBLAS."""
    x, weight = ((_randn(device, 4096 // scale, 4096 // scale) * 16).to(dtype) for _ in range(2))
    if dtype is torch.int8:
        return lambda x, weight: torch._int_mm(x, weight.T), (x, weight)
    scales = torch.rand(len(x), 1, device=device) / 256
    return lambda x, w, scales: torch._scaled_mm(x, w.T, scales, scales.T, out_dtype=DTYPE), (x, weight, scales)


def built(make, device):
    previous = torch.get_default_dtype()
    torch.set_default_dtype(DTYPE)
    try:
        with torch.device(device):
            return make().eval()
    finally:
        torch.set_default_dtype(previous)


def _text(name, batch, tokens, device, scale, **changes):
    model = getattr(hf, name)  # only now, as importing a model takes seconds
    settings = model.config_class(num_hidden_layers=max(1, 12 // scale), use_cache=False, **changes)
    ids = torch.randint(settings.vocab_size, (max(1, batch // scale), tokens // scale), device=device)
    return built(lambda: model(settings), device), (ids,)


def _image(name, device, scale):
    model = getattr(hf, name)
    return built(lambda: model(model.config_class()), device), (_randn(device, max(1, 32 // scale), 3, 224, 224),)


WORKLOADS = {
    "bert": Workload("models", partial(_text, "BertModel", 16, 512)),
    "gpt2": Workload("models", partial(_text, "GPT2LMHeadModel", 8, 1024)),
    "llama_prefill": Workload("models", partial(_llama, 1, 2048, 0)),
    "llama_decode": Workload("models", partial(_llama, 1, 1, 4095)),
    "llama_decode_in_place": Workload("models", _llama_in_place),
    "gpt2_training": Workload("models", _gpt2_training, is_training=True),
    "diffusion": Workload("models", _diffusion),
    "vit": Workload("models", partial(_image, "ViTModel")),
    "resnet50": Workload("models", partial(_image, "ResNetModel")),
    "matmul_4096": Workload("large matmuls", partial(_linear, 4096, 4096, 4096, None)),
    "matmul_8192": Workload("large matmuls", partial(_linear, 8192, 8192, 8192, None)),
    "linear_gelu": Workload("fused and skinny matmuls", partial(_linear, 8192, 3072, 768, F.gelu)),
    "skinny_silu": Workload("fused and skinny matmuls", partial(_linear, 16, 14336, 4096, F.silu)),
    "deep_relu": Workload("fused and skinny matmuls", partial(_linear, 256, 256, 32768, F.relu)),
    "int8_4096": Workload("8-bit matmuls", partial(_bytes_product, torch.int8)),
    "float8_4096": Workload("8-bit matmuls", partial(_bytes_product, torch.float8_e4m3fn)),
    "llama_int8_prefill": Workload("quantised models", partial(quantised_llama, "int8 dynamic", 2048)),
    "llama_float8_prefill": Workload("quantised models", partial(quantised_llama, "float8 dynamic", 2048)),
    "llama_int8_decode": Workload("quantised models", partial(quantised_llama, "int8 weights", 1)),
    "llama_int4_decode": Workload("quantised models", partial(quantised_llama, "4-bit weights", 1)),
    "mixture_prefill": Workload("mixture models", partial(mixture_layer, 2048)),
    "mixture_decode": Workload("mixture models", partial(mixture_layer, 1)),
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
