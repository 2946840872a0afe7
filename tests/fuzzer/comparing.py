"""Call a program in eager and compiled, and say how the two differ."""

import re
import warnings
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._subclasses import FakeTensorMode
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

import torch_autosched as tas
from torch_autosched.comparing.rounding import Yardstick
from torch_autosched.faults import brief

_STRIDES = "the strides of "
_TRACING = "tracing a graph raised"


class Failure(NamedTuple):
    kind: str  # "values", "structure", "missing error", "crash" or "fallback"
    detail: str


class Outcome(NamedTuple):
    tensors: dict  # results, gradients, and the inputs' memory after the call
    structure: dict


def failure_of(program, target, database):
    """None if every call matches eager's."""
    modes = program.modes
    options = {"target": target, "trials": 0, "freeze": modes.freeze, "library": modes.library, "database": database}
    options["exact_random"] = modes.exact_random

    device = "cuda" if target == "cuda" else "cpu"

    def workload(function):
        """All but the last call, which may then be past its ranges."""
        for call in program.calls[:-1] or program.calls:
            with suppress(RuntimeError, IndexError):
                function(*program.arguments(call, device)[0].values())

    def compiled(function, args):
        if modes.entry == "optimize":
            return tas.optimize(function, args, dynamic=modes.dynamic, **options)
        if modes.entry in ("workload", "package"):
            fast = tas.optimize(function, workload=workload, dynamic=modes.dynamic, **options)
            return _packaged(fast, database.with_name("package")) if modes.entry == "package" else fast
        return torch.compile(function, backend="autosched", dynamic=modes.dynamic, options=options)

    return _first_failure(program, compiled, device)


def _packaged(fast, path):
    """What the package takes must give the tuned model's very results, which are then compared with eager's."""
    try:
        tas.package(fast, path)
    except tas.PackageError:
        return fast
    run = tas.load(path)

    def call(*args):
        try:
            results = run(*args)
        except tas.PackageError:
            return fast(*args)
        with warnings.catch_warnings(record=True) as untraced:  # a package takes any strides, and the model does not
            warnings.simplefilter("always", tas.MissingKernelWarning)
            expected = fast(*args)
        if not untraced:
            torch.testing.assert_close(results, expected, equal_nan=True, rtol=0, atol=0)
        return expected

    return call


def is_pytorchs_too(program, target, failure):
    """Whether PyTorch differs from itself in the same way: when it is traced, or with its plain kernels."""

    def traced(function, _):
        return torch.compile(function, backend="aot_eager", dynamic=program.modes.dynamic)

    def in_eager(settings):
        return _first_failure(program, lambda function, _: function, device, settings)

    device = "cuda" if target == "cuda" else "cpu"
    if failure.detail.partition(": ")[2].startswith(_STRIDES) and _has_the_traced_strides(program, device, failure):
        return True
    kind = "values" if "does not match eager" in failure.detail else failure.kind
    if (theirs := _first_failure(program, traced, device)) and (theirs.kind == kind or _TRACING in failure.detail):
        return True
    theirs = kind == "values" and in_eager(_plain_kernels)
    if theirs and theirs.kind == kind:
        return True
    return kind == "values" and in_eager(_fused_attention) == failure


@contextmanager
def _plain_kernels():
    """oneDNN's gelu of infinity is NaN, and its convolutions' gradients never multiply an infinity by the padding."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(enabled=False):
        yield


def _fused_attention():
    """With any dropout, even the fuzzer's idle one, eager on a CPU does all of attention in float32."""
    fused = F.scaled_dot_product_attention
    return patch.object(F, "scaled_dot_product_attention", lambda *args, dropout_p=0, **rest: fused(*args, **rest))


def convolves_infinities(program):
    """In eager. Winograd's algorithm may make NaNs of them, as the docs say."""

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.overloadpacket in (torch.ops.aten.convolution, torch.ops.aten.conv2d):
                found.extend(operand.isinf().any() for operand in args[:2])
            return operator(*args, **(kwargs or {}))

    found = []
    for call in program.calls:
        _attempt(lambda call=call: _outcome(program, call, "cpu", program.function(), mode=Watching()))
    return any(found)


def _has_the_traced_strides(program, device, failure):
    """Whether fake tensors give the very strides that differ from eager's. Inductor's results have those too."""
    call, name, strides = re.fullmatch(rf"call (\d+): {_STRIDES}(\w+): (.*) for .*", failure.detail).groups()
    args, mode = program.arguments(int(call), device)[0], FakeTensorMode()
    with suppress(RuntimeError), mode, program.modes.entered(device):  # such as a size that depends on data
        results = program.function()(*map(mode.from_tensor, args.values()))
        return str(_strides(results[program.results.index(name)])) == strides
    return False


def _first_failure(program, compiled, device, settings=nullcontext):
    """The compiled side runs inside the `settings`, its backward pass included."""
    torch.compiler.reset()
    eager, weights, fast = program.function(), {}, []

    def tuned(*args):
        if not fast:
            fast.append(compiled(program.function(), args))
        return fast[0](*args)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.simplefilter("error", tas.FallbackWarning)
        for call in program.calls:
            if failure := _compared(program, call, device, eager, tuned, weights, settings):
                return failure._replace(detail=f"call {call}: {failure.detail}")
    return None


def _compared(program, call, device, eager, tuned, weights, settings):
    expected, expected_error = _attempt(lambda: _outcome(program, call, device, eager))
    if isinstance(expected_error, _BackwardError):  # tracing makes writes harmless that eager's backward refuses
        return None
    with settings():
        actual, error = _attempt(lambda: _outcome(program, call, device, tuned, weights))
    if error and "works around a fault" in str(error) and not (expected_error and _TRACING in str(error)):
        return Failure("fallback", str(error)[:600])
    if expected_error:
        is_raised = error and not isinstance(error, _BackwardError)
        return None if is_raised else Failure("missing error", f"eager raises {brief(expected_error)}")
    if error:
        return Failure("crash", brief(error.__cause__ if isinstance(error, _BackwardError) else error))
    yardstick = Yardstick(expected.tensors, lambda mode: _outcome(program, call, device, eager, mode=mode).tensors)
    if difference := yardstick.difference(actual.tensors):
        return Failure("values", difference)
    for name, wanted in expected.structure.items():
        if actual.structure[name] != wanted:
            return Failure("structure", f"{name}: {actual.structure[name]} for {wanted}")
    return None


class _BackwardError(Exception):
    pass


def _attempt(function):
    try:
        return function(), None
    except Exception as error:
        return None, error


def _outcome(program, call, device, function, weights=None, mode=None):
    """`weights` keeps the parameters from call to call."""
    with _disable_current_modes():
        args, memories = program.arguments(call, device)
    if weights is not None:
        _use_lasting_weights(program, args, memories, weights)
    with mode or nullcontext():
        with program.modes.entered(device):
            results = dict(zip(program.results, function(*args.values())))
        gradients = _gradients(results, args)
    structure = {f"{_STRIDES}{name}": _strides(result) for name, result in results.items()}
    structure |= {f"whether {name} requires grad": result.requires_grad for name, result in results.items()}
    structure |= {f"what {name} shares memory with": _aliases(t, args | results) for name, t in results.items()}
    tensors = results | gradients | {f"the memory of {name}": memory for name, memory in memories.items()}
    return Outcome({name: tensor.detach() for name, tensor in tensors.items()}, structure)


def _use_lasting_weights(program, args, memories, weights):
    for name in (given.name for given in program.inputs if given.is_parameter):
        weight, memory = weights.setdefault(name, (args[name], memories[name]))
        if not torch.equal(memory, memories[name]):
            memory.copy_(memories[name])
            torch.autograd.graph.increment_version(weight)
        args[name], memories[name] = weight, memory


def _gradients(results, args):
    ends = [result for result in results.values() if result.requires_grad]
    leaves = {name: arg for name, arg in args.items() if arg.requires_grad}
    if not ends or not leaves:
        return {}
    with _disable_current_modes():
        seeds = [
            (torch.arange(end.numel(), device=end.device).cos() + 0.5).view(end.shape).to(end.dtype) for end in ends
        ]
    try:
        found = torch.autograd.grad(ends, list(leaves.values()), seeds, materialize_grads=True)
    except RuntimeError as error:
        raise _BackwardError(str(error)) from error
    return {f"the gradient of {name}": gradient for name, gradient in zip(leaves, found)}


def _strides(tensor):
    """Those of axes of size 1, and of empty tensors, differ even among PyTorch's own kernels."""
    return [stride for size, stride in zip(tensor.shape, tensor.stride()) if size > 1 and tensor.numel()]


def _aliases(tensor, others):
    """With their distances."""
    return {
        name: tensor.data_ptr() - other.data_ptr()
        for name, other in others.items()
        if tensor.numel()
        and other.numel()
        and other.untyped_storage().data_ptr() == tensor.untyped_storage().data_ptr()
    }
