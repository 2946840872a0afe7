"""Files that are seen whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from pathlib import Path

AnyPath = str | os.PathLike[str]


def write_atomically(path: Path, text: str) -> None:
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_text(text, encoding="utf-8")
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as folder:
        with (draft := Path(folder, path.name)).open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)
