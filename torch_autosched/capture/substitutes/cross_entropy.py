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
_MOST_PARTS = 4  # each reads the weights, and adds to their gradient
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
        return Substitute(_of_a_projection, (*projection.operands, labels, (ignored, reduction, dtype, parts)))
    return Substitute(_CrossEntropy.apply, (logits, labels, ignored, reduction, dtype))


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def _statistics(wide: Tensor) -> tuple[Tensor, Tensor]:
    peak = wide.amax(1, keepdim=True)
    return peak, (wide - peak).exp().sum(1, keepdim=True).log()


def _row_losses(logits: Tensor, labels: Tensor, ignored: int, peak: Tensor, log_total: Tensor) -> Tensor:
    labels = labels[:, None]
    picked = _widened(logits.gather(1, labels.masked_fill(labels == ignored, 0)))
    return (log_total - (picked - peak)).masked_fill(labels == ignored, 0)[:, 0]


def _gradient(wide: Tensor, labels: Tensor, ignored: int, peak: Tensor, log_total: Tensor, factor: Tensor) -> Tensor:
    """`factor` is the gradient of each row's loss, or of all."""
    factor = torch.where(labels == ignored, 0, factor)[:, None]
    shares, is_label = (
        (wide - peak - log_total).exp(),
        torch.arange(wide.shape[1], device=wide.device) == labels[:, None],
    )
    return torch.where(is_label, shares - 1, shares) * factor


def _divisor(labels: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
    wide = torch.promote_types(dtype, torch.float32)
    return (labels != ignored).sum().to(wide) if reduction == "mean" else labels.new_ones((), dtype=wide)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, ignored: int, reduction: str, dtype: torch.dtype) -> Tensor:
        statistics, divisor = _statistics(_widened(logits)), _divisor(labels, ignored, reduction, dtype)
        ctx.ignored = ignored
        ctx.save_for_backward(logits, labels, divisor, *statistics)
        losses = _row_losses(logits, labels, ignored, *statistics)
        return (losses if reduction == "none" else losses.sum() / divisor).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        logits, labels, divisor, peak, log_total = ctx.saved_tensors
        of_logits = _gradient(_widened(logits), labels, ctx.ignored, peak, log_total, _widened(grad) / divisor)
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
        ignored, reduction, dtype, parts = settings
        classes, divisor = len(weight), _divisor(labels, ignored, reduction, dtype)
        weight, bias = _with_aligned_classes(weight, bias)
        wants_rows, wants_weight, wants_bias = ctx.needs_input_grad[:3]
        losses, of_rows, of_weight, of_bias = [], [], None, None
        for part, part_labels in zip(rows.chunk(parts), labels.chunk(parts)):
            logits = F.linear(part, weight, bias)
            peak, log_total = _statistics(wide := _widened(logits))
            of_logits = _gradient(wide, part_labels, ignored, peak, log_total, 1 / divisor).to(logits.dtype)
            losses.append(_row_losses(logits[:, :classes], part_labels, ignored, peak, log_total))
            if wants_weight:
                of_weight = of_logits.T @ part if of_weight is None else torch.addmm(of_weight, of_logits.T, part)
            if wants_bias:
                of_bias = _widened(of_logits).sum(0) + (0 if of_bias is None else of_bias)
            if wants_rows:
                of_rows.append(of_logits @ weight)
        ctx.classes, ctx.dtype = classes, rows.dtype
        ctx.save_for_backward(of_weight, of_bias, *of_rows)
        return (torch.cat(losses).sum() / divisor).to(dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:  # type: ignore[override]
        of_weight, of_bias, *of_rows = ctx.saved_tensors
        units = [torch.cat(of_rows) if of_rows else None]
        units += [None if unit is None else unit[: ctx.classes] for unit in (of_weight, of_bias)]
        return *(None if unit is None else (_widened(unit) * grad).to(ctx.dtype) for unit in units), None, None


def _with_aligned_classes(weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """A GPU multiplies rows of an odd length slowly. The added classes get logits of -inf, and so no share."""
    if not weight.is_cuda or len(weight) * weight.itemsize % 16 == 0:
        return weight, bias
    added = -len(weight) % _ALIGNED_CLASSES
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return F.pad(weight, (0, 0, 0, added)), F.pad(bias, (0, added), value=-torch.inf)
