"""Cross entropy in training. It saves two numbers for each row, in the place of all the log-probabilities."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx import Node

from torch_autosched.capture.substitutes.calls import Substitute, arguments_of, example, is_plain
from torch_autosched.capture.substitutes.logits import Projection, projection_behind
from torch_autosched.capture.tracing import Tracing
from torch_autosched.lowering.ir.index import ceil_div

MOST_HELD_BYTES = 128 << 20  # of logits. Past this, a linear layer's are made a few rows at a time.
_MOST_PARTS = 3  # each reads the weights, and adds to their gradient
_TILE_ROWS = 128
_ALIGNED_CLASSES = 64


def for_cross_entropy(node: Node, tracing: Tracing) -> Substitute | None:
    names = "input target weight size_average ignore_index reduce reduction label_smoothing"
    given = arguments_of(node, names, ignore_index=-100, reduction="mean")
    logits, labels, ignored, reduction = (given[name] for name in ("input", "target", "ignore_index", "reduction"))
    has_extras = given["label_smoothing"] or any(given[n] is not None for n in ("weight", "size_average", "reduce"))
    if has_extras or not (is_plain(logits, [2]) and is_plain(labels, [1]) and isinstance(ignored, int)):
        return None
    if not example(node).requires_grad or example(labels).dtype is not torch.int64:
        return None
    dtype, projection = example(node).dtype, projection_behind(logits) if reduction != "none" else None
    if projection and projection.bytes > MOST_HELD_BYTES:
        parts = min(_MOST_PARTS, ceil_div(projection.bytes, MOST_HELD_BYTES))
        settings = ignored, reduction, dtype, parts, tracing.library
        return Substitute(_of_a_projection, (*projection.operands, labels, settings), "loss_in_parts")
    return Substitute(_CrossEntropy.apply, (logits, labels, ignored, reduction, dtype))


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _statistics(wide: Tensor) -> tuple[Tensor, Tensor]:
    peak = wide.amax(1, keepdim=True)
    return peak, (wide - peak).exp().sum(1, keepdim=True).log()


def _positions(labels: Tensor, ignored: int) -> Tensor:
    return labels.masked_fill(labels == ignored, 0)


def _row_losses(logits: Tensor, positions: Tensor, is_ignored: Tensor, peak: Tensor, log_total: Tensor) -> Tensor:
    picked = _widened(logits.gather(1, positions[:, None]))
    return (log_total - (picked - peak))[:, 0].masked_fill(is_ignored, 0)  # no view, as the caller may write to it


def _is_label(logits: Tensor, positions: Tensor) -> Tensor:
    return torch.arange(logits.shape[1], dtype=positions.dtype, device=logits.device) == positions[:, None]


def _divisor(labels: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return (labels != ignored).sum().to(wide) if reduction == "mean" else labels.new_ones((), dtype=wide)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
        statistics, divisor = _statistics(_widened(logits)), _divisor(labels, ignored, reduction, dtype)
        ctx.ignored = ignored
        ctx.save_for_backward(logits, labels, divisor, *statistics)
        losses = _row_losses(logits, _positions(labels, ignored), labels == ignored, *statistics)
        return (losses if reduction == "none" else losses.sum() / divisor).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        logits, labels, divisor, peak, log_total = ctx.saved_tensors
        shares = (_widened(logits) - peak - log_total).exp()
        factors = torch.where(labels == ctx.ignored, 0, _widened(grad) / divisor)
        of_logits = torch.where(_is_label(logits, labels), shares - 1, shares) * factors[:, None]
        return of_logits.to(logits.dtype), None, None, None, None


def _of_a_projection(*arguments: Any) -> Tensor:
    *operands, labels, settings = arguments
    return _ProjectedCrossEntropy.apply(*Projection.rows_weight_and_bias(*operands), labels, settings)


class _ProjectedCrossEntropy(torch.autograd.Function):
    """The loss is one number, so all gradients are known up to a factor while a part's logits are at hand.

    That is the idea of Liger Kernel's fused loss.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, settings: Any) -> Tensor:
        ignored, reduction, dtype, parts, library = settings
        classes, divisor = len(weight), _divisor(labels, ignored, reduction, dtype)
        added, heights = _added_classes(weight), _part_heights(rows.shape[0], parts)
        positions, is_ignored = _positions(labels, ignored), labels == ignored
        if added:  # they get logits of -inf, and so no share; and a label of theirs stays out of range
            positions = positions.masked_fill(positions >= classes, classes + added)
            bias = torch.zeros(classes, dtype=weight.dtype, device=weight.device) if bias is None else bias
            bias = F.pad(bias, (0, added), value=-torch.inf)
        if library:  # its products need aligned weights in memory, where ours pad them as they load them
            weight = _with_rows(weight, classes + added)
        share, (wants_rows, wants_weight, wants_bias) = 1 / divisor, ctx.needs_input_grad[:3]
        losses, of_rows, of_weight, of_bias = [], [], None, None
        for part, part_positions, is_part_ignored in zip(*(x.split(heights) for x in (rows, positions, is_ignored))):
            logits = F.linear(part, _with_rows(weight, classes + added), bias)
            part_losses, of_logits = _losses_and_gradient(logits, part_positions, is_part_ignored, share)
            losses.append(part_losses)
            if wants_weight:
                of_weight = of_logits.T @ part if of_weight is None else torch.addmm(of_weight, of_logits.T, part)
            if wants_bias:
                of_bias = _widened(of_logits).sum(0) + (0 if of_bias is None else of_bias)
            if wants_rows:
                of_rows.append(of_logits[:, : len(weight)] @ weight)
        ctx.classes, ctx.dtype = classes, rows.dtype
        ctx.save_for_backward(of_weight, of_bias, *of_rows)
        return (torch.cat(losses).sum() / divisor).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        of_weight, of_bias, *of_rows = ctx.saved_tensors
        units = [torch.cat(of_rows) if of_rows else None]
        units += [None if unit is None else unit[: ctx.classes] for unit in (of_weight, of_bias)]
        return *(None if unit is None else (_widened(unit) * grad).to(ctx.dtype) for unit in units), None, None


def _losses_and_gradient(logits: Tensor, positions: Tensor, is_ignored: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """The label's gradient comes from the loss. So its logit is read early, and the gradient can overwrite them all."""
    peak, log_total = _statistics(wide := _widened(logits))
    losses = _row_losses(logits, positions, is_ignored, peak, log_total)
    is_label = _is_label(logits, positions.int())  # each row reads all the class numbers, so they are kept narrow
    unscaled = torch.where(is_label, (-losses).expm1()[:, None], (wide - peak - log_total).exp())
    return losses, (unscaled * torch.where(is_ignored, 0, share)[:, None]).to(logits.dtype)


def _part_heights(rows: int, parts: int) -> list[int]:
    """Whole tiles, where a part has several. With a run-time size, none shrinks as that grows."""
    if not isinstance(rows, int):
        return [(rows + number) // parts for number in range(parts)]
    height = ceil_div(rows, parts)
    height = ceil_div(height, _TILE_ROWS) * _TILE_ROWS if height > parts * _TILE_ROWS else height
    return [min(height, rows - start) for start in range(0, rows, height)]


def _added_classes(weight: Tensor) -> int:
    """A GPU multiplies rows of an odd length slowly."""
    is_slow = weight.is_cuda and len(weight) * weight.itemsize % 16
    return -len(weight) % _ALIGNED_CLASSES if is_slow else 0


def _with_rows(weight: Tensor, rows: int) -> Tensor:
    return weight if len(weight) == rows else F.pad(weight, (0, 0, 0, rows - len(weight)))
