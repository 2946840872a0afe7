"""Several kernels from one call of the compiler, which takes as long to start and to link as to compile a small one.

Each kernel gets its own copy of the library, with one byte changed that tells the entry point which kernel to run.
So whatever loads or ships a kernel need not know how it was compiled.
"""

import re
from collections import defaultdict
from collections.abc import Sequence

from torch_autosched.lowering.backends.cpu import thread_memory
from torch_autosched.lowering.backends.cpu.compile import library_path, new_binary
from torch_autosched.lowering.backends.cpu.emit import ENTRY_POINT, KERNEL_OPENING
from torch_autosched.lowering.backends.cpu.hardware import cpu_of
from torch_autosched.lowering.cache import store
from torch_autosched.lowering.codegen.lowered import Lowered
from torch_autosched.lowering.ir.index import ceil_div

_MARK = "the kernel that this copy runs: "
_FIRST_LETTER = ord("a")
_MOST_KERNELS = 6  # each copy holds them all
_BEFORE_A_DEFINITION = re.compile(r"^(?=INLINE |typedef |// )", re.MULTILINE)


def bundles(parts: Sequence[Lowered], builders: int) -> list[list[Lowered]]:
    """Of those that are not in the cache. The longest to compile come first."""
    by_flags = defaultdict[tuple[str, ...], dict[str, Lowered]](dict)
    for part in sorted(parts, key=lambda part: -len(part.source)):
        if not library_path(part.source, flags := cpu_of(part.target).compiler_flags).exists():
            by_flags[flags][part.source] = part
    found: list[list[Lowered]] = []
    for alike in (list(by_source.values()) for by_source in by_flags.values()):
        # Preparations are few and small, and go to whichever builder finishes first.
        count = max(ceil_div(len(alike), _MOST_KERNELS), 1 if found else min(builders, len(alike)))
        shares: list[list[Lowered]] = [[] for _ in range(count)]
        for part in alike:
            min((share for share in shares if len(share) < _MOST_KERNELS), key=_length).append(part)
        found += shares
    return found


def _length(parts: Sequence[Lowered]) -> int:
    return sum(len(part.source) for part in parts)


def compile_bundle(parts: Sequence[Lowered]) -> None:
    """Into the cache. Raises CompileError, and stores none of them, if any does not compile."""
    sources, flags = [part.source for part in parts], cpu_of(parts[0].target).compiler_flags
    before, after = new_binary(_bundled(sources), flags).split(_choice(0))
    for number, source in enumerate(sources):
        store(library_path(source, flags), before + _choice(number) + after)


def _choice(number: int) -> bytes:
    return _MARK.encode() + bytes([_FIRST_LETTER + number])


def _bundled(sources: Sequence[str]) -> str:
    """Each type and helper once, then the kernels under names of their own, and the entry point that picks one."""
    definitions, kernels = dict[str, None](), []
    for number, source in enumerate(sources):
        helpers, opening, rest = source.partition(KERNEL_OPENING)
        if thread_memory.SOURCE in helpers:
            definitions[thread_memory.SOURCE] = None
        parts = _BEFORE_A_DEFINITION.split(helpers.replace(thread_memory.SOURCE, ""))
        definitions |= dict.fromkeys(part.strip() for part in parts)
        renaming = f"#define kernel bundled_kernel_{number}\n#define {ENTRY_POINT} bundled_entry_{number}"
        kernels.append(f"{renaming}\n{opening}{rest}\n#undef kernel\n#undef {ENTRY_POINT}")
    entries = ", ".join(f"(Entry *)bundled_entry_{number}" for number in range(len(sources)))
    picking = f"""
typedef void Entry(void *const *, int, long *);
static Entry *const entries[] = {{{entries}}};
static const volatile char choice[] = "{_choice(0).decode()}";
void {ENTRY_POINT}(void *const *buffers, int threads, long *fault) {{
    entries[choice[{len(_MARK)}] - {_FIRST_LETTER}](buffers, threads, fault);
}}
"""
    return "\n".join([*definitions, *kernels, picking])
