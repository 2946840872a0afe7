"""The package file: a ZIP archive with a manifest in JSON, and the bytes of weights and of native code."""

from __future__ import annotations

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.files import AnyPath, replacing
from torch_autosched.lowering.ir.target import HOST

FORMAT, FORMAT_VERSION = "torch-autosched package", 1
_MANIFEST = "manifest.json"
_CHUNK_BYTES = 1 << 20  # small enough to be in the cache still when its checksum is taken


class PackageError(AutoschedError):
    """A model cannot be packaged, a package cannot be loaded, or a call is not one that it serves."""


def write(path: AnyPath, manifest: dict[str, Any], files: Mapping[str, bytes | torch.UntypedStorage]) -> None:
    text = json.dumps({"format": FORMAT, "version": FORMAT_VERSION, **manifest}, allow_nan=False)
    try:
        with replacing(Path(path).expanduser()) as file, zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo(_MANIFEST), text, zipfile.ZIP_DEFLATED)
            for name, content in files.items():
                if isinstance(content, bytes):
                    archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
                else:
                    as_bytes = torch.empty(0, dtype=torch.uint8, device=content.device).set_(content)  # type: ignore[call-overload]
                    archive.writestr(zipfile.ZipInfo(name), as_bytes.cpu().numpy().data)
    except OSError as error:
        raise PackageError(f"cannot write {os.fspath(path)}: {error.strerror}") from error


class Archive:
    """Each part is held to its checksum as it is read."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self.manifest: Any = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
        if not isinstance(self.manifest, dict) or self.manifest.get("format") != FORMAT:
            raise PackageError("it is not a package that torch-autosched wrote")
        if (version := self.manifest["version"]) > FORMAT_VERSION:
            raise PackageError(
                f"it has format version {version}, and this release reads up to {FORMAT_VERSION}; "
                "upgrade torch-autosched"
            )

    def content(self, name: str) -> bytes:
        return self._archive.read(name)

    def storage(self, name: str, device: str) -> torch.UntypedStorage:
        memory = torch.empty(self._archive.getinfo(name).file_size, dtype=torch.uint8, device=HOST)
        view, done = memory.numpy().data, 0
        with self._archive.open(name) as file:
            while chunk := file.read(_CHUNK_BYTES):
                view[done : (done := done + len(chunk))] = chunk
        if done < len(view):
            raise zipfile.BadZipFile(f"{name} is cut short")
        return memory.to(device).untyped_storage()


@contextmanager
def opened(path: AnyPath) -> Iterator[Archive]:
    """Whatever goes wrong in the block becomes one line that names the file."""
    try:
        with zipfile.ZipFile(Path(path).expanduser()) as archive:
            yield Archive(archive)
    except (MemoryError, torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:
        line = _cause(error).partition("\n")[0][:500]
        printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in line)
        raise PackageError(f"cannot load {os.fspath(path)}: {printable}") from error


def _cause(error: Exception) -> str:
    if isinstance(error, AutoschedError):
        return str(error)
    if isinstance(error, FileNotFoundError | IsADirectoryError | PermissionError):
        return str(error.strerror)
    if isinstance(error, zipfile.BadZipFile | zlib.error | EOFError):
        return f"it is damaged or truncated, or is not a package ({error})"
    return f"it is damaged ({error!r})"
