"""Attention for training, whose dropout follows from a seed, and whose saved statistics have one plain layout.

A row's weights are `exp(score - peak - log_total)`. The two statistics stay apart, as a mask of the lowest float would
leave nothing of the second in their sum. The peak is counted in `score_unit`s, as kernels count their scores, so that
the backward pass takes from the highest score exactly that score.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_autosched.own_operators.library import register
from torch_autosched.own_operators.random_numbers import bits_at, least_kept

_PANEL_SCORES = 1 << 22  # that are held at once
_ARGUMENTS = "Tensor query, Tensor key, Tensor value, Tensor? mask, Tensor? seed, float p, bool is_causal, float? scale"
Results = tuple[Tensor, Tensor, Tensor]


def score_unit(mask_is_added: bool) -> float:
    """In base 2 the exponential saves a multiplication, but a mask of the lowest float overflows."""
    return 1.0 if mask_is_added else math.log(2)


class _Scores:
    """One call's operands, in the type of its arithmetic and with keys and values for each head."""

    def __init__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        seed: Tensor | None,
        p: float,
        is_causal: bool,
        scale: float | None,
    ) -> None:
        wide, group = _arithmetic(query), query.shape[1] // key.shape[1]
        self.query = query.to(wide)
        self.key, self.value = (x.to(wide).repeat_interleave(group, 1) for x in (key, value))
        self.scale = query.shape[-1] ** -0.5 if scale is None else scale
        self._shape = (*query.shape[:3], key.shape[2])
        self.unit = score_unit(mask is not None and mask.is_floating_point())
        if mask is not None and mask.dtype is torch.bool:
            mask = torch.where(mask, 0.0, -math.inf)
        self._mask = None if mask is None else mask.expand(self._shape)
        self._seed, self._p, self._is_causal = seed, p, is_causal

    def panels(self) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """Some rows, their scores, and the factors that dropout gives their weights."""
        batch, heads, length, keys = self._shape
        height, columns = max(1, _PANEL_SCORES // (batch * heads * keys)), torch.arange(keys, device=self.key.device)
        row_numbers = torch.arange(batch * heads * length, device=self.key.device).view(batch, heads, length, 1)
        for rows in (slice(start, start + height) for start in range(0, length, height)):
            scores = self.query[:, :, rows] @ self.key.mT * (self.scale / self.unit)
            if self._mask is not None:
                scores += self._mask[:, :, rows]
            if self._is_causal:
                scores.masked_fill_(columns > row_numbers[0, 0, rows], -math.inf)
            if self._seed is None:
                yield rows, scores, 1.0
            else:
                is_kept = bits_at(row_numbers[:, :, rows] * keys + columns, self._seed) >= least_kept(self._p)
                yield rows, scores, is_kept.to(scores.dtype) / (1 - self._p)


def _arithmetic(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _heads_side_by_side(like: Tensor, width: int) -> Tensor:
    """As the projections before and after attention have them."""
    batch, heads, length, _ = like.shape
    return like.new_empty(batch, length, heads, width).transpose(1, 2)


def _empty_results(query: Tensor, key: Tensor, value: Tensor, *settings: object) -> Results:
    peak = query.new_empty(query.shape[:3], dtype=_arithmetic(query))
    return _heads_side_by_side(query, value.shape[-1]), peak, torch.empty_like(peak)


def _forward(*arguments: Tensor) -> Results:
    call, (output, peak, log_total) = _Scores(*arguments), _empty_results(*arguments)  # type: ignore[arg-type]
    for rows, scores, factors in call.panels():
        highest = scores.amax(-1, keepdim=True)
        highest.masked_fill_(highest == -math.inf, 0)  # a row whose keys are all masked gives zeros
        weights = ((scores - highest) * call.unit).exp()
        total = weights.sum(-1, keepdim=True)
        total.masked_fill_(total == 0, 1)
        output[:, :, rows] = (weights * factors) @ call.value / total
        peak[:, :, rows], log_total[:, :, rows] = highest[..., 0], total[..., 0].log()
    return output, peak, log_total


def _empty_gradients(grad: Tensor, output: Tensor, peak: Tensor, log_total: Tensor, *arguments: Tensor) -> Results:
    query, key, value = (_heads_side_by_side(x, x.shape[-1]) for x in arguments[:3])
    return query, key, value


def _backward(grad: Tensor, output: Tensor, peak: Tensor, log_total: Tensor, *arguments: Tensor) -> Results:
    call, results = _Scores(*arguments), _empty_gradients(grad, output, peak, log_total, *arguments)  # type: ignore[arg-type]
    grad = grad.to(peak.dtype)
    of_keys, of_values = torch.zeros_like(call.key), torch.zeros_like(call.value)
    along_output = (grad * output).sum(-1, keepdim=True)
    for rows, scores, factors in call.panels():
        weights = ((scores - peak[:, :, rows, None]) * call.unit - log_total[:, :, rows, None]).exp()
        of_scores = weights * (grad[:, :, rows] @ call.value.mT * factors - along_output[:, :, rows]) * call.scale
        results[0][:, :, rows] = of_scores @ call.key
        of_keys += of_scores.mT @ call.query[:, :, rows]
        of_values += (weights * factors).mT @ grad[:, :, rows]
    for result, by_head in zip(results[1:], (of_keys, of_values)):
        result.copy_(by_head.unflatten(1, (result.shape[1], -1)).sum(2))
    return results


forward = register(f"scaled_dot_product_training({_ARGUMENTS}) -> (Tensor, Tensor, Tensor)", _forward, _empty_results)
backward = register(
    "scaled_dot_product_training_backward"
    f"(Tensor grad, Tensor output, Tensor peak, Tensor log_total, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    _backward,
    _empty_gradients,
)
