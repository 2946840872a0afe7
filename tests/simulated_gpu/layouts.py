"""The shapes and strides of an operator's results, for when it is not computed: in a dry run, or during a capture."""

from dataclasses import dataclass

import torch
from torch import Tensor

aten = torch.ops.aten
_known = {}  # since meta kernels are slow, and a large reference repeats the same calls for each slice


def mapped(kinds, function, value):
    """As `tree_map_only` does for an operator's arguments, in a fifth of the time."""
    if isinstance(value, kinds):
        return function(value)
    if isinstance(value, dict):
        return {name: mapped(kinds, function, item) for name, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)([mapped(kinds, function, item) for item in value])
    return value


def tensors_in(value):
    found = []
    mapped(Tensor, found.append, value)
    return found


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @staticmethod
    def of_each(value):
        return mapped(Tensor, lambda tensor: Layout(tuple(tensor.shape), tensor.stride(), tensor.dtype), value)

    def allocate(self, device):
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)


def layouts_of_results(operator, args, kwargs):
    key = operator, repr(Layout.of_each((args, kwargs)))
    if key not in _known:
        args, kwargs = mapped((Tensor, torch.Generator, torch.device), _as_meta, (args, kwargs))
        if operator is aten._weight_int4pack_mm.default:  # its meta kernel takes only fake tensors
            results = args[0].new_empty(len(args[0]), args[3].shape[1])
        else:
            results = operator(*args, **kwargs)
        if operator in (aten.convolution.default, aten.convolution_backward.default):
            results = _as_cudnn_lays_out(results, args)
        _known[key] = Layout.of_each(results)
    return _known[key]


def _as_meta(value):
    if isinstance(value, Tensor):
        return Layout.of_each(value).allocate("meta")
    return torch.device("meta") if isinstance(value, torch.device) else None


def _as_cudnn_lays_out(results, args):
    """Images are channels-last if an operand is, which the meta kernel does not say."""

    def is_image(value):
        return isinstance(value, Tensor) and value.dim() == 4

    if not any(is_image(arg) and torch._prims_common.suggest_memory_format(arg) == torch.channels_last for arg in args):
        return results
    return mapped(Tensor, lambda t: t.contiguous(memory_format=torch.channels_last) if is_image(t) else t, results)
