"""Tune all-MiniLM-L6-v2 on the best target present, and show what came of it."""

import statistics
import tempfile
import timeit
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import torch_autosched as tas

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
device = "cuda" if torch.cuda.is_available() else "cpu"
folder = tempfile.TemporaryDirectory()
options = {"database": Path(folder.name, "demo.sqlite")}  # so that every run searches afresh
torch.set_grad_enabled(False)


def heading(text):
    print(f"\n=== {text} ===\n", flush=True)


def show(result):
    heading(f"The winning trace of {result.task.name}")
    print(result.schedule.trace)
    heading("Its kernel")
    print(result.kernel.source.split("\n\n//")[-1] if result.task.target.kind == "cpu" else result.kernel.source)


model = AutoModel.from_pretrained(MODEL).eval().to(device)
text = "A schedule says in which order, and on which cores, a computation's loops are run. " * 8
inputs = dict(
    AutoTokenizer.from_pretrained(MODEL)(text, truncation=True, max_length=128, return_tensors="pt").to(device)
)

heading(f"Tuning {MODEL} on 1 x 128 tokens")
fast = tas.optimize(model, (), inputs, **options)

heaviest = tas.extract_tasks(model, (), inputs)[0]
show(tas.tune(heaviest, trials=0, **options)[0])

if device == "cpu":
    heading("No GPU here, so one operator is tuned in Triton's interpreter")
    args = torch.randn(100, 96), torch.randn(200, 96), torch.randn(200)
    tasks = tas.extract_tasks(lambda x, weight, bias: F.gelu(F.linear(x, weight, bias)), args, target="interpreter")
    show(tas.tune(tasks, trials=8, **options)[0])

heading("The tuned model against eager")
print(fast.report)
turns = [
    [min(timeit.repeat(lambda f=f: f(**inputs).pooler_output.cpu(), number=1, repeat=2)) for f in (model, fast)]
    for _ in range(40)
]
eager_s, tuned_s = map(statistics.median, zip(*turns))
error = (fast(**inputs).last_hidden_state - model(**inputs).last_hidden_state).abs().max()
print(f"\neager {eager_s * 1e3:.2f} ms, tuned {tuned_s * 1e3:.2f} ms: {eager_s / tuned_s:.2f}x as fast")
print(f"largest error against eager: {error:.1e}")
folder.cleanup()
