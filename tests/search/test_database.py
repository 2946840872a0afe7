import sqlite3
from contextlib import closing

import pytest
import torch
from helpers import matmul_task
from torch import nn

import torch_autosched as tas
from torch_autosched.search.measure.runner import LocalRunner
from torch_autosched.search.store.schema import FORMAT_VERSION


def test_a_second_run_measures_nothing_and_picks_the_same_kernels(database, monkeypatch):
    def run(trials):
        model = nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96)).eval()
        return tas.optimize(model, (torch.randn(32, 64),), trials=trials, database=database).report.to_dict()

    def choices(report):
        return [(task["name"], task["source"], task["trace"], task["time_us"]) for task in report["tasks"]]

    first = run(10)
    monkeypatch.setattr(LocalRunner, "run", None)
    second = run(0)
    assert (first["trials"], second["trials"]) == (10, 0) and second["reused"] >= 10
    assert choices(first) == choices(second)


def test_a_later_search_does_not_repeat_trials(database):
    task = matmul_task(32, 64, 32)
    results = [tas.tune(task, trials=3, library=False, database=database)[0] for _ in range(2)]
    assert [(result.trials, result.reused) for result in results] == [(3, 0), (3, 3)]
    assert len({record.fingerprint for record in tas.SqliteDatabase(database).records(task)}) == 6


def test_targets_never_mix(database):
    store, tasks = tas.SqliteDatabase(database), [matmul_task(target=target) for target in ("cpu", "interpreter")]
    record = tas.Record("library", None, None, tas.Measurement(5.0, 0.1))
    store.add(tasks[0], record)
    assert tasks[0].key == tasks[1].key
    assert [store.records(task) for task in tasks] == [[record], []]


@pytest.mark.parametrize(
    ("statement", "cause"),
    [(f"PRAGMA user_version = {FORMAT_VERSION + 1}", "upgrade"), ("PRAGMA application_id = 7", "another program's")],
)
def test_a_newer_or_foreign_database_is_refused_and_kept(database, statement, cause):
    tas.SqliteDatabase(database)
    with closing(sqlite3.connect(database)) as connection:
        connection.execute(statement)
    before = database.read_bytes()
    with pytest.raises(tas.DatabaseError, match=cause):
        tas.SqliteDatabase(database)
    assert database.read_bytes() == before


def test_another_kind_of_file_is_refused_and_kept(database):
    database.write_text("my notes\n" * 100)
    with pytest.raises(tas.DatabaseError, match=r"measurements\.sqlite: file is not a database"):
        tas.SqliteDatabase(database)
    assert database.read_text() == "my notes\n" * 100
