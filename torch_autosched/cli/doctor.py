"""`doctor`: what this machine has, and whether it can build a kernel."""

from __future__ import annotations

import platform
from argparse import Namespace
from importlib import metadata
from typing import Any

from torch_autosched import __version__
from torch_autosched.cli.outcome import Outcome
from torch_autosched.lowering.backends.diagnosis import diagnose
from torch_autosched.lowering.cache import cache_folder, clear_compiled, compiled_bytes
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.search.store.sqlite import SqliteDatabase, default_database_path

_PACKAGES = ("torch", "triton", "lightgbm", "numpy", "transformers", "ray")


def doctor(settings: Namespace) -> Outcome:
    (cpu, gpus, compiler, problems), database = diagnose(), default_database_path()
    versions = {"torch-autosched": __version__, "python": platform.python_version()}
    versions |= {name: next((found.version for found in metadata.distributions(name=name)), "") for name in _PACKAGES}
    try:
        _ = database.exists() and SqliteDatabase(database)
    except AutoschedError as error:
        problems.append(str(error))
    cleared = clear_compiled() if settings.clear_cache else 0
    cache: dict[str, Any] = {
        "folder": str(cache_folder()),
        "compiled_bytes": compiled_bytes(),
        "cleared_bytes": cleared,
    }
    cache |= {"database": str(database), "database_bytes": database.stat().st_size if database.exists() else 0}

    rows = [(name, version or "not installed") for name, version in versions.items()]
    rows += [
        ("cpu", cpu),
        *(("gpu", gpu) for gpu in gpus or ["none"]),
        ("compiler", compiler or "none"),
    ]
    advice = f"after clearing {_size(cleared)}" if settings.clear_cache else "which --clear-cache deletes"
    rows.append(("cache", f"{cache_folder()}: {_size(cache['compiled_bytes'])} of compiled kernels, {advice}"))
    rows.append(("database", f"{database}: {_size(cache['database_bytes'])}"))
    data: dict[str, Any] = {
        "versions": {name: version or None for name, version in versions.items()},
        "cpu": cpu,
    }
    data |= {"gpus": gpus, "compiler": compiler, "cache": cache, "problems": problems}
    return Outcome("\n".join(f"{name:17}{text}" for name, text in rows), data, "; ".join(problems) or None)


def _size(count: int) -> str:
    return f"{count / (1 << 20):,.1f} MiB"
