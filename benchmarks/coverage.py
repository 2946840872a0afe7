"""What is left to PyTorch in small configurations of unlike architectures, with `library=False, exact_random=False`.

    python -m benchmarks.coverage [--target cuda] [--dynamic] [NAME ...]

`optimize` compares each with eager, wherever no random numbers are drawn.
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import torch_autosched as tas

_TEXT = {"vocab_size": 50, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1, "use_cache": False}
_RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]}


class GraphNetwork(nn.Module):
    """A graph convolution, a layer of attention over edges, and a maximum over each graph's nodes."""

    def __init__(self, width=16, graphs=3):
        super().__init__()
        self.graphs = graphs
        self.first, self.second, self.score = nn.Linear(width, width), nn.Linear(width, width), nn.Linear(width, 1)
        self.activation = nn.PReLU(width)

    def forward(self, x, edges, graph_of):
        source, target = edges
        degree = x.new_zeros(len(x)).scatter_add(0, target, torch.ones_like(target, dtype=x.dtype)).clamp(min=1)
        messages = self.first(x)[source] * (degree[source] * degree[target]).rsqrt()[:, None]
        x = self.activation(torch.zeros_like(x).index_add(0, target, messages))
        scores = F.leaky_relu(self.score(x[source] + x[target])[:, 0])
        peaks = scores.new_zeros(len(x)).scatter_reduce(0, target, scores.detach(), "amax", include_self=False)
        weights = (scores - peaks[target]).exp()
        weights = weights / scores.new_zeros(len(x)).index_put((target,), weights, accumulate=True)[target]
        x = F.normalize(torch.zeros_like(x).index_add(0, target, self.second(x)[source] * weights[:, None]))
        pooled = x.new_zeros(self.graphs, x.shape[1])
        return pooled.scatter_reduce(0, graph_of[:, None].expand_as(x), x, "mean", include_self=False)


class Recommender(nn.Module):
    """As DLRM: bags of embeddings, their dot products in pairs, and the best few items."""

    def __init__(self, width=16):
        super().__init__()
        self.bags = nn.ModuleList(nn.EmbeddingBag(100, width, mode=mode) for mode in ("sum", "mean", "max"))
        self.bottom, self.top = nn.Sequential(nn.Linear(13, width), nn.ReLU()), nn.Linear(width + 6, 40)

    def forward(self, dense, ids, offsets):
        features = torch.stack([dense := self.bottom(dense), *(bag(ids, offsets) for bag in self.bags)], 1)
        rows, columns = torch.tril_indices(4, 4, -1, device=dense.device)
        return self.top(torch.cat([dense, (features @ features.mT)[:, rows, columns]], 1)).sigmoid().topk(5)


class FlexBlock(nn.Module):
    """Causal attention within a sliding window, with ALiBi's slopes and capped scores."""

    def __init__(self, heads=2, width=32):
        super().__init__()
        self.heads, self.qkv, self.out = heads, nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("slopes", 2.0 ** -torch.arange(1, heads + 1))

    def forward(self, x, mask):
        def score(value, batch, head, query, key):
            return 20 * (value / 20).tanh() - self.slopes[head] * (query - key)

        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return x + self.out(flex_attention(q, k, v, score, mask).transpose(1, 2).flatten(2))


def _unet():
    from diffusers import UNet2DConditionModel

    model = UNet2DConditionModel(
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        norm_num_groups=8,
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    return model, (torch.randn(2, 4, 8, 8), torch.tensor([10, 500]), torch.randn(2, 5, 16)), {}


def _vae():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = AutoencoderKL(**blocks, block_out_channels=(16, 32), norm_num_groups=8)
    return model, (torch.randn(2, 3, 16, 16),), {"sample_posterior": True}


def _detr():
    sizes = {"d_model": 32, "encoder_ffn_dim": 48, "decoder_ffn_dim": 48, "encoder_layers": 1, "decoder_layers": 1}
    config = hf.DetrConfig(backbone_config=hf.ResNetConfig(**_RESNET, out_indices=[2]), num_queries=6, **sizes)
    return hf.DetrForObjectDetection(config), (torch.randn(2, 3, 40, 48), torch.ones(2, 40, 48, dtype=torch.int64)), {}


def _graph_network():
    return GraphNetwork(), (torch.randn(30, 16), torch.randint(30, (2, 100)), torch.arange(30) // 10), {}


def _recommender():
    return Recommender(), (torch.randn(5, 13), torch.randint(100, (20,)), torch.tensor([0, 3, 3, 10, 19])), {}


def _flex():
    def in_the_window(batch, head, query, key):
        return (key <= query) & (query - key < 100)

    return FlexBlock(), (torch.randn(2, 384, 32), create_block_mask(in_the_window, None, None, 384, 384, "cpu")), {}


def _tokens():
    return (), {"input_ids": (ids := torch.randint(3, 50, (2, 9))), "labels": ids}


def _gpt2():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**_TEXT, bos_token_id=1, eos_token_id=2)), *_tokens()


def _llama_with_lora():
    from peft import LoraConfig, get_peft_model

    model = hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT, intermediate_size=48, num_key_value_heads=1))
    return get_peft_model(model, LoraConfig(r=4, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])), *_tokens()


def _resnet():
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**_RESNET, num_labels=10))
    return model, (torch.randn(4, 3, 16, 16),), {"labels": torch.randint(10, (4,))}


# Each gives a model, its arguments and its keyword arguments.
INFERENCE = {
    "unet": _unet,
    "vae": _vae,
    "detr": _detr,
    "graph": _graph_network,
    "recommender": _recommender,
    "flex": _flex,
}
# Each with its optimizer.
TRAINING = {
    "gpt2": (_gpt2, torch.optim.AdamW),
    "llama_lora": (_llama_with_lora, torch.optim.AdamW),
    "resnet": (_resnet, lambda parameters: torch.optim.SGD(parameters, 0.01, momentum=0.9, weight_decay=1e-4)),
}


def left_to_pytorch(name: str, device: str, **options) -> tuple[int, Counter]:
    """The number of tasks, and how often each operator stays with PyTorch, with the reason."""
    torch.compiler.reset()
    make, make_optimizer = TRAINING.get(name) or (INFERENCE[name], None)
    model, args, kwargs = make()
    model = model.to(device).train(name in TRAINING)
    args, kwargs = [x.to(device) for x in args], {key: _on(device, value) for key, value in kwargs.items()}
    options = {"trials": 0, "library": False, "exact_random": False, "verbose": False} | options
    with torch.set_grad_enabled(name in TRAINING):
        tuned = [tas.optimize(model, tuple(args), kwargs, **options)]
        result = tuned[0](*args, **kwargs)
    if make_optimizer:
        optimizer = make_optimizer([parameter for parameter in model.parameters() if parameter.requires_grad])
        result.loss.backward()
        optimizer.step()  # which makes its state
        tuned.append(tas.optimize(lambda: optimizer.step(), (), **options))
        tuned[1]()
    reports = [one.report.to_dict() for one in tuned]
    left = Counter()
    for fallback in (fallback for report in reports for fallback in report["fallbacks"]):
        if fallback["op"] != "Python code":  # a graph break, such as the one that each optimizer's step begins with
            left[f"{fallback['op']}: {fallback['reason']}"] += fallback["count"]
    return sum(len(report["tasks"]) for report in reports), left


def _on(device, value):
    return value.to(device) if isinstance(value, torch.Tensor) else value


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*INFERENCE, *TRAINING])
    parser.add_argument("--target", default="cpu", choices=["cpu", "interpreter", "cuda"])
    parser.add_argument("--dynamic", action="store_true", help="with sizes that are known only at run time")
    settings = parser.parse_args()
    device = "cuda" if settings.target == "cuda" else "cpu"
    for name in settings.names:
        with tempfile.TemporaryDirectory() as folder:
            options = {"target": settings.target, "dynamic": settings.dynamic, "database": Path(folder, "db.sqlite")}
            tasks, left = left_to_pytorch(name, device, **options)
        print(f"{name}: {tasks} tasks, {left.total()} calls left to PyTorch", flush=True)
        for text, count in left.most_common():
            print(f"    {count} x {text}")


if __name__ == "__main__":
    main()
