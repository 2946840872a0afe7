"""Indented source text, with an identifier for each thing that needs one."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Extent
from torch_autosched.lowering.names import Names


class Writer:
    def __init__(self, reserved: Iterable[str]) -> None:
        self.names = Names(reserved)
        self._identifiers: dict[Hashable, str] = {}
        self._lines: list[str] = []
        self._depth = 0

    def name(self, thing: Hashable, hint: str) -> str:
        """The identifier of `thing`, the same at every call."""
        if thing not in self._identifiers:
            self._identifiers[thing] = self.names.fresh(hint)
        return self._identifiers[thing]

    def alias(self, thing: Hashable, other: Hashable) -> None:
        self._identifiers[thing] = self._identifiers[other]

    def line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)

    @contextmanager
    def indented(self, opening: str | None = None, closing: str | None = None) -> Iterator[None]:
        if opening is not None:
            self.line(opening)
        self._depth += 1
        yield
        self._depth -= 1
        if closing is not None:
            self.line(closing)

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"


def bare(text: str) -> str:
    """`text` without parentheses that enclose all of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


class PythonWriter(Writer):
    """For a launcher, whose variables are buffers and run-time sizes."""

    def listed(self, things: Iterable[Buffer | Extent]) -> str:
        return ", ".join(str(thing) if isinstance(thing, int) else self.name(thing, thing.name) for thing in things)

    def layout(self, buffer: Buffer) -> str:
        """Its shape and its strides, as two arguments."""
        return f"[{self.listed(buffer.extents)}], [{self.listed(buffer.steps)}]"
