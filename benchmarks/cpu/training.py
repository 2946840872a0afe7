"""Whole training steps, with dropout and the optimizer, against `torch.compile` and eager.

    python -m benchmarks.cpu.training [--budget 60] [MODEL ...]

Each side has a process of its own, so that its memory is its own, and they take their steps in turns. Both compilers
compile the model and the optimizer's step, and draw their own random numbers.
"""

import argparse
import gc
import multiprocessing
import re
import statistics
import time
from pathlib import Path

import torch
import transformers as hf

import torch_autosched as tas

SIDES = ("eager", "inductor", "autosched")


def _minilm():
    model = hf.AutoModelForSequenceClassification.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    mask = (torch.arange(128) < torch.linspace(64, 128, 16)[:, None]).long()
    batch = {"input_ids": torch.randint(1000, 20000, (16, 128)), "attention_mask": mask}
    return model, batch | {"labels": torch.randint(2, (16,))}, torch.optim.AdamW(model.parameters(), 2e-5)


def _distilgpt2():
    model = hf.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", use_cache=False)
    model.loss_type = "ForCausalLM"  # which transformers would otherwise guess, with a warning that breaks the graph
    ids = torch.randint(1000, 20000, (4, 256))
    return model, {"input_ids": ids, "labels": ids}, torch.optim.AdamW(model.parameters(), 2e-5)


def _resnet50():
    model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    batch = {"pixel_values": torch.randn(8, 3, 224, 224), "labels": torch.randint(1000, (8,))}
    return model, batch, torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, weight_decay=1e-4)


MODELS = {"minilm": _minilm, "distilgpt2": _distilgpt2, "resnet50": _resnet50}


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch).loss


def training_step(name, side, budget_s):
    torch.manual_seed(0)
    model, batch, optimizer = MODELS[name]()
    loss_of, update = Loss(model).train(), optimizer.step
    if side == "inductor":
        loss_of, update = torch.compile(loss_of), torch.compile(update)
    elif side == "autosched":
        effort = {"budget_s": budget_s} if budget_s else {"trials": 0}
        loss_of = tas.optimize(loss_of, (batch,), exact_random=False, verbose=False, **effort)
        update = torch.compile(update, backend="autosched", options={"trials": 0, "verbose": False})

    def step():
        loss_of(batch).backward()
        update()
        optimizer.zero_grad()

    return step


def _resident_mb(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _serve(pipe, *settings):
    start, step = time.perf_counter(), training_step(*settings)
    for _ in range(3):
        step()
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak of compiling
    pipe.send(time.perf_counter() - start)
    while pipe.recv():
        start = time.perf_counter()
        step()
        pipe.send(time.perf_counter() - start)
    pipe.send(_resident_mb("VmHWM"))


def measure(name, sides, budget_s, turns):
    """For each side, the seconds until it is ready, those of its median step, and its peak memory in MiB."""
    context, pipes, ready = multiprocessing.get_context("spawn"), {}, {}
    for side in sides:
        pipes[side], theirs = context.Pipe()
        context.Process(target=_serve, args=(theirs, name, side, budget_s)).start()
        theirs.close()
        ready[side] = pipes[side].recv()

    def asked(side, takes_a_step):
        time.sleep(0.2)  # until the last side's threads have stopped spinning
        pipes[side].send(takes_a_step)
        return pipes[side].recv()

    times = [{side: asked(side, True) for side in sides} for _ in range(turns)]
    return {side: (ready[side], statistics.median(turn[side] for turn in times), asked(side, False)) for side in sides}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(MODELS))
    parser.add_argument("--sides", nargs="+", default=SIDES, choices=SIDES)
    parser.add_argument("--budget", type=float, default=60, help="seconds of search for each model")
    parser.add_argument("--turns", type=int, default=7)
    settings, ratios = parser.parse_args(), []
    for name in settings.models:
        found = measure(name, settings.sides, settings.budget, settings.turns)
        for side, (ready_s, step_s, peak_mb) in found.items():
            print(f"{name:12}{side:11}{step_s * 1e3:7.0f} ms a step, {peak_mb:6.0f} MiB, ready in {ready_s:4.0f} s")
        if {"inductor", "autosched"} <= found.keys():
            ratios.append(found["inductor"][1] / found["autosched"][1])
            print(f"{name}: {ratios[-1]:.2f}x torch.compile", flush=True)
    if ratios:
        print(f"geometric mean: {statistics.geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main()
