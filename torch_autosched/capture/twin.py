"""A second face on a module: the very same state, but another `forward`."""

from __future__ import annotations

import copy
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

import torch

_SLOT = "_autosched_face"
# A class is freed only by the garbage collector, so these hold nothing of any model.
_subclasses: WeakValueDictionary[type, type] = WeakValueDictionary()


@dataclass
class _Face:
    model: torch.nn.Module
    wrapper: Any
    forward: Callable[..., Any]
    assigned_forward: Callable[..., Any] | None = None  # by a library that wraps it, as for mixed precision


def twin_of(model: torch.nn.Module, wrapper: Any, forward: Callable[..., Any]) -> Any:
    twin: Any = object.__new__(_subclass_of(type(model)))
    object.__setattr__(twin, "__dict__", model.__dict__)
    object.__setattr__(twin, _SLOT, _Face(model, wrapper, forward))
    return twin


def _subclass_of(base: type) -> type:
    if (subclass := _subclasses.get(base)) is None:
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
        for name, member in members.items():  # only now, or an __init_subclass__ would take them for methods to wrap
            setattr(subclass, name, member)
        _subclasses[base] = subclass
    return subclass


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
    return face.wrapper.wrap(model) if face else model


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
