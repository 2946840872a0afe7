"""`generate` on prompts that tuning has not seen: the tokens, what is traced or compiled meanwhile, and the speed."""

import argparse
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer, WhisperForConditionalGeneration

import torch_autosched as tas
from benchmarks.compilations import counting_compilations

MODELS = {
    "smollm2": ("HuggingFaceTB/SmolLM2-135M-Instruct", AutoModelForCausalLM),
    "flan-t5": ("google/flan-t5-small", AutoModelForSeq2SeqLM),
    "whisper": ("openai/whisper-tiny", WhisperForConditionalGeneration),
}
_STORY = "The lighthouse keeper climbed the stairs each evening, lit the lamp and wrote the weather in a green book. "
SEEN = ["Say hello.", f"Summarize: {_STORY * 3}"]
UNSEEN = ["Why is the sky blue?", "Translate to German: the train leaves at nine.", f"Continue the story. {_STORY}"]


def requests(name: str, texts: list[str], seed: int) -> list[dict[str, torch.Tensor]]:
    """Whisper gets seeded noise in the place of speech, one clip for each text."""
    if name == "whisper":
        rng = torch.Generator().manual_seed(seed)
        return [{"input_features": torch.randn(1, 80, 3000, generator=rng) / 2} for _ in texts]
    tokenizer = AutoTokenizer.from_pretrained(MODELS[name][0])
    return [dict(tokenizer(text, return_tensors="pt")) for text in texts]


def compiled_by_inductor(model: Any) -> Any:
    model.forward = torch.compile(model.forward)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--cache", choices=("dynamic", "static"), default="dynamic")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--tokens", type=int, default=48, help="new ones, for each prompt")
    parser.add_argument("--budget-s", type=float, default=60)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--torch-compile", action="store_true", help="also time that, with a static cache")
    settings = parser.parse_args()
    transformers.logging.set_verbosity_error()

    def loaded() -> Any:
        name, kind = MODELS[settings.model]
        return kind.from_pretrained(name, dtype=settings.dtype).eval()

    def generating(model: Any, inputs: list[dict[str, torch.Tensor]], cache: str) -> Callable[[], list[torch.Tensor]]:
        options = {"max_new_tokens": settings.tokens, "min_new_tokens": settings.tokens, "do_sample": False}
        options |= {"cache_implementation": "static"} if cache == "static" else {}
        return lambda: [model.generate(**request, **options) for request in inputs]

    seen, unseen = requests(settings.model, SEEN, seed=0), requests(settings.model, UNSEEN, seed=1)
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        fast = tas.optimize(
            loaded(),
            workload=lambda model: generating(model, seen, settings.cache)(),
            freeze=True,
            budget_s=settings.budget_s,
            database=Path(folder, "empty.sqlite"),
        )
        print(f"optimize took {time.perf_counter() - start:.0f} s on {torch.get_num_threads()} threads")

    rivals = {"eager": generating(loaded(), unseen, settings.cache), "tuned": generating(fast, unseen, settings.cache)}
    with counting_compilations() as counts:
        tokens = rivals["tuned"]()
    print(f"on unseen prompts: {counts}")
    same = sum(map(torch.equal, tokens, rivals["eager"]()))
    print(f"{same} of {len(unseen)} prompts give eager's tokens")
    if settings.torch_compile:
        rivals["torch.compile, static cache"] = generating(compiled_by_inductor(loaded()), unseen, "static")
        for _ in range(2):
            rivals["torch.compile, static cache"]()

    seconds: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(settings.turns):
        for name, rival in rivals.items():
            start = time.perf_counter()
            rival()
            seconds[name].append(time.perf_counter() - start)
    for name, times in seconds.items():
        rate, ratio = len(unseen) * settings.tokens / median(times), median(seconds["eager"]) / median(times)
        print(f"{name:28} {rate:7.1f} tokens a second  {ratio:5.2f}x")


if __name__ == "__main__":
    main()
