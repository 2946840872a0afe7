"""Count what a stretch of calls traces, builds, or leaves to PyTorch. A prepared model does none of those."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from torch._dynamo.utils import counters

import torch_autosched as tas
from torch_autosched.session.background import Background
from torch_autosched.session.session import Session


@dataclass
class Compilations:
    traces: int = 0
    builds: int = 0
    unprepared: int = 0  # kinds of call that ran uncompiled


@contextmanager
def counting_compilations() -> Iterator[Compilations]:
    counts, traces = Compilations(), counters["stats"]["unique_graphs"]
    with (
        patch.object(Session, "settle", autospec=True, side_effect=Session.settle) as settle,
        patch.object(Background, "start", autospec=True, side_effect=Background.start) as start,
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always", tas.MissingKernelWarning)
        yield counts
    counts.traces = counters["stats"]["unique_graphs"] - traces
    counts.builds = max(settle.call_count, start.call_count)
    counts.unprepared = sum(issubclass(warning.category, tas.MissingKernelWarning) for warning in caught)
