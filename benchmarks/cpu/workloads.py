"""What the CPU suite times: real models with their published weights, and their operators one by one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from benchmarks.cpu.models import MODELS
from benchmarks.cpu.tasks import Layer

_CONTEXT = 128  # tokens before a decoding step
_BERT = "google-bert/bert-base-uncased"
_TEXT = "The lighthouse keeper climbed the stairs each evening, lit the lamp, and wrote the weather in a green book. "
_TEXT += "Ships passed far out, and none of them knew his name. "
_EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}


@dataclass(frozen=True)
class Workload:
    """`make` gives a module and its arguments. `step` is what is timed, and returns a tensor to check."""

    make: Callable
    peers: tuple[str, ...]
    options: dict = field(default_factory=dict)
    step: Callable = lambda model, args: model(*args)


class FirstOutput(nn.Module):
    """A Hugging Face model with tensors in and out, as every peer can take it."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, *inputs):
        if len(inputs) == 1:
            return self.model(*inputs)[0]
        return self.model(input_ids=inputs[0], attention_mask=inputs[1], use_cache=False)[0]


def _pretrained(name, **settings):
    loader, repository, dtype = MODELS[name]
    return loader.from_pretrained(repository, dtype=dtype, **settings).eval()


def _model(name, batch, **settings):
    model = _pretrained(name, **settings)
    if model.main_input_name == "pixel_values":
        return FirstOutput(model).eval(), (torch.randn(batch, 3, 224, 224),)
    ids = torch.randint(1000, 20000, (batch, 128))
    return FirstOutput(model).eval(), (ids, torch.ones_like(ids))


def _mobile(name):
    """With random weights, and the statistics of its norms set by a batch, so that its activations keep their scale."""
    config = hf.MobileNetV2Config() if name == "mobilenet" else hf.EfficientNetConfig(**_EFFICIENTNET_B0)
    config.num_labels = 1000
    model = hf.AutoModelForImageClassification.from_config(config)
    if name == "efficientnet":  # its own has a window larger than the image, which OpenVINO refuses
        model.efficientnet.pooler = nn.AdaptiveAvgPool2d(1)
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.BatchNorm2d):
            layer.reset_parameters()
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum, layer.eps = 1.0, 0.1
    with torch.no_grad():
        model.train()(torch.randn(8, 3, 224, 224))
    return FirstOutput(model).eval(), (torch.randn(1, 3, 224, 224),)


def _swin():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/swin-tiny-patch4-window7-224")
    return FirstOutput(model).eval(), (torch.randn(1, 3, 224, 224),)


def _whisper_encoder():
    return FirstOutput(hf.AutoModel.from_pretrained("openai/whisper-tiny").encoder).eval(), (torch.randn(1, 80, 3000),)


def _short_bert():
    model, ids = hf.AutoModel.from_pretrained(_BERT), torch.randint(1000, 20000, (1, 32))
    return FirstOutput(model).eval(), (ids, torch.ones_like(ids))


def _reading(repository, batch):
    """On English text, since what quantising loses depends on the input."""
    ids = hf.AutoTokenizer.from_pretrained(repository)(_TEXT * 5 * batch, return_tensors="pt").input_ids
    ids = ids[:, : batch * 128].reshape(batch, 128).clone()
    return FirstOutput(hf.AutoModel.from_pretrained(repository)).eval(), (ids, torch.ones_like(ids))


class DecodingStep(nn.Module):
    """The next token's logits and the grown cache, from a token and each layer's keys and values."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, token, layers):
        cache = hf.DynamicCache(config=self.model.config)
        for layer, (keys, values) in zip(cache.layers, layers):
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        return self.model(input_ids=token, past_key_values=cache).logits, _tensors_of(cache)


def _tensors_of(cache):
    return [(layer.keys, layer.values) for layer in cache.layers]


def _decoding():
    model, ids = _pretrained("smollm2"), torch.randint(1000, 20000, (1, _CONTEXT + 1))
    with torch.no_grad():
        layers = _tensors_of(model(input_ids=ids[:, :-1]).past_key_values)
    return DecodingStep(model).eval(), (ids[:, -1:].clone(), layers)


def _training(name, batch, **settings):
    model, args = _model(name, batch, **settings)
    return model.train(), args


def _training_step(model, args):
    """Forward and backward. The weights stay as they are, so that every step is the same one."""
    model.zero_grad()
    with torch.enable_grad():
        result = model(*args)
        result.sin().mean().backward()
    return result.detach()


def _linear(m, n, k):
    return nn.Linear(k, n).eval(), (torch.randn(m, k),)


def _convolution(side, channels):
    layer, x = nn.Conv2d(channels, channels, 3, padding=1), torch.randn(1, channels, side, side)
    return Layer(layer, F.relu).eval().to(memory_format=torch.channels_last), (x.to(memory_format=torch.channels_last),)


def _rows(function, *shape):
    return Layer(function).eval(), (torch.randn(shape),)


def _swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


_INFERENCE = {
    "MiniLM 1×128": partial(_model, "minilm", 1),
    "MiniLM 8×128": partial(_model, "minilm", 8),
    "distilgpt2 1×128": partial(_model, "distilgpt2", 1),
    "ResNet-50": partial(_model, "resnet50", 1),
    "ViT-B/16": partial(_model, "vit", 1),
}
_FURTHER_MODELS = {
    "MobileNetV2": partial(_mobile, "mobilenet"),
    "EfficientNet-B0": partial(_mobile, "efficientnet"),
    "Swin-T": _swin,
    "whisper-tiny's encoder": _whisper_encoder,
    "BERT-base 1×32": _short_bert,
}
_ENCODERS = {
    "MiniLM 1×128": partial(_reading, MODELS["minilm"][1], 1),
    "MiniLM 8×128": partial(_reading, MODELS["minilm"][1], 8),
    "BERT-base 1×128": partial(_reading, _BERT, 1),
}
_PRODUCTS = {
    "matmul 128×1536×384": partial(_linear, 128, 1536, 384),
    "matmul 128×2304×768": partial(_linear, 128, 2304, 768),
    "matmul 197×768×3072": partial(_linear, 197, 768, 3072),
    "matmul 1024×384×1536": partial(_linear, 1024, 384, 1536),
    **{f"3×3 convolution {7 * n}², {512 // n}": partial(_convolution, 7 * n, 512 // n) for n in (8, 4, 2, 1)},
}
_ROWS = {
    "softmax 1536×128": partial(_rows, nn.Softmax(-1), 1536, 128),
    "softmax 128×50257": partial(_rows, nn.Softmax(-1), 128, 50257),
    "layer norm 1024×768": partial(_rows, nn.LayerNorm(768), 1024, 768),
    "RMS norm 512×576": partial(_rows, nn.RMSNorm(576), 512, 576),
    "GELU 197×3072": partial(_rows, nn.GELU(), 197, 3072),
    "SwiGLU 128×3072": partial(_rows, _swiglu, 128, 3072),
}
_TRAINING = {
    "MiniLM 8×128": partial(_training, "minilm", 8, hidden_dropout_prob=0, attention_probs_dropout_prob=0),
    "ResNet-50, batch 4": partial(_training, "resnet50", 4),
}


def _each(makers, *fields, **named):
    return {name: Workload(make, *fields, **named) for name, make in makers.items()}


GROUPS = {
    "frozen": _each(
        _INFERENCE | _FURTHER_MODELS, ("eager", "max-autotune", "ONNX Runtime", "OpenVINO"), {"freeze": True}
    ),
    "quantised": _each(_ENCODERS, (), {"freeze": True}),
    "products": _each(_PRODUCTS, ("eager",), {"freeze": True, "budget_s": 10}),
    "rows": _each(_ROWS, ("eager", "torch.compile"), {"budget_s": 4}),
    "decoding": {
        "SmolLM2-135M": Workload(
            _decoding, ("eager",), {"freeze": True, "dynamic": True}, lambda model, args: model(*args)[0]
        )
    },
    "default": _each(_INFERENCE, ("eager", "torch.compile")),
    "training": _each(_TRAINING, ("eager", "torch.compile"), step=_training_step),
}
