"""Build generated C with the system's compiler, into a cache on disk."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from torch_autosched.lowering.cache import cache_folder
from torch_autosched.lowering.errors import CompileError
from torch_autosched.lowering.target import processor

# No -ffast-math, which breaks NaN and infinity. No contraction, which would round a recomputed value
# differently from its first computation: kernels ask for fused multiply-adds where they want them.
# No vectorising of loops that do not ask for it, either: GCC 12 gets some strided ones wrong.
FLAGS = [
    "-std=c11", "-O2", "-shared", "-fPIC", "-fopenmp", "-fwrapv", "-fno-strict-aliasing", "-fno-math-errno",
    "-ffp-contract=off", "-fno-tree-vectorize", "-Wno-psabi", "-pipe",
]  # fmt: skip


def require_compiler() -> tuple[str, ...]:
    """The command in $CC, else the first usual one. GCC comes first, as it shares PyTorch's thread pool."""
    commands = [shlex.split(os.environ["CC"])] if os.environ.get("CC") else [["gcc"], ["cc"], ["clang"]]
    for command in commands:
        if shutil.which(command[0]):
            return tuple(command)
    raise CompileError("the cpu target needs a C compiler: install gcc, or set CC to one that exists")


@cache
def _version(compiler: tuple[str, ...]) -> str:
    return subprocess.run([*compiler, "--version"], input="", capture_output=True, text=True).stdout


def compiler_version() -> str:
    """Such as "gcc 12.2.0". The compiler's own line may name a path."""
    text = _version(require_compiler()).partition("\n")[0]
    return " ".join(["clang" if "clang" in text else "gcc", *re.findall(r"\d+\.\d+\.\d+", text)[-1:]])


def shared_library(source: str, flags: tuple[str, ...] = ()) -> Path:
    compiler = require_compiler()
    command = [*compiler, *FLAGS, *flags]
    # The processor is part of the key, so a cache on a shared disk never hands it another's instructions.
    key = repr((source, command, _version(compiler), processor()))
    path = cache_folder() / "cpu" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as folder:
                built = Path(folder, path.name)
                arguments = [*command, "-x", "c", "-", "-o", str(built), "-lm"]
                result = subprocess.run(arguments, input=source, capture_output=True, text=True)
                if result.returncode:
                    raise CompileError(f"{compiler[0]} failed: {result.stderr.strip()[:2000]}")
                built.replace(path)
        except OSError as error:
            raise CompileError(f"cannot write to the cache ({error}); set TORCH_AUTOSCHED_CACHE") from error
    return path
