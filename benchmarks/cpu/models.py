"""Real models on the CPU with nothing measured: are they right, what is left to PyTorch, and how soon are they ready?

Each compiler runs in a fresh process with empty caches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import torch
import transformers as hf

import torch_autosched as tas
from benchmarks.side_by_side import median_ms

MODELS = {
    "minilm": (hf.AutoModel, "sentence-transformers/all-MiniLM-L6-v2", torch.float32),
    "distilgpt2": (hf.AutoModelForCausalLM, "distilbert/distilgpt2", torch.float32),
    "smollm2": (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.float32),
    "smollm2-bf16": (hf.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", torch.bfloat16),
    "resnet50": (hf.AutoModelForImageClassification, "microsoft/resnet-50", torch.float32),
    "vit": (hf.AutoModelForImageClassification, "google/vit-base-patch16-224", torch.float32),
}


def example(model):
    """One image, or a padded batch of two sequences of 32 tokens."""
    if model.main_input_name == "pixel_values":
        return {"pixel_values": torch.randn(1, 3, 224, 224)}
    mask = (torch.arange(32) < torch.tensor([[32], [20]])).long()
    return {"input_ids": torch.randint(1000, 20000, (2, 32)), "attention_mask": mask}


@torch.no_grad()
def run(name, compiler, layers, generate):
    loader, repository, dtype = MODELS[name]
    torch.manual_seed(0)
    depth = {"num_hidden_layers": layers} if layers else {}
    model = loader.from_pretrained(repository, dtype=dtype, **depth).eval()
    inputs, start = example(model), time.perf_counter()
    fast = torch.compile(model) if compiler == "inductor" else tas.optimize(model, (), inputs, trials=0, library=False)
    got = fast(**inputs)[0].float()
    ready_s, wanted = time.perf_counter() - start, model(**inputs)[0].float()
    times = median_ms({"eager": lambda: model(**inputs), "compiled": lambda: fast(**inputs)}, turns=5)
    line = f"{name:13}{compiler:10} ready in {ready_s:5.1f} s, {times['eager'] / times['compiled']:.2f}x eager, "
    line += f"relative error {(got - wanted).norm() / wanted.norm():.1e}"
    if compiler == "autosched":
        left = [f["op"] for f in fast.report.to_dict()["fallbacks"]]
        line += f", left to PyTorch: {left}"
    if generate and compiler == "autosched" and model.can_generate() and dtype is torch.float32:
        prompt = {"input_ids": inputs["input_ids"][:1, :8], "max_new_tokens": 20, "do_sample": False}
        line += f", same greedy tokens: {torch.equal(fast.generate(**prompt), model.generate(**prompt))}"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"of {', '.join(MODELS)}")
    parser.add_argument("--compiler", choices=["autosched", "inductor"], help="run only this one, in this process")
    parser.add_argument("--layers", type=int, default=0, help="keep only this many of a transformer's layers")
    parser.add_argument(
        "--generate", action="store_true", help="also compare greedy tokens, which compiles three more graphs"
    )
    settings = parser.parse_args()
    flags = ["--layers", str(settings.layers), *["--generate"] * settings.generate]
    for name in settings.models:
        if settings.compiler:
            run(name, settings.compiler, settings.layers, settings.generate)
            continue
        for compiler in ("autosched", "inductor"):
            with tempfile.TemporaryDirectory() as folder:
                caches = dict.fromkeys(("TORCH_AUTOSCHED_CACHE", "TORCHINDUCTOR_CACHE_DIR"), folder)
                command = [sys.executable, "-m", "benchmarks.cpu.models", name, "--compiler", compiler, *flags]
                subprocess.run(command, env=os.environ | caches, check=True)


if __name__ == "__main__":
    main()
