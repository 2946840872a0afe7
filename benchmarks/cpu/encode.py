"""MiniLM through `SentenceTransformer.encode`: tuned once, served strictly in a fresh process, against ONNX Runtime."""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import torch_autosched as tas
from benchmarks.compilations import counting_compilations
from benchmarks.cpu.rivals import SPIN_S

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
MOST_TEXTS, MOST_TOKENS = 32, 256
_WORDS = ["the", "of", "river", "stone", "light", "house", "morning", "train", "quiet", "blue", "seven", "garden"]


def requests(count: int, seed: int) -> list[list[str]]:
    """The number of texts and the longest one's length are log-uniform. Each word is one token."""
    rng = random.Random(seed)

    def request() -> list[str]:
        texts, longest = int((MOST_TEXTS + 1) ** rng.random()), int(4 * ((MOST_TOKENS - 1) / 4) ** rng.random())
        lengths = [longest, *(rng.randint(1, longest) for _ in range(texts - 1))]
        return [" ".join(rng.choices(_WORDS, k=length)) for length in lengths]

    return [request() for _ in range(count - 1)] + [["stone " * (MOST_TOKENS - 2)] * MOST_TEXTS]


def workload(model: SentenceTransformer) -> None:
    for texts in requests(12, seed=0):
        model.encode(texts)


def onnx_runtime(model: SentenceTransformer) -> Callable[[list[str]], Any]:
    """With the same tokenizer, and with pooling in NumPy."""
    import onnxruntime

    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = torch.get_num_threads()
    path = hf_hub_download(ONNX_MODEL, "onnx/model.onnx")
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])

    def encode(texts: list[str]) -> Any:
        tokens = dict(
            model.tokenizer(texts, padding=True, truncation=True, max_length=MOST_TOKENS, return_tensors="np")
        )
        sums = np.einsum("bth,bt->bh", session.run(None, tokens)[0], tokens["attention_mask"].astype(np.float32))
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return encode


def tune(kernels: str) -> None:
    model, start = SentenceTransformer(MODEL), time.perf_counter()
    tas.optimize(model, workload=workload, freeze=True).export(kernels)
    print(f"tuning and building took {time.perf_counter() - start:.0f} s on {torch.get_num_threads()} threads")


def serve(kernels: str, count: int) -> None:
    model, start = SentenceTransformer(MODEL), time.perf_counter()
    fast = tas.optimize(model, workload=workload, freeze=True, kernels=kernels, strict=True)
    print(f"ready to serve after {time.perf_counter() - start:.0f} s")
    rivals = {"eager": model.encode, "ONNX Runtime": onnx_runtime(model), "tuned": fast.encode}
    served, times, error = requests(count, seed=1), {name: list[float]() for name in rivals}, 0.0
    with counting_compilations() as counts:
        for first in range(0, count, 10):  # in turns, so that a noisy machine slows all alike
            results = {}
            for name, encode in rivals.items():
                time.sleep(SPIN_S)
                results[name] = []
                for texts in served[first : first + 10]:
                    start = time.perf_counter()
                    results[name].append(encode(texts))
                    times[name].append(time.perf_counter() - start)
            error = max(error, *(np.abs(a - b).max() for a, b in zip(results["tuned"], results["eager"])))
    print(f"{count} requests: {counts}; the largest error is {error:.1e}")
    slowest = int(np.argmax(times["tuned"]))
    for name, seconds in times.items():
        ratio = sum(times["ONNX Runtime"]) / sum(seconds)
        print(
            f"{name:14} {count / sum(seconds):6.1f} requests a second, {ratio:.2f}x ONNX Runtime; "
            f"median {np.median(seconds) * 1e3:5.1f} ms; {seconds[slowest] * 1e3:.0f} ms for the tuned model's slowest"
        )
    print(f"{sum(np.greater(times['tuned'], times['eager']))} requests were slower than in eager")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=500)
    parser.add_argument("--tune", metavar="FILE", help="only tune, into this file")
    parser.add_argument("--serve", metavar="FILE", help="only serve, from this file")
    settings = parser.parse_args()
    if settings.tune:
        return tune(settings.tune)
    if settings.serve:
        return serve(settings.serve, settings.requests)
    with tempfile.TemporaryDirectory() as folder:
        for step in ("--tune", "--serve"):
            command = [sys.executable, "-m", __spec__.name, step, Path(folder, "kernels.json"), *sys.argv[1:]]
            subprocess.run(command, check=True, env=os.environ | {"TORCH_AUTOSCHED_CACHE": folder})


if __name__ == "__main__":
    main()
