"""Run a model with probes, or without some of its kernels or passes, and drop the one that gives a wrong result."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.partition.site import Site
from torch_autosched.graph.passes.pipeline import PASSES
from torch_autosched.graph.runtime.probes import Probes
from torch_autosched.graph.runtime.substitution import substitute
from torch_autosched.graph.runtime.written_inputs import guarding_writes
from torch_autosched.graph.sizes import Symbols
from torch_autosched.lowering.runtime.kernel import Kernel
from torch_autosched.search.tuning.choice import TuneResult
from torch_autosched.session.graphs import Compiled, Run
from torch_autosched.session.session import Session


def kernels_in_use(session: Session) -> list[TuneResult]:
    used = (site.task.identity for graph in session.graphs for site in session.kernels.of(graph.extraction))
    return [session.kernels.results[identity] for identity in dict.fromkeys(used)]


def passes_in_use(session: Session) -> list[str]:
    return [name for name in PASSES if any(name in graph.passes for graph in session.graphs)]


def with_only_kernels(session: Session, kernels: Collection[TuneResult]) -> AbstractContextManager[None]:
    """Meanwhile PyTorch does all the rest."""
    wanted = {result.task.identity for result in kernels}

    def variant(graph: Compiled) -> Run:
        every = session.kernels.of(graph.extraction)
        return _run(graph, graph.extraction, {site: every[site] for site in every if site.task.identity in wanted})

    return _running(session, variant)


def with_only_passes(session: Session, passes: Collection[str]) -> AbstractContextManager[None]:
    """Meanwhile no generated kernel runs."""

    def variant(graph: Compiled) -> Run:
        extraction, _ = session.extractor.without(graph, PASSES.keys() - set(passes))
        return _run(graph, extraction, {})

    return _running(session, variant)


def as_traced(session: Session, mode: AbstractContextManager[Any]) -> AbstractContextManager[None]:
    """Meanwhile PyTorch runs each graph as it was traced, inside `mode`."""

    def run(graph: Compiled, args: list[Any]) -> Any:
        with mode:
            return graph.traced.forward(*args)

    return _running(session, lambda graph: partial(run, graph))


def with_probes(session: Session, probes: Probes) -> AbstractContextManager[None]:
    """Meanwhile no graph is replayed as a CUDA graph."""
    return _running(session, lambda graph: _run(graph, graph.extraction, session.kernels.of(graph.extraction), probes))


def drop_kernel(session: Session, result: TuneResult) -> None:
    session.kernels.leave_to_pytorch(result, "it gave a wrong result in the model")
    session.settle_again()


def drop_pass(session: Session, name: str) -> None:
    session.extractor.skipped_passes.add(name)
    for graph in session.graphs:
        graph.extraction, graph.passes = session.extractor.without(graph, session.extractor.skipped_passes)
    session.settle_again()


def _run(graph: Compiled, extraction: Extraction, kernels: Mapping[Site, Kernel], probes: Probes | None = None) -> Run:
    run = substitute(extraction, kernels, Symbols(extraction.module.graph), probes=probes)
    return guarding_writes(run, graph.traced, extraction.weights.parameters)


@contextmanager
def _running(session: Session, variant: Callable[[Compiled], Run]) -> Iterator[None]:
    settled = {graph: graph.run for graph in session.graphs}
    try:
        for graph in settled:
            graph.run = session.while_weights_are_exact(graph, variant(graph))
        yield
    finally:
        for graph, run in settled.items():
            graph.run = run
