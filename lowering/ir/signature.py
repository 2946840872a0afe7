"""How the tensors that a caller passes become a program's inputs."""

from __future__ import annotations

from dataclasses import dataclass, replace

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

    def with_the_types_of(self, inputs: tuple[Buffer, ...]) -> Signature:
        """For a program whose inputs are stored in other types."""
        types = {argument: buffer.dtype for (argument, _), buffer in zip(self.views, inputs)}
        arguments = (replace(buffer, dtype=types.get(n, buffer.dtype)) for n, buffer in enumerate(self.arguments))
        return Signature(tuple(arguments), self.views)
