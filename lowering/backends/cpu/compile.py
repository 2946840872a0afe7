"""Build generated C with the system's compiler, into a cache on disk."""

import ctypes
import os
import re
import shlex
import shutil
import signal
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import count, pairwise
from pathlib import Path

from torch_autosched.lowering.backends.host import processor
from torch_autosched.lowering.cache import (
    cache_folder,
    cache_path,
    draft_folder,
    fetch,
    path_from_any_builder,
    require_room,
    store,
)
from torch_autosched.lowering.errors import CacheError, CompileError, MachineError, MissingCompilerError

# No -ffast-math, which breaks NaN and infinity. No contraction, which would round a recomputed value
# differently from its first computation: kernels ask for fused multiply-adds where they want them.
# No vectorising of loops that do not ask for it, either: GCC 12 gets some strided ones wrong.
FLAGS = [
    "-std=c11", "-O2", "-shared", "-fPIC", "-fopenmp", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno",
    "-ffp-contract=off", "-fno-tree-vectorize", "-Wno-psabi", "-pipe",
]  # fmt: skip
_LEAST_SOURCE = "void nothing(void) {}"
_LONGEST_S, _VERSION_S, _TRIES = 120, 5, 3
_serial_numbers = count(1)
_KILLED = re.compile(r"(Killed|Terminated) signal terminated|signal (9|15) \[|unable to execute command: (Kill|Termin)")


def require_compiler() -> tuple[str, ...]:
    """The command in $CC, else the first usual one. GCC comes first, as it shares PyTorch's thread pool."""
    commands = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["gcc"], ["cc"], ["clang"]]
    for command in commands:
        if shutil.which(command[0]):
            return tuple(command)
    raise MissingCompilerError("the cpu target needs a C compiler: install gcc, or set CC to one that exists")


def _run(command: Sequence[str], source: str = "", **variables: str) -> subprocess.CompletedProcess[str]:
    """A compiler that was killed from outside gets further tries."""
    run = partial(subprocess.run, input=source, capture_output=True, text=True, errors="replace", timeout=_LONGEST_S)
    try:
        for _ in range(_TRIES):
            result = run(command, env={**os.environ, "LC_ALL": "C", **variables})
            if -result.returncode not in (signal.SIGKILL, signal.SIGTERM) and not _KILLED.search(result.stderr):
                break
    except subprocess.TimeoutExpired:
        raise CompileError(f"{command[0]} timed out after {_LONGEST_S} s") from None
    except OSError as error:
        raise MissingCompilerError(f"cannot start the C compiler {command[0]}: {error.strerror}") from error
    return result


@cache
def _version(compiler: tuple[str, ...]) -> str:
    with suppress(subprocess.TimeoutExpired, OSError):  # compiling will show what is wrong
        command = [*compiler, "--version"]
        return subprocess.run(command, input="", capture_output=True, text=True, timeout=_VERSION_S).stdout
    return ""


def compiler_version() -> str:
    """Such as "gcc 12.2.0". The compiler's own line may name a path."""
    text = _version(require_compiler()).partition("\n")[0]
    return " ".join(["clang" if "clang" in text else "gcc", *re.findall(r"\d+\.\d+\.\d+", text)[-1:]])


@cache
def spelt_out(flags: tuple[str, ...]) -> tuple[str, ...]:
    """Flags that ask another processor's compiler for the code that these, such as -march=native, give here."""
    plan = _run([*require_compiler(), *flags, "-###", "-E", "-x", "c", os.devnull]).stderr
    words = shlex.split(next((line for line in plan.splitlines() if "cc1" in line), ""))
    if "-cc1" in words:  # Clang
        pairs = (pair for pair in pairwise(words) if pair[0] in ("-target-cpu", "-target-feature", "-tune-cpu"))
        return tuple(word for option, value in pairs for word in ("-Xclang", option, "-Xclang", value))
    if not words:
        raise MachineError(f"{compiler_version()} does not say what {' '.join(flags)} means on this processor")
    options = (word for word in words if word.startswith("-m") and not word.endswith("=native"))
    return (*options, *(f"--param={value}" for option, value in pairwise(words) if option == "--param"))


def library_path(source: str, flags: tuple[str, ...]) -> Path:
    """On a machine with no compiler, that of whichever one has built it before."""
    # The processor is part of the key, so a cache on a shared disk never hands it another's instructions.
    key = source, FLAGS, flags, processor()
    try:
        compiler = require_compiler()
    except MissingCompilerError:
        if path := path_from_any_builder("cpu", key):
            return path
        raise
    return cache_path("cpu", key, (compiler, _version(compiler)))


def binary(source: str, flags: tuple[str, ...] = ()) -> bytes:
    """A shared library, which is then in the cache."""
    if (content := fetch(path := library_path(source, flags))) is None:
        store(path, content := new_binary(source, flags))
    return content


def new_binary(source: str, flags: tuple[str, ...]) -> bytes:
    with draft_folder() as folder:
        if failure := _failure_to_build(source, flags, library := folder / "kernel.so"):
            if basic := _failure_to_build(_LEAST_SOURCE, flags, folder / "least.so"):
                raise MissingCompilerError(f"the C compiler cannot build even an empty function: {basic}")
            raise CompileError(failure)
        return library.read_bytes()


def _failure_to_build(source: str, flags: tuple[str, ...], library: Path) -> str | None:
    command = [*require_compiler(), *FLAGS, *flags, "-x", "c", "-", "-o", str(library), "-lm"]
    result = _run(command, source, TMPDIR=str(library.parent))
    if "internal compiler error" in result.stderr:  # such a fault lies in an optimisation, and -O1 has fewer
        result = _run([*command, "-O1", "-fno-if-conversion"], source, TMPDIR=str(library.parent))
    require_room(result.stderr)
    if not result.returncode and library.exists():
        return None
    ending = signal.strsignal(-result.returncode) if result.returncode < 0 else "it wrote no library"
    return f"{command[0]} failed: {result.stderr.strip()[:2000] or ending}"


def loaded_library(source: str, flags: tuple[str, ...] = (), mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    for _ in range(_TRIES):
        binary(source, flags)
        try:
            return ctypes.CDLL(str(path := library_path(source, flags)), mode)
        except OSError as error:  # another process may just have trimmed it from the cache
            failure = error
    if os.statvfs(cache_folder()).f_flag & os.ST_NOEXEC:
        raise CacheError(f"{path.parent} is mounted noexec; set TORCH_AUTOSCHED_CACHE to another folder")
    raise CompileError(f"cannot load a compiled kernel: {failure}")


def library_of(content: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    """From memory, since a machine that only serves may have no folder that it can write."""
    with open(os.memfd_create("autosched"), "wb", buffering=0) as file:
        file.write(content)
        # The loader takes a name that it has seen for the same library, and the numbers of files are reused. So each
        # library's path spells out a serial number, in steps that lead nowhere.
        detour = "".join("./" if bit == "1" else "/" for bit in f"{next(_serial_numbers):b}")
        try:
            return ctypes.CDLL(f"/proc/self/fd/{detour}{file.fileno()}", mode)
        except OSError as error:
            raise MachineError(f"cannot load a compiled kernel: {error}") from error
