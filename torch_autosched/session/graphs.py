"""From a traced graph to its tasks, on the target that suits its tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from torch_autosched.faults import Faults
from torch_autosched.graph.nodes import tensors_of
from torch_autosched.graph.partition.extraction import Extraction, Weights, extract
from torch_autosched.graph.passes.pipeline import rewritten
from torch_autosched.graph.passes.setting import Setting
from torch_autosched.graph.runtime.cuda_graphs import Replayer
from torch_autosched.graph.runtime.stand_in import stand_in
from torch_autosched.graph.sizes import Sizes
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


class Extractor:
    """`exported_skips` are the sets of passes that the models in a served file went without."""

    def __init__(
        self,
        options: Options,
        faults: Faults,
        runs_kernels: bool,
        exported_skips: Sequence[Collection[str]],
        tuned_share: Callable[[Extraction], float],
    ) -> None:
        self._options, self._faults, self._runs_kernels = options, faults, runs_kernels
        self._exported_skips, self._tuned_share = exported_skips, tuned_share
        self._targets: dict[torch.device, Target] = {}
        self.skipped_passes: set[str] = set()  # they gave a wrong result
        self.foreign_device: torch.device | None = None  # holds a graph's tensors, and the target cannot run there

    @property
    def main_target(self) -> Target | None:
        """A GPU, if any graph runs on one."""
        return min(self._targets.values(), key=lambda target: target.is_on_host, default=None)

    @property
    def gpus(self) -> list[int]:
        return [target.device_index for target in self._targets.values() if not target.is_on_host]

    def compiled(self, module: GraphModule, sizes: Sizes, weights: Weights, is_inference: bool) -> Compiled:
        device = _main_device(module)
        if device not in self._targets:
            self._targets[device] = self._options.target_for(device)
        target = self._targets[device]
        if self._runs_kernels and device.type != target.device:
            self.foreign_device, device = device, torch.device(target.device)

        setting = Setting(target, weights, is_inference)
        extraction, passes = self._extraction(module, sizes, setting, device, self.skipped_passes)
        for skipped in self._exported_skips:
            other, other_passes = self._extraction(module, sizes, setting, device, skipped)
            if self._tuned_share(other) > self._tuned_share(extraction):
                extraction, passes = other, other_passes
        return Compiled(module, sizes, setting, device, extraction, passes, stand_in(module, extraction, self._faults))

    def without(self, graph: Compiled, passes: Collection[str]) -> tuple[Extraction, list[str]]:
        """The graph's tasks if these passes are left out, and the passes that then change it."""
        return self._extraction(graph.traced, graph.sizes, graph.setting, graph.device, passes)

    def _extraction(
        self, module: GraphModule, sizes: Sizes, setting: Setting, device: torch.device, skipped: Collection[str]
    ) -> tuple[Extraction, list[str]]:
        module, passes = rewritten(module, setting, self._faults, skipped)
        return extract(module, setting.target, device, setting.weights, sizes, self._faults), passes


def _main_device(module: GraphModule) -> torch.device:
    """A GPU if the graph uses any, and among equals the one with the most tensors."""
    counts = Counter(tensor.device for node in module.graph.nodes for tensor in tensors_of(node))

    def rank(device: torch.device) -> tuple[bool, int]:
        return device.type != HOST and native_kind(device.type) is not None, counts[device]

    return max(counts, key=rank, default=torch.device(HOST))
