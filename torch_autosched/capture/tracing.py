"""The options that decide what a graph is traced into."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch_autosched.ops.antialiasing import antialiasing_decompositions
from torch_autosched.ops.decompositions import decompositions
from torch_autosched.ops.mixed_types import with_eagers_types, with_float32_statistics
from torch_autosched.ops.random_numbers import random_decompositions
from torch_autosched.options import Options


class Tracing(NamedTuple):
    """Models share their traces only if these are equal."""

    exact_random: bool = True
    library: bool = True

    @staticmethod
    def of(options: Options) -> Tracing:
        return Tracing(options.exact_random, options.library)

    def decompositions(self, records_gradients: bool = False) -> dict[Any, Callable[..., Any]]:
        table = with_eagers_types(decompositions()) | ({} if self.exact_random else random_decompositions())
        table |= antialiasing_decompositions(with_run_time_sizes=not self.library)
        return with_float32_statistics(table) if records_gradients else table
