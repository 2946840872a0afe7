"""What a winner is stored under. None of it depends on the process, on a file's path or on a line's number."""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import re
import textwrap
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import triton.language as tl

from torch_autosched.lowering.backends.triton.internals import JITTED

Plain = int | float | str | None


def jitted_in(kernel: Any) -> Any:
    """Under any decorators."""
    while not isinstance(kernel, JITTED):
        kernel = kernel.fn
    return kernel


def is_built_in(jitted: Any) -> bool:
    return str(jitted.fn.__module__).startswith("triton.")


def syntax_of(jitted: Any) -> Any:
    """Without its decorators and its docstring."""
    (function,) = ast.parse(getattr(jitted, "src", None) or textwrap.dedent(inspect.getsource(jitted.fn))).body
    assert isinstance(function, ast.FunctionDef)
    function.decorator_list, function.body = [], function.body[ast.get_docstring(function) is not None :]
    return function


def outer_values(jitted: Any) -> dict[str, Any]:
    """The globals and enclosing variables that it names."""
    function = jitted.fn
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
    names = {node.id for node in ast.walk(syntax_of(jitted)) if isinstance(node, ast.Name)}
    return {name: scope[name] for name in sorted(names - set(function.__code__.co_varnames)) if name in scope}


def whole_source(jitted: Any) -> str:
    """With the functions that it calls and the constants that it reads. Comments and layout are left out."""
    functions, parts = [jitted], []
    for function in functions:
        parts.append(ast.unparse(syntax_of(function)))
        for name, value in _used_by(function):
            if not hasattr(value, "arg_names") and not isinstance(value, JITTED):
                parts.append(f"{name} = {plain(value)}")
            elif not is_built_in(called := jitted_in(value)) and not any(called is known for known in functions):
                functions.append(called)
    return "\n".join(parts)


def _used_by(jitted: Any) -> Iterator[tuple[str, Any]]:
    outer = outer_values(jitted)

    def value_of(node: ast.AST) -> Any:
        if isinstance(node, ast.Attribute):
            owner = value_of(node.value)
            if owner is None:
                return None
            is_users = not isinstance(owner, ModuleType) or owner.__name__.partition(".")[0] != "triton"
            return getattr(owner, node.attr, None) if is_users else None
        return outer.get(node.id) if isinstance(node, ast.Name) else None

    for node in ast.walk(syntax_of(jitted)):
        if (value := value_of(node)) is not None and not isinstance(value, ModuleType):
            yield ast.unparse(node), value
            if isinstance(value, type):  # its methods may be called on an instance
                yield from inspect.getmembers(value, lambda member: isinstance(member, JITTED))


def plain(value: Any) -> Plain:
    """As JSON holds it."""
    if isinstance(value, tl.constexpr):
        return plain(value.value)
    if isinstance(value, JITTED):
        return f"{value.fn.__name__} {digest(whole_source(value))}"
    if hasattr(value, "data_ptr"):
        return f"a tensor of shape {list(value.shape)}"
    if hasattr(value, "item"):  # one of NumPy's numbers
        return plain(value.item())
    if value is None or type(value) in (bool, int, str) or (type(value) is float and abs(value) < float("inf")):
        return value
    if isinstance(value, tuple | list):
        return json.dumps(list(map(plain, value)))
    return getattr(value, "__qualname__", None) or re.sub(r" at 0x[0-9a-f]+", "", str(value))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
