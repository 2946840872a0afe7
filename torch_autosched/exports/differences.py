"""Why an exported file has nothing for a task: how the task differs from the most similar one in it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import Export
from torch_autosched.lowering.backends.registry import BACKENDS
from torch_autosched.lowering.ir.serialize import program_to_json
from torch_autosched.search.task import RANGE_SUFFIX, Task

Json = dict[str, Any]


def why_missing(task: Task, export: Export) -> str:
    ours, found = program_to_json(task.program), []
    for entry in export.entries.values():
        with export.blaming(entry):
            if overlap := len(_operators(entry.name, entry.ops) & _operators(task.name, task.ops)):
                differences = list(_differences(task, ours, entry))
                unshared = len(_operators(entry.name, entry.ops) | _operators(task.name, task.ops)) - overlap
                found.append((unshared, len(differences), _distance(task.name, entry.name), entry.name, differences))
    if not found:
        return f"no task in the file has its operators ({', '.join(task.ops)})"
    *_, name, differences = min(found)
    return f"{'; '.join(differences) or 'its computation differs, as for another constant'} (the nearest is {name})"


def _operators(name: str, ops: Sequence[str]) -> set[str]:
    """Conversions come and go with the dtype."""
    return {word for text in ops or [name] for word in text.split("_") if word[:1].isalpha()} - {"to", "copy"} or {""}


def _distance(name: str, other: str) -> int:
    ends = (text.removesuffix(RANGE_SUFFIX).rpartition("_")[2] for text in (name, other))
    sizes = (set(enumerate(end.split("x")[::-1])) for end in ends)
    return len(set.symmetric_difference(*sizes))


def _differences(task: Task, ours: Json, entry: Entry) -> Iterator[str]:
    theirs = entry.computation

    def differing(what: str, here: object, there: object) -> Iterator[str]:
        if here != there:
            yield f"{what} {here} here and {there} in the file"

    yield from differing("the device is", _device(task.target.kind), _device(entry.kind))
    yield from differing("freeze is", "frozen" in ours, "frozen" in theirs)
    yield from differing("the matmul precision is", ours["precision"], theirs["precision"])
    if len(ours["inputs"]) != len(theirs["inputs"]):
        yield from differing("the number of inputs is", len(ours["inputs"]), len(theirs["inputs"]))
        return
    pairs = list(zip(ours["inputs"], theirs["inputs"]))
    shapes = [(a["name"], _shape(a, ours), _shape(b, theirs)) for a, b in pairs]
    groups = [shapes, *([(a["name"], a[key], b[key]) for a, b in pairs] for key in ("dtype", "strides", "aligned"))]
    for what, group in zip(("shape", "dtype", "strides", "alignment"), groups):
        is_implied = what == "strides" and any(here != there for _, here, there in shapes)
        for name, here, there in [row for row in group if row[1] != row[2] and not is_implied][:1]:
            yield from differing(f"{name} has {what}", here, there)
    yield from differing("the number of outputs is", len(ours["outputs"]), len(theirs["outputs"]))
    if (count := len(task.weights)) != len(entry.weights):
        yield from differing("the number of parameters among its inputs is", count, len(entry.weights))


def _shape(buffer: Json, program: Json) -> str:
    sizes = (f"up to {program['sizes'][n]}" if isinstance(n, str) else str(n) for n in buffer["shape"])
    return f"[{', '.join(sizes)}]"


def _device(kind: str) -> str:
    return BACKENDS[kind].emulator or kind
