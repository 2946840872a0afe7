"""How the tensors that a caller passes become a program's inputs."""

from __future__ import annotations

from dataclasses import dataclass

from torch_autosched.lowering.ir.expr import Buffer


@dataclass(frozen=True)
class Signature:
    """A program reads strided views. Each is one of the `arguments`, seen from an element offset.

    Keeping this apart from the program lets many slices of one tensor share a task and a kernel.
    """

    arguments: tuple[Buffer, ...]
    views: tuple[tuple[int, int], ...]  # for each input of the program: (argument, offset)

    @staticmethod
    def of(inputs: tuple[Buffer, ...]) -> Signature:
        return Signature(inputs, tuple((position, 0) for position in range(len(inputs))))
