import shutil

import pytest
from fixture_model import build

import torch_autosched as tas


@pytest.fixture(scope="session")
def _tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    fast = tas.optimize(*build(), trials=8, library=False, database=folder / "tuned.sqlite", verbose=False)
    fast.export(folder / "tuned.json")
    return fast, folder


@pytest.fixture
def tuned(_tuned):
    return _tuned[0]


@pytest.fixture
def kernels(_tuned, tmp_path):
    """A copy of `tuned`'s exported file, next to a copy of its database."""
    shutil.copytree(_tuned[1], tmp_path, dirs_exist_ok=True)
    return tmp_path / "tuned.json"
