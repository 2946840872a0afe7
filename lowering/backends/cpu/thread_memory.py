"""Where panels lie. A thread's stack may be as small as 128 KiB, so large ones go in memory that the thread keeps."""

from __future__ import annotations

from collections.abc import Iterable

from torch_autosched.lowering.backends.cpu.panels import MAX_PANEL_BYTES
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import ceil_div

FUNCTION = "autosched_thread_memory"
_MOST_STACK_BYTES = 4 << 10  # of one kernel. The compiler may keep a small array in registers.
_CACHE_LINE = 64
_BYTES = 4 * MAX_PANEL_BYTES  # with room for the carries of long sums. Pages that are never written cost nothing.

# A kernel's source holds its own copy, so that it also runs alone. In our process the loader binds all kernels to
# one copy, so that a thread's panels stay in its cache. C's thread-local variables would be simpler, but after a
# library with one is loaded, glibc before 2.39 slows down those of PyTorch.
SOURCE = f"""\
int pthread_once(int *, void (*)(void)), pthread_key_create(unsigned *, void (*)(void *));
int pthread_setspecific(unsigned, const void *);
void *pthread_getspecific(unsigned), *aligned_alloc(unsigned long, unsigned long), free(void *);
static unsigned thread_memory_key;
static void make_thread_memory_key(void) {{ pthread_key_create(&thread_memory_key, free); }}
__attribute__((weak, const)) char *{FUNCTION}(void) {{
    static int once;
    pthread_once(&once, make_thread_memory_key);
    char *memory = pthread_getspecific(thread_memory_key);
    if (!memory) pthread_setspecific(thread_memory_key, memory = aligned_alloc({_CACHE_LINE}, {_BYTES}));
    return memory;
}}
"""


def offsets_in_thread_memory(panels: Iterable[Buffer]) -> dict[Buffer, int]:
    """In bytes, for those of one kernel's panels that do not stay on the stack."""
    offsets, on_stack, end = {}, 0, 0
    for panel in sorted(panels, key=_bytes):
        if on_stack + _bytes(panel) <= _MOST_STACK_BYTES:
            on_stack += _bytes(panel)
        else:
            offsets[panel], end = end, end + _bytes(panel)
    return offsets


def _bytes(panel: Buffer) -> int:
    return ceil_div(panel.span * panel.dtype.bytes, _CACHE_LINE) * _CACHE_LINE
