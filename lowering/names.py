"""Unique identifiers."""

from __future__ import annotations

from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(taken, 0)  # with the last number that each was given as a hint

    def fresh(self, hint: str) -> str:
        """`hint`, or the first of `hint_1`, `hint_2`, ... that is still free."""
        name, count = hint, self._taken.get(hint, 0)
        while name in self._taken:
            count += 1
            name = f"{hint}_{count}"
        self._taken[name], self._taken[hint] = 0, count
        return name

    def copy(self) -> Names:
        return Names(self._taken)
