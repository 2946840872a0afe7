"""What a search shows while it runs."""

from __future__ import annotations

import random
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch_autosched.search.task import Task
from torch_autosched.search.tuning.scheduler import Budget


@contextmanager
def progress_bar(budget: Budget, visible: bool) -> Iterator[Callable[[Task, int], None]]:
    """Yields the function that advances it. It redraws only then, so it takes no time from a measurement."""
    state = random.getstate()  # importing rich draws from the caller's generator
    from rich.console import Console  # only here, as serving has no use for it
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    random.setstate(state)
    start, seconds, trials = time.monotonic(), budget.seconds, budget.trials
    columns = (TextColumn("Tuning"), BarColumn(), TimeElapsedColumn(), TextColumn("{task.description}", markup=False))
    console = Console(stderr=True)
    quiet: dict[str, Any] = {"auto_refresh": False, "redirect_stdout": False, "redirect_stderr": False}
    with Progress(*columns, console=console, disable=not visible, **quiet) as progress:
        bar, done = progress.add_task("starting", total=1), 0

        def advance(task: Task, measured: int) -> None:
            nonlocal done
            done = measured
            share = max((time.monotonic() - start) / seconds if seconds else 0, done / trials if trials else 0)
            progress.update(bar, completed=min(share, 0.99), description=f"{done} trials, {task.name}", refresh=True)

        yield advance
        progress.update(bar, completed=1, description=f"{done} trials")
