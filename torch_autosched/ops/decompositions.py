"""Operators that are traced as simpler ones, because fusing those again costs no speed."""

from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from operator import or_
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from torch_autosched.ops.definition import DEFINITIONS
from torch_autosched.ops.index_decompositions import index_decompositions
from torch_autosched.ops.layouts import with_eagers_layouts
from torch_autosched.ops.lists import list_decompositions
from torch_autosched.ops.rejection import rejection, unless_rejected
from torch_autosched.own_operators.integer_product import int8_mm
from torch_autosched.torch_internals import get_decompositions, out_dtype

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's codes for those reductions

_FROM_PYTORCH = [
    "_native_batch_norm_legit",
    "_native_batch_norm_legit_functional",
    "native_batch_norm_backward",
    "cudnn_batch_norm",
    "cudnn_batch_norm_backward",
    "native_group_norm_backward",
    "_fused_rms_norm",
    "_fused_rms_norm_backward",
    "_softmax_backward_data",
    "_log_softmax_backward_data",
    "nll_loss_forward",
    "nll_loss2d_forward",
    "mse_loss",
    "mse_loss_backward",
    "native_dropout_backward",
    "threshold",
    "threshold_backward",
    "gelu_backward",
    "silu_backward",
    "sigmoid_backward",
    "tanh_backward",
    "elu_backward",
    "leaky_relu_backward",
    "hardtanh_backward",
    "hardswish_backward",
    "hardsigmoid_backward",
    "softplus_backward",
    "mish_backward",
    "_prelu_kernel_backward",
    "glu",
    "glu_backward",
    "logsumexp",
    "nan_to_num",
    "log_sigmoid_forward",
    "log_sigmoid_backward",
    "celu",
    "stack",
    "tril",
    "triu",
]
# Given operands of two types, PyTorch's decompositions of these promote them, and its kernels may not.
_LOSSES = [
    "binary_cross_entropy_with_logits",
    "smooth_l1_loss",
    "smooth_l1_loss_backward",
    "huber_loss",
    "huber_loss_backward",
]


def decompositions() -> dict[Any, Callable[..., Any]]:
    """A user's definition of an operator goes before PyTorch's decomposition."""
    table = {operator: rule for operator, rule in _from_pytorch().items() if operator not in DEFINITIONS}
    if hasattr(torch.ops.prims, "fma"):  # Dynamo registers it when it first turns an optimizer's step into one
        table[torch.ops.prims.fma.default] = lambda a, b, c: a * b + c
    return (
        with_eagers_layouts(table)
        | index_decompositions()
        | list_decompositions()
        | {
            aten.isinf.default: partial(_is_infinite, (-torch.inf, torch.inf)),
            aten.isposinf.default: partial(_is_infinite, (torch.inf,)),
            aten.isneginf.default: partial(_is_infinite, (-torch.inf,)),
            out_dtype: _with_a_wider_result,
            aten.cat.default: _cat_without_empty_parts,
            aten._transformer_encoder_layer_fwd.default: _encoder_layer,
            aten.nll_loss_backward.default: _nll_loss_backward,
            aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
            aten.mse_loss.default: _mse_loss,
            aten.hardsigmoid_backward.default: _hardsigmoid_backward,
            aten._adaptive_avg_pool2d.default: _adaptive_avg_pool,
            aten.nll_loss2d_backward.default: _nll_loss_backward,
            aten.convolution_backward.default: _convolution_backward,
        }
    )


@cache
def _from_pytorch() -> dict[Any, Callable[..., Any]]:
    rules = get_decompositions([getattr(aten, name) for name in _FROM_PYTORCH])
    losses = get_decompositions([getattr(aten, name) for name in _LOSSES])
    rules |= {operator: partial(_if_of_one_type, rule) for operator, rule in losses.items()}
    return {operator: partial(unless_rejected, operator, rule) for operator, rule in rules.items()}


def _if_of_one_type(rule: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    types = {given.dtype for given in (*args, *kwargs.values()) if isinstance(given, Tensor)}
    return rule(*args, **kwargs) if len(types) == 1 else NotImplemented


def _is_infinite(infinities: Sequence[float], x: Tensor) -> Any:
    if not x.is_floating_point():
        return NotImplemented if x.is_complex() else torch.zeros_like(x, dtype=torch.bool)
    return reduce(or_, (x == infinity for infinity in infinities))


def _with_a_wider_result(operator: Any, dtype: torch.dtype, *args: Any) -> Any:
    """How torchao asks for an integer product on a GPU."""
    is_integer_product = operator is aten.mm.default and dtype is torch.int32
    return int8_mm(*args) if is_integer_product and all(x.dtype is torch.int8 for x in args) else NotImplemented


def _cat_without_empty_parts(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """An attention cache starts out as an empty tensor."""
    parts = [tensor for tensor in tensors if not statically_known_true(tensor.numel() == 0)]
    if not 0 < len(parts) < len(tensors) or len({tensor.dtype for tensor in tensors}) > 1:
        return NotImplemented
    # An empty part has no other memory format, so the result has none either.
    return aten.cat.default(parts, dim).contiguous()


def _mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """In a half type, eager rounds each square before it adds them up."""
    squares = _from_pytorch()[aten.mse_loss.default](x, target, _NONE)
    if squares is NotImplemented or reduction == _NONE:
        return squares
    return squares.mean() if reduction == _MEAN else squares.sum()


def _smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, *settings: Any) -> Any:
    """PyTorch's decomposition takes the sign of a NaN, which is 0, and so would hide it."""
    result = _from_pytorch()[aten.smooth_l1_loss_backward.default](grad, x, target, *settings)
    return result if result is NotImplemented else result.masked_fill((x - target).isnan(), torch.nan)


def _hardsigmoid_backward(gradient: Tensor, x: Tensor) -> Tensor:
    """Eager's slope is a float32 number, even for float64."""
    if x.dtype is not torch.float64:
        return _from_pytorch()[aten.hardsigmoid_backward.default](gradient, x)
    return torch.where((x > -3) & (x < 3), gradient * float(np.float32(1 / 6)), 0)


def _adaptive_avg_pool(x: Tensor, counts: Sequence[int]) -> Any:
    """Windows that divide the sizes evenly are those of a plain pooling."""
    sizes = x.shape[-len(counts) :]
    if not all(isinstance(n, int) and n for n in (*sizes, *counts)) or any(a % b for a, b in zip(sizes, counts)):
        return NotImplemented
    window, pool = [size // count for size, count in zip(sizes, counts)], {2: F.avg_pool2d, 3: F.avg_pool3d}
    return NotImplemented if rejection(aten.mean.default, (x,), {}) else pool[len(counts)](x, window, window)


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, total: Tensor
) -> Tensor:
    """A comparison with each class, where PyTorch's decomposition would scatter."""
    dim = min(1, x.dim() - 1)  # of the classes
    target, along_classes = target.reshape(*x.shape[:dim], 1, *x.shape[dim + 1 :]), (..., *[None] * (x.dim() - dim - 1))
    is_label = (torch.arange(x.shape[dim], device=x.device)[along_classes] == target) & (target != ignore_index)
    if reduction == _MEAN:
        grad = grad / total
    elif x.dim() > 1:
        grad = grad.reshape(target.shape if grad.dim() else (1, 1))
    return torch.where(is_label, -grad if weight is None else -grad * weight[along_classes], 0)


def _convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    bias_sizes: Any,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    wanted: Sequence[bool],
) -> Any:
    """Three tasks, one for each gradient. The input's is the opposite convolution."""
    is_spelt_out = all(len(given) == x.dim() - 2 for given in (stride, padding, dilation))
    if list(wanted) == [False, True, False] or not is_spelt_out or statically_known_true(grad.numel() == 0):
        return NotImplemented
    settings, grad_input, grad_weight, grad_bias = (stride, padding, dilation), None, None, None
    if wanted[0]:
        dims = zip(x.shape[2:], weight.shape[2:], *settings)
        unreached = [0 if transposed else (size + 2 * p - d * (k - 1) - 1) % s for size, k, s, p, d in dims]
        # Where that depends on a run-time size, the most that it can be is computed, and the excess cut off.
        unreached = [n if isinstance(n, int) else s - 1 for n, s in zip(unreached, stride)]
        grad_input = aten.convolution.default(grad, weight, None, *settings, not transposed, unreached, groups)
        grad_input = grad_input[:, :, *map(slice, x.shape[2:])]
    if wanted[1]:
        rest = (transposed, output_padding, groups, [False, True, False])
        grad_weight = aten.convolution_backward.default(grad, x, weight, bias_sizes, *settings, *rest)[1]
    if wanted[2]:
        grad_bias = grad.sum([0, *range(2, grad.dim())])
    return grad_input, grad_weight, grad_bias


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Any:
    """The single operator that `nn.TransformerEncoderLayer` calls in inference."""
    qkv, projection, (use_gelu, norm_first, eps) = rest[0:2], rest[2:4], rest[4:7]
    first_norm, second_norm, up, down = rest[7:9], rest[9:11], rest[11:13], rest[13:15]
    mask, mask_type = (*rest[15:], None, None)[:2]
    if x.is_nested or x.dim() != 3:
        return NotImplemented
    if mask is not None:  # any value but 0 masks; type 1 is a row of keys for each sequence
        mask = (mask == 0)[:, None, None] if mask_type == 1 else mask == 0

    def attend(x: Tensor) -> Tensor:
        q, k, v = F.linear(x, *qkv).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
        return F.linear(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2), *projection)

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(x, *up)), *down)

    for layer, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + layer(F.layer_norm(x, [width], weight, bias, eps))
        else:
            x = F.layer_norm(x + layer(x), [width], weight, bias, eps)
    return x
