"""Running totals, such as cumulative sums."""

from __future__ import annotations

from dataclasses import dataclass
from math import inf

from torch_autosched.lowering.ir.expr import Buffer

# Each way to combine two values, with the value that changes nothing. All are associative.
SCAN_IDENTITIES = {"add": 0, "mul": 1, "logaddexp": -inf}


@dataclass(frozen=True)
class Scan:
    """Each element of `output` is combined with all before it along `dim`, on its way to memory.

    To a schedule the output is a plain one, which nothing reads. So no primitive knows of scans, and lowering refuses
    the loops that would not visit `dim` in order.
    """

    output: Buffer
    dim: int
    combiner: str
