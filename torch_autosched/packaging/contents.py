"""What all of a package's graphs share, each thing once: weights, kernels, and the steps that frozen values take."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from torch_autosched.comparing.sharing import is_plain
from torch_autosched.exports.entry import Entry
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.runtime.launcher import Launcher
from torch_autosched.packages.kernels import Json, kernel_to_json, plan_to_json
from torch_autosched.packages.values import name_of_function
from torch_autosched.packaging.watching import place_of, refusal
from torch_autosched.torch_internals import storage_id


class Contents:
    """Each method that takes a thing returns the JSON that refers to it."""

    def __init__(self) -> None:
        self.files: dict[str, bytes | torch.UntypedStorage] = {}
        self._storages: dict[int, str] = {}  # the name of each one's file
        self._weights: dict[Hashable, Json] = {}
        self._setup: dict[str, Json] = {}  # by their own text
        self._tasks: dict[Hashable, Json] = {}
        self._kernels: dict[Hashable, Json] = {}

    def to_json(self) -> Json:
        tables: tuple[dict[Any, Json], ...] = self._weights, self._setup, self._tasks, self._kernels
        return {name: list(table.values()) for name, table in zip(("weights", "setup", "tasks", "kernels"), tables)}

    def weight(self, tensor: torch.Tensor) -> Json:
        if not is_plain(tensor) or tensor.is_quantized or tensor.is_meta or tensor.is_conj() or tensor.is_neg():
            raise refusal("one of its weights is not a plain, dense tensor with values")
        file = self._storages.setdefault(storage_id(tensor), f"weights/{len(self._storages)}")
        self.files[file] = tensor.untyped_storage()
        kind = {"file": file, "device": str(tensor.device), "dtype": str(tensor.dtype).removeprefix("torch.")}
        layout = {"offset": tensor.storage_offset(), "shape": list(tensor.shape), "strides": list(tensor.stride())}
        return {"weight": _numbered(self._weights, place_of(tensor), kind | layout)}

    def frozen(self, step: Json) -> Json:
        return {"frozen": _numbered(self._setup, json.dumps(step), step)}

    def add_kernel(self, lowered: Lowered, entry: Entry) -> None:
        """Before any step that launches it. The entry has the trace that it can be rebuilt from."""
        task = _numbered(self._tasks, entry.identity, entry.to_json())
        for number, part in enumerate(lowered.parts):
            if _key_of(part) not in self._kernels:
                native = {name: self._file(code) for name, code in backend_of(part.target).native_code(part).items()}
                self._kernels[_key_of(part)] = kernel_to_json(part) | {"task": task, "part": number, "native": native}

    def step(self, function: Any, args: list[Any], kwargs: Json) -> Json:
        if isinstance(function, Launcher):
            numbers = {key: number for number, key in enumerate(self._kernels)}
            callee = {"plan": plan_to_json(function.plan, lambda part: numbers[_key_of(part)])}
        elif name := name_of_function(function):
            callee = {"function": name}  # type: ignore[dict-item]
        else:
            raise refusal(f"its graph calls {getattr(function, '__name__', function)}, which runs Python")
        return callee | {"args": args, "kwargs": kwargs}

    def _file(self, content: bytes) -> str:
        self.files[name := f"native/{hashlib.sha256(content).hexdigest()[:32]}"] = content
        return name


def _key_of(part: Lowered) -> Hashable:
    return part.source, part.buffers, part.sizes


def _numbered(table: dict[Any, Json], key: Hashable, item: Mapping[str, Any]) -> int:
    table.setdefault(key, dict(item))
    return list(table).index(key)
