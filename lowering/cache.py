"""The folder that holds compiled kernels and the default database.

A kernel is one file that ends in its own hash, so a damaged one is never run. Any number of processes may share them.
"""

import errno
import hashlib
import math
import os
import shutil
import tempfile
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from torch_autosched.lowering.errors import AutoschedError, CacheError

_SUFFIXES = {"cpu": ".so", "triton": ".zip"}  # of the kernels in each folder
_SEAL_BYTES = 32
_CAP_VARIABLE, _USUAL_CAP_MIB = "TORCH_AUTOSCHED_CACHE_MIB", 2048
_TRIMMED_TO = 0.8  # of the cap, so that the folder is seldom scanned
_BLOCK = 4096
_KEY_DIGITS, _BUILDER_DIGITS = 24, 8  # of a file's name
_ABANDONED_S = 3600


def cache_folder() -> Path:
    return Path(os.environ.get("TORCH_AUTOSCHED_CACHE") or user_cache_path("torch-autosched")).absolute()


def cap_bytes() -> int:
    text = os.environ.get(_CAP_VARIABLE) or str(_USUAL_CAP_MIB)
    if not text.strip().isdecimal() or not int(text):
        raise CacheError(f"{_CAP_VARIABLE} must be a whole number of MiB, 1 or more, not {text!r}")
    return int(text) << 20


def cache_path(kind: str, key: object, builder: object = None) -> Path:
    """Where the kernel belongs that `key` describes, as that `builder` makes it."""
    return cache_folder() / kind / (_digits(key, _KEY_DIGITS) + _digits(builder, _BUILDER_DIGITS) + _SUFFIXES[kind])


def path_from_any_builder(kind: str, key: object) -> Path | None:
    """Of that kernel, if the cache has it at all."""
    pattern = _digits(key, _KEY_DIGITS) + "[0-9a-f]" * _BUILDER_DIGITS + _SUFFIXES[kind]
    return min((cache_folder() / kind).glob(pattern), default=None)


def _digits(key: object, count: int) -> str:
    return hashlib.sha256(repr(("sealed", key)).encode()).hexdigest()[:count]


def fetch(path: Path) -> bytes | None:
    """The kernel, if it is there and whole."""
    try:
        sealed = path.read_bytes()
    except OSError:
        return None
    if _sealed(path, content := sealed[:-_SEAL_BYTES]) != sealed:
        warnings.warn(f"the cached kernel {path} is damaged, so it is compiled again", stacklevel=1)
        return None
    with suppress(OSError):  # a read-only cache still serves
        os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # most mounts do not note each use
    return content


def store(path: Path, content: bytes) -> None:
    with draft_folder() as folder:
        (draft := folder / path.name).write_bytes(sealed := _sealed(path, content))
        _make_room(_blocks(len(sealed)))
        path.parent.mkdir(exist_ok=True)
        draft.replace(path)


@contextmanager
def draft_folder() -> Iterator[Path]:
    """A private folder in the cache. An `OSError` in the block is the cache's fault."""
    drafts = cache_folder() / "drafts"
    try:
        drafts.mkdir(parents=True, exist_ok=True)
        for other in drafts.glob("kernel-*"):
            with suppress(FileNotFoundError):
                if time.time() - other.stat().st_mtime > _ABANDONED_S:  # by a process that was killed
                    shutil.rmtree(other, ignore_errors=True)
        with tempfile.TemporaryDirectory(prefix="kernel-", dir=drafts, ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise CacheError(
            f"cannot write to the cache folder {cache_folder()}: {error.strerror}; "
            "set TORCH_AUTOSCHED_CACHE to a writable folder that has room"
        ) from error


def require_room(messages: str) -> None:
    """Raise, inside `draft_folder`, if a compiler's messages say that the disk is full."""
    for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        if os.strerror(code) in messages:
            raise OSError(code, os.strerror(code))


def compiled_bytes() -> int:
    return sum(status.st_size for _, status in _compiled())


def clear_compiled() -> int:
    """Delete every compiled kernel, and nothing else. Returns their bytes."""
    before = compiled_bytes()
    try:
        _trim(0)
    except OSError as error:
        raise AutoschedError(f"cannot clear the cache: {error}") from error
    return before


def _sealed(path: Path, content: bytes) -> bytes:
    return content + hashlib.sha256(path.name.encode() + content).digest()


def _make_room(blocks: int) -> None:
    """The tally has a byte for each block in use, as appending needs no lock."""
    cap = cap_bytes() // _BLOCK
    with (cache_folder() / "drafts" / "tally").open("ab") as tally:
        if not tally.tell() or tally.tell() + blocks > cap:
            tally.truncate(_trim(int(_TRIMMED_TO * cap) - blocks))
        tally.write(bytes(blocks))


def _trim(most_blocks: int) -> int:
    """Delete the kernels that were used longest ago. Returns the blocks that remain."""
    kernels = sorted(_compiled(), key=lambda kernel: -kernel[1].st_atime)
    used = sum(_blocks(status.st_size) for _, status in kernels)
    while kernels and used > most_blocks:
        path, status = kernels.pop()
        path.unlink(missing_ok=True)
        used -= _blocks(status.st_size)
    return used


def _blocks(size: int) -> int:
    return max(1, math.ceil(size / _BLOCK))


def _compiled() -> Iterator[tuple[Path, os.stat_result]]:
    """The user may keep other things near them."""
    for kind, suffix in _SUFFIXES.items():
        for path in cache_folder().glob(f"{kind}/{'[0-9a-f]' * (_KEY_DIGITS + _BUILDER_DIGITS)}{suffix}"):
            with suppress(FileNotFoundError):  # another process may be trimming too
                yield path, path.stat()
