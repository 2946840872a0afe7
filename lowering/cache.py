"""The folder that holds compiled kernels and the default database."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder() -> Path:
    return Path(os.environ.get("TORCH_AUTOSCHED_CACHE") or user_cache_path("torch-autosched")).absolute()
