"""What the process remembers of its models, for `tas.report` and `tas.export`, has a limit."""

import gc
import json

import pytest
import torch

import torch_autosched as tas
from torch_autosched import api, process_choices
from torch_autosched.session import session


@pytest.fixture(autouse=True)
def _room_for_two_tasks(monkeypatch):
    monkeypatch.setattr(process_choices, "MOST_TASKS", 2)
    fresh = process_choices.ProcessChoices()
    for user in (api, session):
        monkeypatch.setattr(user, "PROCESS_CHOICES", fresh)


def exported(path):
    tas.export(path)
    return sorted(task["name"] for task in json.loads(path.read_text())["tasks"])


@pytest.mark.slow
def test_living_models_are_all_kept_and_only_the_latest_of_the_others(database, tmp_path):
    def tuned(size):
        return tas.optimize(torch.sin, (torch.randn(size),), trials=0, library=False, database=database)

    alive = tuned(2)
    for size in (3, 4, 5):
        tuned(size)
        gc.collect()
    assert exported(tmp_path / "all.json") == ["sin_2", "sin_3", "sin_4", "sin_5"] and not tas.report().notes
    tuned(6)
    with pytest.warns(UserWarning, match="are left out"):
        assert exported(tmp_path / "latest.json") == ["sin_2", "sin_4", "sin_5", "sin_6"]
    assert "are left out" in str(tas.report()) and len(alive.report.tasks) == 1


def test_so_are_only_the_latest_results_of_tune(database, tmp_path):
    for size in (2, 3, 2, 4):
        tas.tune(tas.extract_tasks(torch.sin, (torch.randn(size),)), trials=0, database=database)
    with pytest.warns(UserWarning, match="are left out"):
        assert exported(tmp_path / "latest.json") == ["sin_2", "sin_4"]
