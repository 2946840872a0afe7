"""Hash-consing: equal IR nodes are one object, so comparing and hashing them costs nothing."""

import threading
from typing import Any
from weakref import WeakValueDictionary

_nodes: WeakValueDictionary[tuple[Any, ...], Any] = WeakValueDictionary()
_lock = threading.RLock()


class _Interner(type):
    def __call__(cls, *fields: Any) -> Any:
        key = (cls, *fields)
        node = _nodes.get(key)
        if node is None:
            with _lock:
                node = _nodes.setdefault(key, super().__call__(*fields))
        return node


class Interned(metaclass=_Interner):
    """Base of `dataclass(eq=False)` nodes, built from all their fields by position and never changed."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(getattr(self, field) for field in self.__match_args__)  # type: ignore[attr-defined]
