"""From a traced graph to its tasks, on the target that suits its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule

from torch_autosched.faults import Faults
from torch_autosched.graph.exclusions import with_exclusions
from torch_autosched.graph.nodes import tensors_of
from torch_autosched.graph.partition.extraction import Extraction, Weights, extract
from torch_autosched.graph.passes.pipeline import PASSES, rewritten
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.passes.stretches import Stretch
from torch_autosched.graph.runtime.cuda_graphs import Replayer
from torch_autosched.graph.runtime.stand_in import stand_in
from torch_autosched.graph.runtime.substitution import Substituted
from torch_autosched.graph.seeds import is_seeds
from torch_autosched.graph.sizes import Sizes
from torch_autosched.log import LOGGER
from torch_autosched.lowering.backends.registry import native_kind
from torch_autosched.lowering.ir.target import HOST, Target
from torch_autosched.options import Options

Run = Callable[[list[Any]], Any]  # it empties the list, so that each input is freed after its last use


@dataclass(eq=False)
class Compiled:
    """One graph over one range of sizes. It runs as traced until the session has settled its tasks."""

    traced: GraphModule
    sizes: Sizes
    setting: Setting
    device: torch.device  # of the tensors that its kernels compute
    extraction: Extraction
    passes: list[str]  # those that changed it
    run: Run
    calls: int = 0
    generated_flops: int = 0
    replayer: Replayer | None = None  # if it can run as a CUDA graph
    substituted: Substituted | None = None  # the graph with its kernels, which `run` calls once it is settled
    has_compact_weights: bool = False  # some of its kernels read float32 weights in 16 bits
    is_searched: bool = True  # not if it is there only in case, for calls that a workload never made

    @property
    def draws_its_own_numbers(self) -> bool:
        return any(map(is_seeds, self.traced.graph.nodes))


class Extractor:
    """`exported` has the passes that each model in a served file went without, and the labels that it excluded."""

    def __init__(
        self,
        options: Options,
        faults: Faults,
        runs_kernels: bool,
        excluded: frozenset[str],
        exported: Sequence[tuple[Collection[str], Collection[str]]],
        tuned_share: Callable[[Extraction], float],
    ) -> None:
        self._options, self._faults, self._runs_kernels = options, faults, runs_kernels
        self._excluded, self._exported, self._tuned_share = excluded, exported, tuned_share
        self._targets: dict[torch.device, Target] = {}
        self._rewritten: dict[Hashable, tuple[GraphModule, list[str]]] = {}  # passes do the same for every range
        self.skipped_passes: set[str] = set()  # they gave a wrong result
        self.foreign_device: torch.device | None = None  # holds a graph's tensors, and the target cannot run there

    @property
    def main_target(self) -> Target | None:
        """A GPU, if any graph runs on one."""
        return min(self._targets.values(), key=lambda target: target.is_on_host, default=None)

    @property
    def gpus(self) -> list[int]:
        return [target.device_index for target in self._targets.values() if not target.is_on_host]

    def target_of(self, module: GraphModule) -> Target:
        if (device := _main_device(module)) not in self._targets:
            self._targets[device] = self._options.target_for(device, must_compile=not self._runs_kernels)
        return self._targets[device]

    def compiled(self, module: GraphModule, sizes: Sizes, weights: Weights, is_inference: bool) -> Compiled:
        device, target = _main_device(module), self.target_of(module)
        if self._runs_kernels and device.type != target.device:
            self.foreign_device, device = device, torch.device(target.device)

        setting = Setting(target, weights, is_inference, self._excluded)
        extraction, passes = self._extraction(module, sizes, setting, device, self.skipped_passes)
        for skipped, excluded in self._exported:
            other_setting = replace(setting, excluded=self._excluded.union(excluded))
            other, other_passes = self._extraction(module, sizes, other_setting, device, skipped)
            gain = self._tuned_share(other) - self._tuned_share(extraction)
            if gain > 0 or (excluded and gain == 0):  # the file has an excluded layer's tasks if others are like it
                setting, extraction, passes = other_setting, other, other_passes
        LOGGER.info(
            "a graph for %s has %d uses of tasks, after the passes: %s",
            *(target.kind, len(extraction.sites), ", ".join(passes) or "none"),
        )
        return Compiled(module, sizes, setting, device, extraction, passes, stand_in(module, extraction, self._faults))

    def without(self, graph: Compiled, passes: Collection[str]) -> tuple[Extraction, list[str]]:
        """The graph's tasks if these passes are left out, and the passes that then change it."""
        return self._extraction(graph.traced, graph.sizes, graph.setting, graph.device, passes)

    def with_other_layouts(self, graph: Compiled, stretches: Collection[Stretch]) -> Extraction:
        """The graph's tasks if just these stretches get the layout that the rule would not give them."""
        setting = replace(graph.setting, other_layouts=frozenset(stretches))
        return self._extraction(graph.traced, graph.sizes, setting, graph.device, PASSES.keys() - graph.passes)[0]

    def _extraction(
        self, module: GraphModule, sizes: Sizes, setting: Setting, device: torch.device, skipped: Collection[str]
    ) -> tuple[Extraction, list[str]]:
        if (key := (module, setting, frozenset(skipped))) not in self._rewritten:
            with_marks = with_exclusions(module, setting.excluded)
            self._rewritten[key] = rewritten(with_marks, setting, self._faults, skipped)
        module, passes = self._rewritten[key]
        return extract(module, setting.target, device, setting.weights, sizes, self._faults, setting.excluded), passes


def _main_device(module: GraphModule) -> torch.device:
    """A GPU if the graph uses any, and among equals the one with the most tensors."""
    counts = Counter(tensor.device for node in module.graph.nodes for tensor in tensors_of(node))

    def rank(device: torch.device) -> tuple[bool, int]:
        return device.type != HOST and native_kind(device.type) is not None, counts[device]

    return max(counts, key=rank, default=torch.device(HOST))
