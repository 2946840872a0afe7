import pytest

from torch_autosched.autotuning import autotuner
from torch_autosched.process_choices import PROCESS_CHOICES


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch, database):
    monkeypatch.setattr(autotuner, "_defaults", {"database": database})
    monkeypatch.setattr("triton.runtime.Autotuner.run", autotuner._TritonsAutotuner.run)
    for name, value in vars(type(PROCESS_CHOICES)()).items():
        monkeypatch.setattr(PROCESS_CHOICES, name, value)
