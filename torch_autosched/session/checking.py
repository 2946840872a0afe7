"""Compare a tuned model with eager on the example, and drop the kernel or the graph pass that makes them differ."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any

import torch

from torch_autosched.comparing.example import Example, Wrap
from torch_autosched.comparing.rounding import Results, Yardstick
from torch_autosched.faults import brief
from torch_autosched.graph.runtime.stand_in import stores_far_more
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.ranks import has_peers
from torch_autosched.session.session import Session
from torch_autosched.session.suspects import (
    as_traced,
    drop_kernel,
    drop_pass,
    kernels_in_use,
    passes_in_use,
    with_only_kernels,
    with_only_passes,
)

Difference = Callable[[], str | None]  # calls the tuned model as it now is, and says how it differs from eager
_NOT_REPEATABLE = "the call is not the same each time"


class _Uncheckable(Exception):
    pass


def check_model(session: Session, example: Example, tuned: Wrap, has_run_eager: bool) -> bool:
    """Whether the tuned model can be used, once whatever was found wrong in it is dropped."""
    with session.faults.contained("comparing the model with eager", "it is used unchecked"):
        try:
            _require_checkable(session, example, has_run_eager)
            return _mended(session, _comparison(session, example, tuned))
        except (_Uncheckable, MemoryError, torch.OutOfMemoryError) as obstacle:
            reason = obstacle if isinstance(obstacle, _Uncheckable) else "there is no memory for that"
            session.choices.note(f"The results were not compared with eager's, as {reason}")
    return not session.has_differed


def _require_checkable(session: Session, example: Example, has_run_eager: bool) -> None:
    if has_peers():
        raise _Uncheckable("other ranks would wait for ever in any collective that they did not call as often")
    if not example.has_values:
        raise _Uncheckable("the example's tensors hold no values")
    sites = (site for graph in session.graphs for site in graph.extraction.sites)
    if not has_run_eager and any(stores_far_more(site, least_bytes=256 << 20) for site in sites):
        raise _Uncheckable("eager would need far more memory than the tuned model does")


def _comparison(session: Session, example: Example, tuned: Wrap) -> Difference:
    def eager(mode: AbstractContextManager[Any]) -> Results:
        if not any(graph.draws_its_own_numbers for graph in session.graphs):
            return example.effects(lambda model: model, mode)
        with as_traced(session, mode):  # the original would draw other numbers
            return example.effects(tuned)

    try:
        yardstick = Yardstick(eager(nullcontext()), eager)
    except Exception as error:  # such as a backward pass that PyTorch does not implement
        raise _Uncheckable(f"the original raised {brief(error)}") from error
    graphs = len(session.graphs)

    @cache
    def require_repeatable() -> None:
        if len(session.graphs) > graphs or not yardstick.is_close(eager(nullcontext())):
            raise _Uncheckable(_NOT_REPEATABLE)

    def difference() -> str | None:
        try:
            actual = example.effects(tuned)
        except (Warning, MachineError, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            require_repeatable()
            return f"it raises {brief(error)}"
        if yardstick.is_close(actual):
            return None
        require_repeatable()
        return yardstick.difference(actual)

    return difference


def _mended(session: Session, difference: Difference) -> bool:
    while found := difference():
        session.has_differed = True
        with with_only_kernels(session, ()):
            is_a_kernels_fault = not difference()
        if is_a_kernels_fault:
            result = _first_that_spoils(kernels_in_use(session), partial(with_only_kernels, session), difference)
            drop_kernel(session, result)
            session.faults.add(f"with the kernel {result.task.name}, {_unlike(found)}", "PyTorch takes its place")
            continue
        with with_only_passes(session, ()):
            if difference():
                session.faults.add(f"even as it was traced, {_unlike(found)}", "the original is kept")
                return False
        name = _first_that_spoils(passes_in_use(session), partial(with_only_passes, session), difference)
        drop_pass(session, name)
        session.faults.add(f"with the graph pass {name}, {_unlike(found)}", "the graph is used without it")
    return True


def _first_that_spoils(
    parts: list[Any], using: Callable[[list[Any]], AbstractContextManager[None]], difference: Difference
) -> Any:
    """By bisection. The model is right with none of the parts, and wrong with all."""
    if not parts:
        raise _Uncheckable(_NOT_REPEATABLE)

    def is_spoilt_by(last: int) -> bool:
        with using(parts[: last + 1]):
            return bool(difference())

    return parts[bisect_left(range(len(parts) - 1), True, key=is_spoilt_by)]


def _unlike(found: str) -> str:
    return f"the model does not match eager ({found})"
