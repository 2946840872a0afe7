"""Call generated code on tensors: lay out the inputs as it expects, and allocate what it writes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from torch_autosched.lowering.arena import Lifetime, plan_arena
from torch_autosched.lowering.build import load_run
from torch_autosched.lowering.errors import AutoschedError, PositionError
from torch_autosched.lowering.ir.dtype import DType
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.lowered import Lowered
from torch_autosched.lowering.signature import Signature

ALIGNMENT = 16


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.name)


def allocate(buffer: Buffer, device: torch.device | str) -> torch.Tensor:
    return torch.empty_strided(buffer.shape, buffer.strides, dtype=torch_dtype(buffer.dtype), device=device)


def check_arguments(name: str, signature: Signature, tensors: Sequence[object], device_type: str | None) -> None:
    if len(tensors) != len(signature.arguments):
        raise AutoschedError(f"{name} takes {len(signature.arguments)} tensors, not {len(tensors)}")
    devices = set()
    for position, (tensor, buffer) in enumerate(zip(tensors, signature.arguments)):
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided:
            raise AutoschedError(f"input {position} of {name} must be a dense tensor, not {tensor!r}")
        if tensor.shape != buffer.shape or tensor.dtype != torch_dtype(buffer.dtype):
            raise AutoschedError(
                f"input {position} of {name} must have shape {list(buffer.shape)} and dtype {buffer.dtype}, "
                f"not shape {list(tensor.shape)} and dtype {str(tensor.dtype).removeprefix('torch.')}"
            )
        devices.add(tensor.device)
    if device_type and (len(devices) > 1 or next(iter(devices)).type != device_type):
        found = " and ".join(sorted(map(str, devices)))
        raise AutoschedError(f"the inputs of {name} must be on one {device_type} device, not on {found}")


def check_positions(positions: torch.Tensor, start: int, stop: int) -> None:
    """Fail as PyTorch's own kernels do: at once on the CPU, and on a GPU without waiting for it."""
    lowest, highest = torch.aminmax(positions)
    if positions.is_cuda:
        torch._assert_async((lowest >= start) & (highest < stop))
    elif int(lowest) < start or int(highest) >= stop:
        raise PositionError(
            f"index out of range: found {int(lowest)} to {int(highest)}, expected {start} to {stop - 1}"
        )


def input_views(inputs: Sequence[Buffer], signature: Signature, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """What a program with these inputs sees of the tensors that its kernel is called with."""
    bases = [_laid_out(tensor.detach(), buffer, 1) for tensor, buffer in zip(tensors, signature.arguments)]
    return [
        bases[argument].as_strided(buffer.shape, buffer.strides, bases[argument].storage_offset() + offset)
        for buffer, (argument, offset) in zip(inputs, signature.views)
    ]


class Call(NamedTuple):
    """One kernel of a run. Each input is a value, seen from an element offset.

    Values are numbered: first the run's arguments, then the outputs of each call.
    """

    lowered: Lowered
    inputs: Sequence[tuple[int, int]]


class Launcher:
    """Runs kernels one after another, for callers that know each tensor's shape, type and device to be right.

    Only the `results` become tensors. All else that the kernels write shares one allocation.
    """

    def __init__(self, arguments: Sequence[Buffer], calls: Sequence[Call], results: Sequence[int]) -> None:
        # Triton's vector loads rely on alignment; the C ones do not.
        alignment = ALIGNMENT if calls[0].lowered.target.is_triton else 1
        self._expected = [(buffer, alignment if buffer.aligned else 1) for buffer in arguments]

        buffers, operands = list(arguments), []
        for call in calls:
            operands.append([*call.inputs, *((len(buffers) + n, 0) for n in range(len(call.lowered.outputs)))])
            buffers += call.lowered.outputs
        for call, used in zip(calls, operands):
            used += [(len(buffers) + n, 0) for n in range(len(call.lowered.workspaces))]
            buffers += call.lowered.workspaces
        self._results = [(buffers[n].shape, buffers[n].strides, torch_dtype(buffers[n].dtype)) for n in results]

        # The list of addresses holds the arguments', then the results', then the arena's.
        places = {value: (position, 0) for position, value in enumerate([*range(len(arguments)), *results])}
        lifetimes: dict[int, Lifetime] = {}
        for time, used in enumerate(operands):
            for value in (value for value, _ in used if value not in places):
                first = lifetimes[value].first if value in lifetimes else time
                lifetimes[value] = Lifetime(buffers[value].span * buffers[value].dtype.bytes, first, time)
        offsets, self._arena_bytes = plan_arena(list(lifetimes.values()))
        places |= {value: (len(places), offset) for value, offset in zip(lifetimes, offsets)}
        placed = (
            [(places[n][0], places[n][1] + start * buffers[n].dtype.bytes) for n, start in used] for used in operands
        )
        self._run = load_run([(call.lowered, where) for call, where in zip(calls, placed)])

    @staticmethod
    def of_kernel(lowered: Lowered, signature: Signature) -> Launcher:
        first = len(signature.arguments)
        results = range(first, first + len(lowered.outputs))
        return Launcher(signature.arguments, [Call(lowered, signature.views)], results)

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        device = tensors[0].device
        starts, alive = [], []
        for tensor, (buffer, alignment) in zip(tensors, self._expected):
            start = tensor.data_ptr()
            if tensor.stride() != buffer.strides or not start or start % alignment or tensor.is_neg():
                alive.append(_laid_out(tensor, buffer, alignment))
                start = alive[-1].data_ptr()
            starts.append(start)
        results = [
            torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in self._results
        ]
        starts += [tensor.data_ptr() for tensor in results]
        if self._arena_bytes:
            alive.append(torch.empty(self._arena_bytes, dtype=torch.uint8, device=device))
            starts.append(alive[-1].data_ptr())
        self._run(starts, device)
        return results


def _laid_out(tensor: torch.Tensor, buffer: Buffer, alignment: int) -> torch.Tensor:
    same_steps = all(size == 1 or a == b for size, a, b in zip(buffer.shape, buffer.strides, tensor.stride()))
    if same_steps and tensor.data_ptr() and tensor.data_ptr() % alignment == 0 and not tensor.is_neg():
        return tensor
    tensor, copy = tensor.detach(), allocate(buffer, tensor.device)
    distinct = tuple(slice(None) if stride else slice(1) for stride in buffer.strides)
    copy[distinct].copy_(tensor[distinct])
    if _may_overlap(buffer) and not torch.allclose(copy, tensor, rtol=0, atol=0, equal_nan=True):
        raise AutoschedError(
            f"this kernel was built for an input whose elements share memory (strides {buffer.strides}), "
            "and was given one whose elements differ; extract the task from tensors like these"
        )
    return copy


def _may_overlap(buffer: Buffer) -> bool:
    reach = 0
    for stride, size in sorted((stride, size) for stride, size in zip(buffer.strides, buffer.shape) if size > 1):
        if stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
