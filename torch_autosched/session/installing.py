"""Put the chosen kernels into a graph, and record what is left to PyTorch."""

from __future__ import annotations

import warnings
from collections import Counter

from torch_autosched.choices import Choices
from torch_autosched.faults import Faults
from torch_autosched.graph.partition.extraction import Extraction
from torch_autosched.graph.runtime.cuda_graphs import Replayer, replay_obstacle
from torch_autosched.graph.runtime.substitution import Forward, is_compact, substitute
from torch_autosched.graph.runtime.written_inputs import guarding_writes
from torch_autosched.graph.sizes import Symbols
from torch_autosched.graph.writes import written_inputs
from torch_autosched.lowering.collector import collector_paused
from torch_autosched.session import compacting
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.kernels import Kernels


@collector_paused()
def install(graph: Compiled, kernels: Kernels, cuda_graphs: bool | None, faults: Faults, choices: Choices) -> None:
    """Where `cuda_graphs` is None, a graph that can be replayed waits for the referee to switch that on."""
    extraction, graph.replayer, graph.substituted = graph.extraction, None, None

    def replayed(forward: Forward) -> Forward:
        in_place = {*extraction.weights.in_place, *written_inputs(extraction.module.graph)}
        graph.replayer = Replayer(forward, in_place, is_on=bool(cuda_graphs))
        return graph.replayer

    wrapped = replayed if cuda_graphs is not False and _can_replay(graph, is_asked=bool(cuda_graphs)) else None
    traced, used = graph.traced, {}
    graph.run = lambda args: traced.forward(*args)
    with faults.contained("putting kernels into a graph", "it stays with PyTorch"):
        chosen = kernels.of(extraction) if graph.setting.is_inference else kernels.saving_memory_in(extraction)
        run = substitute(extraction, chosen, Symbols(extraction.module.graph), wrapped)
        graph.run = guarding_writes(run, traced, extraction.weights.parameters)
        graph.substituted, used = run, chosen

    graph.has_compact_weights = any(is_compact(site, kernel) for site, kernel in used.items())
    if graph.has_compact_weights:
        choices.note(compacting.NOTE)
    calls = max(1, graph.calls)
    for (op, reason), count in _left_to_pytorch(extraction, kernels).items():
        choices.note_fallback(op, reason, count * calls)
    graph.generated_flops = calls * sum(site.flops for site in used)
    choices.generated_flops += graph.generated_flops
    choices.total_flops += calls * sum(site.flops for site in extraction.sites)
    choices.total_flops += calls * sum(fallback.flops for fallback in extraction.fallbacks)


def _can_replay(graph: Compiled, is_asked: bool) -> bool:
    """As a CUDA graph. Unasked, not with sizes that vary, as each would take a recording and its memory."""
    if not graph.setting.is_inference or graph.setting.target.is_on_host:
        return False
    if graph.sizes.values.keys() - graph.sizes.fixed and not is_asked:
        return False
    if (obstacle := replay_obstacle(graph.extraction.module.graph)) and is_asked:
        warnings.warn(f"a graph runs without a CUDA graph, as {obstacle}", stacklevel=1)
    return not obstacle


def _left_to_pytorch(extraction: Extraction, kernels: Kernels) -> Counter[tuple[str, str]]:
    """By operator and reason."""
    left = Counter((one.op, one.reason) for one in extraction.fallbacks if not one.is_made_once)
    for site in kernels.sites_in_report(extraction):
        if error := kernels.results[site.task.identity].error:
            left.update((str(node.target), f"no generated kernel works: {error}") for node in site.nodes)
    return left
