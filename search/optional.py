"""Users' builders, runners and cost models need only their main methods. This fills in the rest, in one place."""

from __future__ import annotations

from typing import Generic, TypeVar

Part = TypeVar("Part")


class Completed(Generic[Part]):
    """A subclass's public members are defaults. Each gives way to the part's own, if that has one."""

    def __init__(self, part: Part) -> None:
        self.part = part
        for name in vars(type(self)):
            if not name.startswith("_") and hasattr(part, name):
                setattr(self, name, getattr(part, name))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Completed) and other.part is self.part

    def __hash__(self) -> int:
        return id(self.part)
