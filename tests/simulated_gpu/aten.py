"""Replaces each of ATen's CUDA kernels with its CPU kernel, on the same memory.

Tensors stay real CUDA tensors from the real caching allocator, so all that lies above the kernels is unchanged.
"""

import warnings
from functools import cached_property, partial
from numbers import Number

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from simulated_gpu import card, timeline
from simulated_gpu.layouts import Layout, layouts_of_results, mapped, tensors_in
from simulated_gpu.operators import GPU_ONLY

# These launch nothing: they allocate, make views or answer from metadata.
_KEPT = (
    *("empty", "resize_", "set_", "view", "as_strided", "_reshape_alias", "unfold", "_efficientzerotensor"),
    *("empty_strided", "view_as_real", "view_as_complex", "record_stream", "is_set_to", "_fused_sdp_choice"),
)
# These have one kernel for all devices, which would call the device's own code directly.
_ALSO_REPLACED = ("aten::copy_", "aten::convolution", "aten::convolution_backward")
_TAKE_CPU_TENSORS = ("copy_", "index", "_index_put_impl_")
_GIVE_NUMBERS = ("_local_scalar_dense", "equal")
_SIZED_BY_VALUES = ("nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive")
_LAID_OUT_UNLIKE_THE_CPUS = ("native_group_norm", "native_batch_norm", "roll")  # but as their meta kernels say
_BYTES_PER_SECOND = 3e12
_CPU = torch.device("cpu")
_registrations = []  # they last as long as their library object


def attach(_torch):
    # Dynamo must not trace these kernels when a compiled function calls an operator.
    skip = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, eval_frame._FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(_Kernel.__call__.__code__, skip)
    _registrations.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        for qualified in {*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), *_ALSO_REPLACED}:
            namespace, _, name = qualified.partition("::")
            if namespace == "aten" and name.partition(".")[0] not in _KEPT:
                library.m.impl(name, "CUDA", _Kernel(name), False)


class _Kernel:
    def __init__(self, name):
        self._name, _, self._overload = name.partition(".")

    @cached_property
    def _operator(self):
        return getattr(getattr(torch.ops.aten, self._name), self._overload or "default")

    def __call__(self, *args, **kwargs):
        schema = self._operator._schema
        tensors = tensors_in((args, kwargs))
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), kwargs.get("device"))
        self._require_one_device(tensors, device)
        if self._waits(tensors):
            torch.cuda.current_stream(device).synchronize()
        if self._name in _GIVE_NUMBERS:
            return _dry_answer() if card.IS_DRY else self._compute(*_on_host((args, kwargs)))

        seconds = timeline.LAUNCH_SECONDS + sum(tensor.nbytes for tensor in tensors) / _BYTES_PER_SECOND
        submit = partial(timeline.submit, seconds=seconds, stream=_current_stream(device))
        if schema.returns and not schema.returns[0].alias_info:
            results = self._into_new_tensors(args, kwargs, device, submit)
            timeline.note_launch(self._name, tensors, tensors_in(results))
            return results
        timeline.note_launch(self._name, tensors, [])

        self._resize_outputs(args, kwargs)
        submit(None if card.IS_DRY else partial(self._compute, *_on_host((args, kwargs))))
        given = dict(zip((argument.name for argument in schema.arguments), args)) | kwargs
        written = [given[a.name] for a in schema.arguments if a.alias_info and a.alias_info.is_write]
        return None if not schema.returns else written[0] if len(schema.returns) == 1 else tuple(written)

    def _compute(self, args, kwargs):
        return GPU_ONLY.get(self._operator, self._overload_for(args))(*args, **kwargs)

    def _overload_for(self, args):
        """A scalar that ATen had wrapped in a tensor arrives here as a number, which takes another overload."""
        pairs = zip(self._operator._schema.arguments, args)
        has_number = any(str(formal.type) == "Tensor" and isinstance(given, Number) for formal, given in pairs)
        return self._operator.overloadpacket if has_number else self._operator

    def _require_one_device(self, tensors, device):
        strangers = [tensor for tensor in tensors if tensor.device != device and (tensor.is_cuda or tensor.dim())]
        if strangers and self._name not in _TAKE_CPU_TENSORS:
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found {device} and {strangers[0].device} "
                f"in {self._operator}"
            )

    def _waits(self, tensors):
        """Whether the real operator waits for the GPU, which it may not do during a capture."""
        crosses = self._name == "copy_" and not all(tensor.is_cuda for tensor in tensors)
        return crosses or self._name in _GIVE_NUMBERS + _SIZED_BY_VALUES

    def _into_new_tensors(self, args, kwargs, device, submit):
        is_known = timeline.computes_now() or self._name in _SIZED_BY_VALUES
        known = self._compute(*_on_host((args, kwargs))) if is_known else None
        is_like_cpu = is_known and self._name not in _LAID_OUT_UNLIKE_THE_CPUS
        layouts = Layout.of_each(known) if is_like_cpu else layouts_of_results(self._overload_for(args), args, kwargs)
        if is_known and not is_like_cpu and isinstance(layouts, tuple):
            layouts = layouts[0], *Layout.of_each(known[1:])  # a norm's statistics are for the CPU's backward kernel
        results = mapped(Layout, lambda layout: layout.allocate(device), layouts)
        if card.IS_DRY:
            submit(None)
            return results
        places, operands = _on_host(results), None if is_known else _on_host((args, kwargs))

        def work():
            for place, value in _paired(places, known if is_known else self._compute(*operands)):
                place.copy_(value)

        submit(work)
        return results

    def _resize_outputs(self, args, kwargs):
        """An operator gives an empty `out=` tensor its shape, which a host view of that tensor would not pass on."""
        names = [argument.name for argument in self._operator._schema.arguments if argument.is_out]
        if all(not isinstance(kwargs[name], Tensor) or kwargs[name].numel() for name in names):
            return
        if timeline.computes_now() or self._name in _SIZED_BY_VALUES:
            trial = {name: torch.empty(0, dtype=kwargs[name].dtype, device=_CPU) for name in names}
            results = self._compute(*_on_host((args, kwargs | trial)))
        else:
            results = layouts_of_results(self._overload_for(args), args, kwargs)
        for name, result in zip(names, results if len(names) > 1 else [results]):
            kwargs[name].resize_(result.shape)


def _dry_answer():
    """Yes lets every check pass, and takes the costlier branches. But `trunc_normal_` draws until it hears no."""
    return not timeline.is_called_from("torch/nn/init.py")


def _current_stream(device):
    return torch._C._cuda_getCurrentRawStream(card.current_card() if device.index is None else device.index)


def _paired(places, values):
    """Each tensor among the results with its value. Either side may lack a result that nobody asked for."""
    if isinstance(places, (list, tuple)):
        return [pair for place, value in zip(places, values) for pair in _paired(place, value)]
    return [(places, values)] if isinstance(places, Tensor) and places.numel() and values is not None else []


def _on_host(arguments):
    """With each CUDA tensor seen as a CPU tensor. Like a kernel's pointer, that does not keep its memory alive."""
    return mapped((Tensor, torch.device, torch.Generator), _host_view, arguments)


def _host_view(value):
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator):
        return None  # random numbers come from the CPU's generator
    if not value.is_cuda:
        return value
    storage = value.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    view = torch.empty(0, dtype=value.dtype, device=_CPU)
    view.set_(memory, value.storage_offset(), value.shape, value.stride())
    view = view.conj() if value.is_conj() else view
    return view._neg_view() if value.is_neg() else view
