"""The user's hooks and `do_bench`, called as Triton calls them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import triton

from torch_autosched.autotuning.call import Call
from torch_autosched.lowering.backends.triton.internals import autotuner_settings
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.targets.timer import wall_seconds


@contextmanager
def run_hooks(call: Call, config: Any) -> Iterator[None]:
    """Around one trial."""
    named = call.named(config)
    if config.pre_hook:
        config.pre_hook(named)
    call.autotuner.pre_hook(named)
    try:
        yield
    except Exception as error:
        call.autotuner.post_hook(named, exception=error)
        raise
    call.autotuner.post_hook(named, exception=None)


@dataclass(frozen=True)
class OwnTimer:
    """For a kernel whose author watches or times its trials. It runs only configs that a worker has survived."""

    do_bench: Callable[..., Any]

    @staticmethod
    def of(autotuner: Any, target: Target) -> OwnTimer | None:
        do_bench, needs_a_gpu = autotuner_settings(autotuner)
        if do_bench and not (needs_a_gpu and target.is_emulated):
            return OwnTimer(do_bench)
        if autotuner.user_defined_pre_hook or autotuner.user_defined_post_hook:
            return OwnTimer(_one_run if target.is_emulated else triton.testing.do_bench)
        return None

    def time_us(self, call: Call, config: Any) -> float:
        def run() -> None:
            with run_hooks(call, config):
                call.autotuner.fn.run(*call.args, **call.kwargs, **config.all_kwargs())

        milliseconds = self.do_bench(run, quantiles=(0.5, 0.2, 0.8))
        return 1e3 * float(milliseconds[0] if isinstance(milliseconds, list | tuple) else milliseconds)


def _one_run(run: Callable[[], None], quantiles: Any) -> float:
    return 1e3 * wall_seconds(run)
