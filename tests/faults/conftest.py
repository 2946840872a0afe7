import pytest
from helpers import matmul_task


@pytest.fixture(scope="module")
def task():
    return matmul_task(48, 64, 80)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"
