import pytest
from helpers import matmul_task

from torch_autosched.search.measure.builder import shared_builder
from torch_autosched.search.measure.runner import shared_runner


@pytest.fixture(scope="module")
def task():
    return matmul_task(48, 64, 80)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def new_workers():
    """The shared ones keep the environment that they started in."""

    def forget():
        shared_builder.cache_clear()
        shared_runner.cache_clear()

    forget()
    yield
    forget()
