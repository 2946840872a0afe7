"""`bench`: the tuned model against eager and `torch.compile`."""

from __future__ import annotations

import random
from argparse import Namespace
from math import isfinite
from statistics import median

import torch

from torch_autosched.capture.wrapper import wrapper_of
from torch_autosched.cli.agreement import relative_error
from torch_autosched.cli.models import load_model, users_fault
from torch_autosched.cli.outcome import Outcome
from torch_autosched.comparing.example import Wrap
from torch_autosched.comparing.race import random_state_kept, seconds_of
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.reporting.tables import table

_WARM_UPS = 3


def bench(settings: Namespace) -> Outcome:
    if settings.turns < 1:
        raise AutoschedError("--turns must be at least 1")
    model = load_model(settings.model, settings)
    wrapper, example = wrapper_of(model.optimized(settings)), model.example
    rivals: dict[str, Wrap] = {"eager": lambda function: function}
    if settings.compile_mode != "off":
        rivals["torch.compile"] = lambda function: torch.compile(function, mode=settings.compile_mode)
    rivals["torch-autosched"] = wrapper.wrap

    errors, expected = {}, example.results(rivals["eager"])
    for name, wrap in rivals.items():
        advice = " (--compile-mode off leaves it out)" if name == "torch.compile" else ""
        with users_fault(f"{name} fails{advice}"):
            errors[name] = relative_error(example.results(wrap), expected)
    example.rehearse()
    times: dict[str, list[float]] = {name: [] for name in rivals}
    for _ in range(_WARM_UPS + settings.turns):
        for name in random.sample(list(rivals), len(rivals)):
            first, second = (example.prepared(rivals[name]) for _ in range(2))
            with random_state_kept():
                first()  # which finds its rival's data in the caches
            with random_state_kept():
                times[name].append(seconds_of(second) * 1e3)
    ms = {name: median(column[_WARM_UPS:]) for name, column in times.items()}

    targets = " and ".join(dict.fromkeys(result.task.target.key for result in wrapper.session.results))
    rows = [[name, f"{ms[name]:,.3f}", f"{ms['eager'] / ms[name]:.2f}x", f"{errors[name]:.1e}"] for name in rivals]
    lines = [table(("", "time ms", "speed", "relative error"), rows)]
    lines.append(f"Medians of {settings.turns} calls in turns, by the wall clock, on {targets or 'no target'}.")
    for emulator in {result.task.target.backend.emulator for result in wrapper.session.results} - {None}:
        lines.append(f"The kernels ran in {emulator}: this says nothing of a GPU.")
    if wrapper.keeps_original:
        lines.append("The tuned model was not faster, so torch-autosched runs the original.")
    results = {
        name: {"time_ms": ms[name], "speedup": ms["eager"] / ms[name]}
        | {"relative_error": errors[name] if isfinite(errors[name]) else None}
        for name in rivals
    }
    data = {"measured_on": targets, "turns": settings.turns, "keeps_original": wrapper.keeps_original}
    return Outcome("\n".join(lines), data | {"results": results})
