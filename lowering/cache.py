"""The folder that holds compiled kernels and the default database."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from torch_autosched.lowering.errors import AutoschedError


def cache_folder() -> Path:
    return Path(os.environ.get("TORCH_AUTOSCHED_CACHE") or user_cache_path("torch-autosched")).absolute()


def compiled_bytes() -> int:
    return sum(map(_bytes, _compiled()))


def clear_compiled() -> int:
    """Delete every compiled kernel, and nothing else. Returns their bytes."""
    before = compiled_bytes()
    try:
        for item in _compiled():
            _delete(item)
    except OSError as error:
        raise AutoschedError(f"cannot clear the cache: {error}") from error
    return before


def _compiled() -> list[Path]:
    """A file for each C kernel and a folder for each of Triton's. The user may keep other things near them."""
    folder = cache_folder()
    return [*folder.glob(f"cpu/{'[0-9a-f]' * 32}*.so"), *folder.glob(f"triton/{'[A-Z2-7]' * 52}")]


def _bytes(item: Path) -> int:
    with suppress(FileNotFoundError):  # another process may be clearing it too
        return sum(file.stat().st_size for file in (item.iterdir() if item.is_dir() else [item]))
    return 0


def _delete(item: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(item) if item.is_dir() else item.unlink()
