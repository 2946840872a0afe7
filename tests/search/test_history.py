"""The database's indexes and the search's own copy give the same answers."""

import random

from helpers import matmul_task

import torch_autosched as tas
from torch_autosched.search.model import cost_model
from torch_autosched.search.store.trials import GENERATED, TrialsInMemory


def test_both_histories_agree(database):
    rng, task, store, history = random.Random(0), matmul_task(), tas.SqliteDatabase(database), TrialsInMemory()
    for number in range(120):
        source = rng.choice(["search"] * 4 + ["default", "library"])
        code = None if source == "library" else str(rng.randrange(25))
        result = (
            tas.Measurement(rng.random(), 0.0) if rng.random() < 0.7 else tas.Measurement(None, 0.0, f"no {number}")
        )
        record = tas.Record(source, code and "[]", code, result, versions={"n": str(number)})
        store.add(task, record)
        history.add(record)
        since, bar, code = rng.randrange(number + 3), rng.random(), str(rng.randrange(25))
        with store.history(task) as stored:
            ours, theirs = (
                [
                    *(len(h), h.latest(code), h.last_error("default"), h.versions(), h.fastest("library")),
                    *(h.fastest(*GENERATED), h.fastest(*GENERATED, since=since, under_us=bar)),
                ]
                for h in (history, stored)
            )
        assert ours == theirs


def test_choosing_reads_no_more_of_a_larger_database(database):
    task, store = matmul_task(), tas.SqliteDatabase(database)
    store.add(task, tas.Record("search", "[]", "first", tas.Measurement(1.0, 0.0)))

    def steps_after_adding(count):
        with store._transaction(writes=True) as connection:
            insert = "INSERT INTO measurements (task, target, source, trace, fingerprint, time_us, elapsed_s) VALUES "
            rows = ((*task.identity, f"{count} {n}", 2.0 + n) for n in range(count))
            connection.executemany(insert + "(?, ?, 'search', '[]', ?, ?, 0)", rows)
        with store.history(task) as stored:
            steps = []
            stored._connection.set_progress_handler(lambda: steps.append(1), 1)
            assert stored.fastest(*GENERATED).fingerprint == "first" and stored.latest("first")
            assert stored.versions() == {} and not stored.last_error("default") and not stored.fastest("library")
        return len(steps)

    assert steps_after_adding(100) == steps_after_adding(10_000)


def test_the_cost_model_keeps_a_bounded_share_of_a_long_search():
    model = tas.LightGbmModel()
    model.remember("target", (("task", [float(n)], 1.0 + n) for n in range(10_000)))
    state = model._tasks["target"]["task"]
    assert len(state.rows) < 1.1 * cost_model._MOST_FOR_TREES and (min(state.times), state.times[-1]) == (1, 10_000)
