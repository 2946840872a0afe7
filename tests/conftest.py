import gc
import os
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import allow_tf32_convolutions

from torch_autosched.lowering.backends.triton.compile import compile_launch
from torch_autosched.lowering.backends.triton.interpret import InterpreterEntry
from torch_autosched.lowering.runtime.launcher import Launcher
from torch_autosched.session.checking import check_model


def pytest_configure():
    os.environ["PYTHONWARNINGS"] = "error:torch-autosched works around a fault"  # in the scripts that tests start too
    gc.set_threshold(50_000, 10, 10)  # scanning all of torch's objects took a tenth of the tests' time


def pytest_addoption(parser):
    parser.addoption("--sequences", type=int, default=36, help="random schedules to run on each target")
    parser.addoption("--all-samples", action="store_true", help="run the OpInfo samples of every operator")
    parser.addoption(
        "--all-layers", action="store_true", help="run whole models and more of them where Triton is interpreted"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no GPU; `make test-gpu` runs this on the simulated one")


@pytest.fixture(autouse=True)
def _leave_a_lost_gpu_context(request):
    """After an illegal access every later test in the process would fail, so xdist is made to start another."""
    yield
    if request.node.get_closest_marker("gpu") and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["TORCH_AUTOSCHED_CACHE"] = str(cache := tmp_path_factory.mktemp("cache"))
    # The interpreter's tests and the GPU's compile the same Triton kernels, which are keyed by all that goes into them.
    (compiled := Path(tempfile.gettempdir(), f"torch-autosched-tests-{os.getuid()}")).mkdir(0o700, exist_ok=True)
    (cache / "triton").symlink_to(compiled)
    os.environ["TMPDIR"] = tempfile.tempdir = str(tmp_path_factory.mktemp("tmp"))  # or test processes would take turns


@pytest.fixture(autouse=True)
def _repeatable():
    torch.manual_seed(0)
    torch.compiler.reset()
    allow_tf32_convolutions(False)  # or a real GPU's float32 convolutions would have three digits


@pytest.fixture(autouse=True)
def _compile_what_is_interpreted(monkeypatch):
    """The interpreter accepts code that the compiler rejects, so each of its kernels is compiled too."""
    original = InterpreterEntry.__init__

    def compile_then_load(self, lowered):
        for launch in lowered.launches:
            assert compile_launch(lowered, launch).asm["cubin"]
        original(self, lowered)

    monkeypatch.setattr(InterpreterEntry, "__init__", compile_then_load)


@pytest.fixture
def launches(monkeypatch):
    """Gains an entry each time that generated kernels run in this process, except when `optimize` checks a model."""
    log, original = [], Launcher.__call__

    def logged(self, *tensors, **sizes):
        log.append(self)
        return original(self, *tensors, **sizes)

    def unlogged(*args, **kwargs):
        count = len(log)
        try:
            return check_model(*args, **kwargs)
        finally:
            del log[count:]

    monkeypatch.setattr(Launcher, "__call__", logged)
    for module in ("session.flows", "workloads.preparing"):
        monkeypatch.setattr(f"torch_autosched.{module}.check_model", unlogged)
    return log


@pytest.fixture
def database(tmp_path):
    return tmp_path / "measurements.sqlite"


# The simulated GPU runs the same kernels in the same interpreter, so the quick tests need only one of the two.
@pytest.fixture(
    params=["cpu", pytest.param("interpreter", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def target(request):
    return request.param
