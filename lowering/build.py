"""The steps from a nest to something callable, each dispatched on the target. Only the last needs torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from torch_autosched.lowering.backends.cpu import compile as cpu_compile
from torch_autosched.lowering.backends.cpu import emit as cpu_emit
from torch_autosched.lowering.backends.triton import emit as triton_emit
from torch_autosched.lowering.cache import fetch, store
from torch_autosched.lowering.codegen.lowered import Lowered, Places, Resources
from torch_autosched.lowering.codegen.stages import Stage, stages
from torch_autosched.lowering.ir.nest import Nest

# Runs kernels on a list of addresses, which are on the given torch device.
Entry = Callable[[Sequence[int], Any], None]


def lower(nest: Nest) -> Lowered:
    """Generate source. Raises LoweringError if the target cannot run this nest."""
    emit = triton_emit.lower if nest.target.is_triton else cpu_emit.lower
    early, late = stages(nest)
    available = nest.program.inputs + (early.outputs if early else ())

    def emitted(stage: Stage, preparation: Lowered | None = None) -> Lowered:
        return replace(emit(nest, stage), preparation=preparation, positions=tuple(map(available.index, stage.inputs)))

    return emitted(late, emitted(early) if early else None)


def compile_to_cache(lowered: Lowered) -> list[Resources]:
    """Do the slow part of `load`, so that it is quick in any process that shares the cache folder.

    For a GPU, returns what each kernel after the preparation takes.
    """
    if lowered.preparation:
        compile_to_cache(lowered.preparation)
    if lowered.target.kind == "cpu":
        cpu_compile.binary(lowered.source, lowered.target.cpu.compiler_flags)
    elif lowered.target.kind == "cuda":
        from torch_autosched.lowering.backends.triton.compile import compile_launch, resources

        return [resources(compile_launch(lowered, launch)) for launch in lowered.launches]
    return []


def binaries(lowered: Lowered) -> list[bytes]:
    """All that compiling it puts into the cache, for a machine that does not share that."""
    return [binary() for _, binary in _cache_entries(lowered)]


def is_cached(lowered: Lowered) -> bool:
    return all(path.exists() for path, _ in _cache_entries(lowered))


def install(lowered: Lowered, contents: Sequence[bytes]) -> None:
    """Put the `binaries` from another machine into this one's cache."""
    for (path, _), content in zip(_cache_entries(lowered), contents, strict=True):
        if fetch(path) != content:
            store(path, content)


def for_any_builder(lowered: Lowered) -> Lowered:
    """The kernel, whose `binaries` suit this processor whichever one compiles them."""
    if lowered.target.is_triton:
        return lowered
    cpu = replace(lowered.target.cpu, compiler_flags=cpu_compile.spelt_out(lowered.target.cpu.compiler_flags))
    preparation = lowered.preparation and for_any_builder(lowered.preparation)
    return replace(lowered, target=replace(lowered.target, limits=cpu), preparation=preparation)


def _cache_entries(lowered: Lowered) -> Iterator[tuple[Path, Callable[[], bytes]]]:
    for part in lowered.parts:
        if part.target.kind == "cpu":
            key = part.source, part.target.cpu.compiler_flags
            yield cpu_compile.library_path(*key), partial(cpu_compile.binary, *key)
        elif part.target.kind == "cuda":
            from torch_autosched.lowering.backends.triton.compile import Compilation

            yield from ((one.path, one.binary) for one in (Compilation(part, launch) for launch in part.launches))


def make_ready(lowered: Lowered) -> None:
    """Do what its first call would, so that a machine that cannot launch it shows that now."""
    if lowered.target.kind == "cuda":
        from torch_autosched.lowering.backends.triton.launch import load_on_its_gpu

        load_on_its_gpu(lowered)


def load(lowered: Lowered) -> Entry:
    """One kernel without its preparation, as a function of the addresses of its buffers, followed by its sizes."""
    return load_run([(lowered, [(position, 0) for position in range(len(lowered.buffers + lowered.sizes))])])


def load_run(calls: Sequence[tuple[Lowered, Places]]) -> Entry:
    """Kernels of one target, to be run in this order."""
    if calls[0][0].target.kind == "cpu":
        from torch_autosched.lowering.backends.cpu.launch import CpuRun

        return CpuRun(calls)
    if calls[0][0].target.kind == "cuda":
        from torch_autosched.lowering.backends.triton.launch import CudaRun

        return CudaRun(calls)
    from torch_autosched.lowering.backends.triton.interpret import InterpreterEntry

    entries = {lowered: InterpreterEntry(lowered) for lowered in dict.fromkeys(lowered for lowered, _ in calls)}
    steps = [(entries[lowered], places) for lowered, places in calls]

    def run(starts: Sequence[int], device: Any) -> None:
        for entry, places in steps:
            entry([starts[position] + offset for position, offset in places], device)

    return run
