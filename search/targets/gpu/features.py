"""A Triton schedule's features: its analytic estimate, then its loops."""

from __future__ import annotations

from math import log, log2, prod

from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.ir.index import next_power_of_two
from torch_autosched.lowering.ir.nest import Nest
from torch_autosched.search.targets.features import Outline, loop_features
from torch_autosched.search.targets.gpu.estimate import estimate_us, footprints


def gpu_features(nest: Nest) -> list[float]:
    gpu, kernels = gpu_of(nest.target), footprints(nest)
    main, total_us = max(kernels, key=lambda kernel: kernel.microseconds(gpu)), estimate_us(nest)
    speed = log(gpu.least_us(nest.program.flops, nest.program.bytes_moved) / total_us)
    waves = main.programs / (gpu.multiprocessors * main.resident(gpu))
    estimate = [speed, log2(total_us), main.registers, main.shared_bytes, main.resident(gpu), waves]
    return estimate + loop_features(nest, Outline.of(nest), gpu.multiprocessors, _in_powers_of_two)


def _in_powers_of_two(tile: list[int]) -> int:
    return prod(map(next_power_of_two, tile))
