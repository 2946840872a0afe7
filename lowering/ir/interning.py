"""Hash-consing: equal IR nodes are one object, so comparing and hashing them costs nothing."""

import threading
from contextvars import ContextVar
from typing import Any
from weakref import WeakValueDictionary

from torch_autosched.lowering.collector import remembered
from torch_autosched.lowering.errors import DefinitionError

_nodes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()


class _Interner(type):
    @remembered(1 << 15)  # a search makes the same few nodes over and over, so keep them alive
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _nodes.get(key)
        if node is None:
            with _lock:
                node = _nodes.setdefault(key, super().__call__(*fields))
        return node


DEFINING = ContextVar("defining", default=False)  # while the body of a definition runs


class Interned(metaclass=_Interner):
    """Base of `dataclass(eq=False)` nodes, built from all their fields by position and never changed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field) for field in self.__match_args__)  # type: ignore[attr-defined]


class Symbolic(Interned):
    """Stands for a number. In a definition, Python's own `==` and `if` would silently give a wrong kernel."""

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if self is not other and DEFINING.get():
            raise DefinitionError("== and != cannot compare values that only the kernel knows; use tas.fn.equal")
        return self is other

    def __bool__(self) -> bool:
        if DEFINING.get():
            raise DefinitionError("if, and, or, min and max cannot test a value that only the kernel knows; use tas.fn")
        return True
