"""CUDA operators that the CPU lacks, or that take other types there. Each gives on the CPU what CUDA's would."""

import torch

from simulated_gpu import attention, card, quantised

aten = torch.ops.aten


def _widened(tensor):
    return None if tensor is None else tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _softmax(operator):
    return lambda x, dim, half_to_float: operator(_widened(x) if half_to_float else x, dim, False)


def _layer_norm(x, shape, weight, bias, eps):
    """On a GPU the statistics of a half type are float32."""
    result, mean, rstd = aten.native_layer_norm(_widened(x), shape, _widened(weight), _widened(bias), eps)
    return result.to(x.dtype), mean, rstd


def _layer_norm_backward(grad, x, shape, mean, rstd, weight, bias, wanted):
    wide = _widened(grad), _widened(x), shape, mean, rstd, _widened(weight), _widened(bias)
    return tuple(None if part is None else part.to(x.dtype) for part in aten.native_layer_norm_backward(*wide, wanted))


def _rms_norm(x, shape, weight, eps):
    wide, dims = _widened(x), list(range(-len(shape), 0))
    rstd = (wide.square().mean(dims, keepdim=True) + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


def _rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    normed, scaled = _widened(x) * rstd, _widened(grad) * (1 if weight is None else weight)
    grad_x = (scaled - normed * (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)) * rstd
    grad_weight = (grad * normed).reshape(-1, *shape).sum(0)
    return tuple(part.to(x.dtype) if is_wanted else None for part, is_wanted in zip((grad_x, grad_weight), wanted))


def _cudnn_batch_norm(x, *rest):
    reserve = x.new_empty(0, dtype=torch.uint8)
    return *aten.native_batch_norm(x, *rest), reserve


def _cudnn_batch_norm_backward(x, grad, weight, running_mean, running_var, mean, rstd, eps, reserve):
    statistics = running_mean, running_var, mean, rstd
    return aten.native_batch_norm_backward(grad, x, weight, *statistics, True, eps, [True] * 3)


def _assert_async(condition, message=""):
    if not condition.item():
        card.sticky_error.value = card.FAILED_ASSERTION


GPU_ONLY = {
    aten._softmax.default: _softmax(aten._softmax),
    aten._log_softmax.default: _softmax(aten._log_softmax),
    aten.native_layer_norm.default: _layer_norm,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten._fused_rms_norm.default: _rms_norm,
    aten._fused_rms_norm_backward.default: _rms_norm_backward,
    aten.cudnn_batch_norm.default: _cudnn_batch_norm,
    aten.cudnn_batch_norm_backward.default: _cudnn_batch_norm_backward,
    aten.histc.default: lambda x, *settings: aten.histc(x.double(), *settings).to(x.dtype),
    aten._assert_async.default: _assert_async,
    aten._assert_async.msg: _assert_async,
    **attention.OPERATORS,
    **quantised.OPERATORS,
}
