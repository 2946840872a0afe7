"""The steps from a nest to something callable, for a whole kernel with its preparation. Only the last needs torch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from torch_autosched.lowering.backends.interface import Binary, backend_of
from torch_autosched.lowering.cache import fetch, store
from torch_autosched.lowering.codegen.lowered import Entry, Lowered, Resources
from torch_autosched.lowering.codegen.stages import Stage, stages
from torch_autosched.lowering.ir.nest import Nest


def lower(nest: Nest) -> Lowered:
    """Generate source. Raises LoweringError if the target cannot run this nest."""
    backend, (early, late) = backend_of(nest.target), stages(nest)
    available = nest.program.inputs + (early.outputs if early else ())

    def emitted(stage: Stage, preparation: Lowered | None = None) -> Lowered:
        positions = tuple(map(available.index, stage.inputs))
        return replace(
            backend.emit(nest, stage), preparation=preparation, positions=positions, written=stage.written_inputs
        )

    return emitted(late, emitted(early) if early else None)


def compile_to_cache(lowered: Lowered) -> list[Resources]:
    """Do the slow part of `load`, so that it is quick in any process that shares the cache folder.

    Returns what each launch after the preparation takes, if the compiler says.
    """
    if lowered.preparation:
        compile_to_cache(lowered.preparation)
    return backend_of(lowered.target).compile(lowered)


def binaries(lowered: Lowered) -> list[bytes]:
    """All that compiling it puts into the cache, for a machine that does not share that."""
    return [binary.content() for binary in _files(lowered)]


def is_cached(lowered: Lowered) -> bool:
    return all(binary.path.exists() for binary in _files(lowered))


def install(lowered: Lowered, contents: Sequence[bytes]) -> None:
    """Put the `binaries` from another machine into this one's cache."""
    for binary, content in zip(_files(lowered), contents, strict=True):
        if fetch(binary.path) != content:
            store(binary.path, content)


def for_any_builder(lowered: Lowered) -> Lowered:
    """The kernel, whose `binaries` suit this machine whichever one compiles them."""
    preparation = lowered.preparation and for_any_builder(lowered.preparation)
    return replace(lowered, target=backend_of(lowered.target).for_any_builder(lowered.target), preparation=preparation)


def _files(lowered: Lowered) -> list[Binary]:
    return [binary for part in lowered.parts for binary in backend_of(part.target).binaries(part)]


def make_ready(lowered: Lowered) -> None:
    """Do what its first call would, so that a machine that cannot launch it shows that now."""
    for part in lowered.parts:
        backend_of(part.target).make_ready(part)


def load(lowered: Lowered) -> Entry:
    """One kernel without its preparation, as a function of the addresses of its buffers, followed by its sizes."""
    places = [(position, 0) for position in range(len(lowered.buffers + lowered.sizes))]
    return backend_of(lowered.target).load([(lowered, places)])
