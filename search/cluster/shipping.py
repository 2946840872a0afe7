"""What workers on other machines do with binaries, since they share no cache with the driver."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch_autosched.lowering.build import binaries, install
from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.search.measure.builder import compile_in_turn


def compile_and_return(kernel: Lowered, timeout_s: float) -> tuple[list[Resources], list[bytes]]:
    return compile_in_turn(kernel, timeout_s), binaries(kernel)


def install_and_call(shipment: Sequence[tuple[Lowered, list[bytes]]], function: Callable[..., Any], *args: Any) -> Any:
    for kernel, contents in shipment:
        install(kernel, contents)
    return function(*args)
