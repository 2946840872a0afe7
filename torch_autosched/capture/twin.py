"""A second face on a module: the very same state, but another `forward`."""

from __future__ import annotations

import copy
import functools
import types
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakValueDictionary

import torch

from torch_autosched.torch_internals import CHILDREN

_SLOT = "_autosched_face"
# A class is freed only by the garbage collector, so these hold nothing of any model.
_subclasses: WeakValueDictionary[tuple[type, bool], type] = WeakValueDictionary()


class Runner(Protocol):
    keeps_original: bool

    def run(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], path: str) -> Any: ...

    def routes(self, path: str) -> bool:
        """Whether the submodule at this path is to have a twin."""

    def wrap(self, model: Any, path: str) -> Any: ...


@dataclass
class _Face:
    model: torch.nn.Module
    wrapper: Any
    path: str  # of the module, in the model that was tuned
    forward: Callable[..., Any]
    assigned_forward: Callable[..., Any] | None = None  # by a library that wraps it, as for mixed precision
    children: dict[str, Any] = field(default_factory=dict)  # twins, by their names

    def child(self, name: str, module: Any) -> Any:
        """Its twin if it is to have one, so that a method such as `generate` calls that."""
        if (known := self.children.get(name)) is not None and _plain(known) is module:
            return known
        path = _joined(self.path, name)
        if module is None or isinstance(module, torch.jit.ScriptModule) or not self.wrapper.routes(path):
            return module
        self.children[name] = self.wrapper.wrap(module, path)
        return self.children[name]


def routed(model: torch.nn.Module, wrapper: Runner, path: str) -> Any:
    """A twin whose `forward` goes through the wrapper."""

    @functools.wraps(model.forward)
    def forward(*args: Any, **kwargs: Any) -> Any:
        return wrapper.run(model, args, kwargs, path)

    has_twin_children = any(wrapper.routes(_joined(path, name)) for name in vars(model)[CHILDREN])
    twin: Any = object.__new__(_subclass_of(type(model), has_twin_children))
    object.__setattr__(twin, "__dict__", model.__dict__)
    object.__setattr__(twin, _SLOT, _Face(model, wrapper, path, forward))
    return twin


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _subclass_of(base: type, has_twin_children: bool) -> type:
    if (subclass := _subclasses.get((base, has_twin_children))) is None:
        subclass = types.new_class(base.__name__, (base,), exec_body=lambda body: body.update(__slots__=(_SLOT,)))
        members = {
            "forward": _Forward(base),
            "report": property(lambda twin: _face(twin).wrapper.session.report),
            "export": property(lambda twin: _face(twin).wrapper.export),
            "_autosched_original": property(_plain),
            "_autosched_wrapper": property(lambda twin: _face(twin).wrapper),
            "_autosched_base": base,
            "__deepcopy__": _deep_copy,
            "__reduce_ex__": lambda twin, protocol: (copy.copy, (_plain(twin),)),  # pickles as the plain model
            "__module__": base.__module__,
        }
        if has_twin_children:
            members |= {"__getattr__": _attribute, CHILDREN: property(_children, _set_children)}
        for name, member in members.items():  # only now, or an __init_subclass__ would take them for methods to wrap
            setattr(subclass, name, member)
        _subclasses[base, has_twin_children] = subclass
    return subclass


def _attribute(twin: Any, name: str) -> Any:
    value = twin._autosched_base.__getattr__(twin, name)
    is_child = isinstance(value, torch.nn.Module) and vars(twin)[CHILDREN].get(name) is value
    return face.child(name, value) if is_child and (face := _face_if_any(twin)) else value


def _children(twin: Any) -> MutableMapping[str, Any]:
    return _Children(face) if (face := _face_if_any(twin)) else vars(twin)[CHILDREN]


def _set_children(twin: Any, children: Mapping[str, Any]) -> None:
    vars(twin)[CHILDREN] = {name: _without_twin(child) for name, child in children.items()}


def _without_twin(module: Any) -> Any:
    return _plain(module) if hasattr(type(module), _SLOT) else module


class _Children(MutableMapping[str, Any]):
    """A twin's submodules, as a `Sequential` goes through them. The shared state holds only the plain ones."""

    def __init__(self, face: _Face) -> None:
        self._face, self._plain = face, vars(face.model)[CHILDREN]

    def __getitem__(self, name: str) -> Any:
        return self._face.child(name, self._plain[name])

    def __setitem__(self, name: str, module: Any) -> None:
        self._plain[name] = _without_twin(module)

    def __delitem__(self, name: str) -> None:
        del self._plain[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._plain)

    def __len__(self) -> int:
        return len(self._plain)


def _face(twin: Any) -> _Face:
    """Raises AttributeError for one that the model's own code made from its class, as a slice of a `Sequential` is."""
    return object.__getattribute__(twin, _SLOT)


def _face_if_any(twin: Any) -> _Face | None:
    try:
        return _face(twin)
    except AttributeError:
        return None


def _plain(twin: Any) -> Any:
    if face := _face_if_any(twin):
        return face.model
    model = object.__new__(twin._autosched_base)
    object.__setattr__(model, "__dict__", twin.__dict__)
    return model


def _deep_copy(twin: Any, memo: dict[int, Any]) -> Any:
    model, face = copy.deepcopy(_plain(twin), memo), _face_if_any(twin)
    return face.wrapper.wrap(model, face.path) if face else model


class _Forward:
    """On the class it is the model's own function, which libraries inspect. On a twin it is the tuned one."""

    def __init__(self, base: Any) -> None:
        self._base = base

    def __get__(self, twin: Any, owner: type | None = None) -> Any:
        if twin is None:
            return self._base.forward
        if (face := _face_if_any(twin)) is None:
            return _plain(twin).forward
        return face.assigned_forward or (face.model.forward if face.wrapper.keeps_original else face.forward)

    def __set__(self, twin: Any, forward: Callable[..., Any]) -> None:
        if face := _face_if_any(twin):  # in the shared state, it would be what the tuned forward calls
            face.assigned_forward = forward
        else:
            vars(twin)["forward"] = forward

    def __delete__(self, twin: Any) -> None:
        if face := _face_if_any(twin):
            face.assigned_forward = None
        else:
            del vars(twin)["forward"]
