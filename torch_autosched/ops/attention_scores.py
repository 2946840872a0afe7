"""What attention's forward and backward passes both work out for one query and one key."""

from __future__ import annotations

import math
from dataclasses import dataclass

from torch_autosched.lowering.errors import DefinitionError
from torch_autosched.lowering.ir.expr import Expr, const
from torch_autosched.lowering.ir.index import Index
from torch_autosched.ops.conditions import below
from torch_autosched.ops.definition import Operand
from torch_autosched.ops.functions import exp, exp2, where
from torch_autosched.ops.random_numbers import bits_at
from torch_autosched.own_operators.attention import score_unit
from torch_autosched.own_operators.random_numbers import least_kept

At = tuple[Index, ...]  # a batch, a head, a query and a key


@dataclass(frozen=True)
class Attention:
    """One call's arguments. Dropout needs a `seed`."""

    query: Operand
    key: Operand
    value: Operand
    mask: Operand | None = None
    seed: Operand | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    given_scale: float | None = None
    has_logsumexp: bool = False  # between its passes. Converting that to another unit would round it.

    def __post_init__(self) -> None:
        if self.dropout_p and self.seed is None:
            raise DefinitionError("its dropout draws PyTorch's numbers; see the option exact_random")

    @property
    def group(self) -> int:
        """How many heads share their keys and values."""
        return self.query.shape[1] // self.key.shape[1]

    @property
    def scale(self) -> float:
        return self.query.shape[-1] ** -0.5 if self.given_scale is None else self.given_scale

    @property
    def unit(self) -> float:
        return 1.0 if self.has_logsumexp else score_unit(self.mask is not None and self.mask.dtype.is_float)

    @property
    def gain(self) -> float:
        """Of the weights that dropout keeps."""
        return 1 / (1 - self.dropout_p)

    def power(self, score: Expr) -> Expr:
        return exp(score) if self.unit == 1 else exp2(score)

    def score(self, product: Expr, at: At) -> Expr:
        scaled = product * (self.scale / self.unit)
        if self.mask is None:
            return scaled
        mask = self.mask.broadcast(at)
        added = mask if mask.dtype.is_float else where(mask, const(0, scaled.dtype), -math.inf)
        return scaled + added.to(scaled.dtype)

    def if_visible(self, at: At, value: Expr, otherwise: float) -> Expr:
        return where(below(at[3] - at[2], 1), value, otherwise) if self.is_causal else value

    def is_kept(self, at: At) -> Expr:
        assert self.seed
        return bits_at(self.seed, (*self.query.shape[:3], self.key.shape[2]), at) >= least_kept(self.dropout_p)
