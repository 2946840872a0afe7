"""Every private name of Triton's that the package uses. When a new Triton breaks something, look here first."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import triton
import triton.language as tl
from triton._C.libtriton import get_cache_invalidating_env_vars
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import compiler as nvidia_compiler
from triton.backends.nvidia import driver as nvidia_driver
from triton.compiler import ASTSource, CompiledKernel
from triton.language.extra import libdevice
from triton.runtime import build as triton_build
from triton.runtime import interpreter
from triton.runtime.jit import JITCallable, JITFunction

from torch_autosched.lowering.backends.triton.gpus import Gpu

# Compiling without a GPU


def compile_target(gpu: Gpu) -> Any:
    return GPUTarget(*(("hip", gpu.arch) if gpu.is_amd else ("cuda", gpu.capability)), gpu.warp_size)


def settings_that_change_code() -> list[tuple[str, str]]:
    """Environment variables."""
    return sorted(get_cache_invalidating_env_vars().items())


def compiler_input(function: Callable[..., Any], types: Sequence[str], hints: Mapping[Any, Any]) -> Any:
    """What `triton.compile` takes. `hints` are attributes of the parameters, by their positions."""
    jitted = JITFunction(function)
    return ASTSource(jitted, dict(zip(jitted.arg_names, types, strict=True)), {}, hints)


@contextmanager
def assemblers_log() -> Iterator[io.StringIO]:
    """What ptxas says meanwhile. Triton can only print that, and `sys.stdout` belongs to all threads."""
    log = io.StringIO()
    with triton.knobs.nvidia.scope(), patch.object(nvidia_compiler, "print", log.write, create=True):
        triton.knobs.nvidia.dump_ptxas_log = True
        yield log


def compiled_files(kernel: Any) -> dict[str, str]:
    """The path of each file that the compiler wrote, by its name."""
    return kernel.metadata_group


def kernel_from_files(source: Any, files: Mapping[str, str], name: str) -> Any:
    """Triton's `CompiledKernel`. It reads them all at once."""
    return _LoadedKernel(source, files, name)


class _LoadedKernel(CompiledKernel):
    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        """Triton 3.8 unloads a kernel here. At exit its own modules may be gone, and it would print an exception."""
        if not is_exiting() and hasattr(CompiledKernel, "__del__"):
            super().__del__()


# Launching


class Launcher(NamedTuple):
    """`function` takes the grid's three sizes, a stream, the `leading_arguments`, and then the kernel's own."""

    kernel: Any
    function: Callable[..., None]
    leading_arguments: tuple[Any, ...]


def launcher(kernel: Any) -> Launcher:
    """Loads the kernel on the current device. Triton's hooks for profilers are left out, which CUPTI does not need."""
    function = kernel.run  # only now has it a handle
    return Launcher(kernel, function, (kernel.function, kernel.packed_metadata, None, None, None))


class _Built(Exception):
    pass


def c_modules_of(kernel: Any) -> dict[str, bytes]:
    """The extension modules that Triton compiles to launch it: its driver's, and in 3.6 one for each signature."""
    found = {}

    def note(build: Callable[..., Any], **arguments: Any) -> None:
        found[_module_name(arguments)] = Path(build(**arguments).__file__).read_bytes()
        raise _Built  # or the driver would go on to replace the functions that loaded kernels hold

    with _building_c_modules_by(note):
        for start in (nvidia_driver.CudaUtils, lambda: nvidia_driver.CudaLauncher(kernel.src, kernel.metadata)):
            with suppress(_Built):
                start()
    return found


def with_c_modules(files: Mapping[str, bytes]) -> AbstractContextManager[Any]:
    """Meanwhile Triton takes these, from `c_modules_of`, where it would compile them."""

    def load(build: Callable[..., Any], **arguments: Any) -> Any:
        if (name := _module_name(arguments)) not in files:
            return build(**arguments)
        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, name)).write_bytes(files[name])
            return triton_build._load_module_from_path(arguments["name"], str(path))

    return _building_c_modules_by(load)


def _building_c_modules_by(builder: Callable[..., Any]) -> AbstractContextManager[Any]:
    name = next(
        name for name in ("compile_module_from_file", "compile_module_from_src") if hasattr(nvidia_driver, name)
    )
    return patch.object(nvidia_driver, name, functools.partial(builder, getattr(nvidia_driver, name)))


def _module_name(arguments: Mapping[str, Any]) -> str:
    source = arguments.get("src") or Path(arguments["src_path"]).read_text()
    return hashlib.sha256(source.encode()).hexdigest()[:16] + sysconfig.get_config_var("EXT_SUFFIX")


# Hand-written kernels

InterpretedFunction = interpreter.InterpretedFunction  # what `triton.jit` gives under TRITON_INTERPRET=1
JITTED = JITCallable, InterpretedFunction
_JIT_OPTIONS = ("version", "do_not_specialize", "do_not_specialize_on_alignment", "debug", "noinline")


def options_of(jitted: Any) -> dict[str, Any]:
    """Those that its class makes it again from, with its function."""
    if isinstance(jitted, InterpretedFunction):
        return {}
    options = {name: getattr(jitted, name) for name in _JIT_OPTIONS if hasattr(jitted, name)}
    return options | ({"repr": jitted._repr} if isinstance(jitted, JITFunction) else {})


def compiler_option_names() -> list[str]:
    """What a launch takes beside the kernel's parameters, on any GPU."""
    from triton.backends.amd.compiler import HIPOptions

    return [field.name for kind in (nvidia_compiler.CUDAOptions, HIPOptions) for field in dataclasses.fields(kind)]


def set_source(jitted: Any, source: str) -> None:
    jitted._unsafe_update_src(source)


class Specialisation(NamedTuple):
    """All that a launch would hand to the compiler, but for the kernel."""

    source_type: Any
    signature: Mapping[str, Any]
    constants: Mapping[Any, Any]
    attributes: Mapping[Any, Any]
    target: Any
    options: Mapping[str, Any]

    @staticmethod
    def of(jitted: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Specialisation:
        """These are the first steps of `JITFunction.run`, so that a launch finds the result in Triton's cache."""
        kwargs = {**kwargs, "debug": kwargs.get("debug", jitted.debug) or triton.knobs.runtime.debug}
        kwargs["instrumentation_mode"] = triton.knobs.compilation.instrumentation_mode
        *_, target, backend, binder = jitted.device_caches[triton.runtime.driver.active.get_current_device()]
        options, *described = jitted._pack_args(backend, kwargs, *binder(*args, **kwargs))
        return Specialisation(jitted.ASTSource, *described, target, vars(options))  # type: ignore[call-arg]

    def compiled(self, jitted: Any) -> Any:
        source = self.source_type(jitted, self.signature, self.constants, self.attributes)
        return triton.compile(source, self.target, self.options)


def autotuner_settings(autotuner: Any) -> tuple[Callable[..., Any] | None, bool]:
    """Its own function for timing, if it has one; and whether that comes from the deprecated arguments."""
    is_deprecated = autotuner.num_warmups is not None or autotuner.num_reps is not None or autotuner.use_cuda_graph
    return autotuner._do_bench, is_deprecated


# Interpreting

Handle = interpreter.TensorHandle  # a NumPy array, with the Triton type of its elements
numpy_type = interpreter._get_np_dtype
_builder = interpreter.interpreter_builder


class Repairs(NamedTuple):
    """Each of the first five is called in the place of the interpreter's own, which is its first argument."""

    cast: Callable[..., Any]
    dot: Callable[..., Any]
    binary: Callable[..., Any]
    load: Callable[..., Any]  # then the pointers and the mask
    store: Callable[..., Any]  # then the pointers, the values and the mask
    all_ones: Callable[..., Any]
    assertion: Callable[..., None]  # of a test; also stands for the one piece of assembly, which traps if that fails
    folds: Mapping[str, Callable[..., Any]]  # NumPy's reduction for each of our combining functions, by its name
    libdevice: Mapping[str, Callable[..., Any]]


def interpretable(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


_interpretable_helper = functools.cache(interpretable)


def run_programs(function: Callable[..., Any], grid: Sequence[int], arguments: Sequence[Any]) -> None:
    _builder.set_grid_dim(*grid)
    for program in product(*map(range, grid)):
        _builder.set_grid_idx(*program)
        function(*arguments)


@contextmanager
def interpreting(function: Callable[..., Any], repairs: Repairs) -> Iterator[None]:
    """Meanwhile `triton.language` computes with NumPy, in the whole process."""
    with ExitStack() as undo:
        patches = interpreter._LangPatchScope()
        undo.callback(patches.restore)

        def wrap(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
            patches.set_attr(owner, name, functools.partial(wrapper, getattr(owner, name)))

        # tl.sum and its kin are jitted functions, which refuse to be called outside the compiler.
        patches.set_attr(JITFunction, "__call__", lambda f, *args, **kw: _interpretable_helper(f.fn)(*args, **kw))
        patches.set_attr(
            _builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False, debug=True)
        )
        patches.set_attr(_builder, "create_assert", repairs.assertion)
        patches.set_attr(tl, "inline_asm_elementwise", lambda _, __, args, *___: repairs.assertion(args[0].handle))
        patches.set_attr(interpreter.ReduceOps, "apply_impl", _folding(interpreter.ReduceOps.apply_impl, repairs.folds))
        patches.set_attr(_builder, "get_all_ones_value", repairs.all_ones)
        wrap(interpreter, "_patch_lang_tensor", _patch_tensor)
        wrap(_builder, "cast_impl", repairs.cast)
        patches.set_attr(_builder, "create_fp_to_fp", lambda source, target, _: _builder.cast_impl(source, target))
        wrap(_builder, "create_dot", repairs.dot)
        wrap(_builder, "binary_op", repairs.binary)
        wrap(_builder, "create_masked_load", repairs.load)
        wrap(_builder, "create_masked_store", repairs.store)
        for name, replacement in repairs.libdevice.items():
            patches.set_attr(libdevice, name, replacement)
        for user in (tl.sum.fn, function):  # one reaches the language as tl.core, the other as tl
            undo.callback(interpreter._patch_lang(user).restore)
        yield


def _folding(original: Callable[..., Any], folds: Mapping[str, Callable[..., Any]]) -> Callable[..., Any]:
    """The interpreter would call a combining function that it does not know once for each element."""

    def fold(reduction: Any, operands: Any) -> Any:
        known = folds.get(reduction.combine_fn.__name__)
        return reduction.min_max(operands[0], known) if known else original(reduction, operands)

    return fold


def _patch_tensor(original: Callable[..., None], tensor: Any, patches: Any) -> None:
    """Triton 3.6 takes a loop's bound from an array in a way that NumPy 2.4 refuses."""
    original(tensor, patches)
    patches.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))
