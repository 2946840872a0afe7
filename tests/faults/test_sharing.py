"""Tuning beside other things: ranks, threads, data loaders and a notebook."""

import json
import os
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import pairwise

import pytest
import torch
from helpers import ROOT, matmul_task, run_python
from sabotage import compiler, inserting

import torch_autosched as tas
from torch_autosched.lowering.cache import fetch
from torch_autosched.lowering.errors import MachineError
from torch_autosched.search.measure.workers.turns import timing_turn_within, turn
from torch_autosched.search.store.records import Winner
from torch_autosched.search.tuning.trial_log import TrialLog

RANKS = """
import json, os, sys, torch, torch_autosched as tas
from torch_autosched.search.store.records import Verdict

(task,) = tas.extract_tasks(torch.mm, (torch.randn(48, 80), torch.randn(80, 64)))
ranks = []
for rank in range(8):  # forked, to import torch once
    if not (pid := os.fork()):
        (result,) = tas.tune(task, trials=2, seed=rank % 2, library=False, verbose=False)
        for number in range(25):
            tas.SqliteDatabase().set_verdict(f"{rank} {number}", Verdict(1, 2))
        print(json.dumps(result.trials), flush=True)
        sys.exit()
    ranks.append(pid)
assert not any(os.waitpid(pid, 0)[1] for pid in ranks)
"""
LOADER = """
import socket, torch, torch_autosched as tas
from torch.utils.data import DataLoader

socket.setdefaulttimeout(600)
model = torch.nn.Linear(32, 48).eval()
fast = torch.compile(model, backend="autosched", options={"trials": 3, "library": False})
for epoch in range(2):  # its workers are forked before ours start, and then while they live
    for batch in DataLoader(torch.randn(32, 32), batch_size=16, num_workers=2):
        with torch.no_grad():
            torch.testing.assert_close(fast(batch), model(batch))
(result,) = tas.tune(tas.extract_tasks(torch.sin, (batch,)), trials=1, library=False)
print(tas.report().to_dict()["trials"], tas.report().to_dict()["generated_flop_share"], result.time_us > 0)
"""


@pytest.mark.slow
def test_eight_processes_share_a_database_and_a_cache_and_take_turns(task, tmp_path, cache):
    log = tmp_path / "runs"
    noting = (
        "{ int open(const char *, int, ...), close(int), getpid(void), dprintf(int, const char *, ...); "
        f'int file = open("{log}", 02101, 0600); dprintf(file, "%d ", getpid()); close(file); }}'
    )
    cc = compiler(tmp_path, {"*": f"echo -n 'compiler ' >> {log}; {inserting(noting)}"})
    trials = list(map(json.loads, run_python("-c", RANKS, CC=cc, OMP_NUM_THREADS="1").split()))

    with closing(sqlite3.connect(cache / "measurements.sqlite")) as connection:
        counts = "SELECT count(*), count(error), (SELECT count(*) FROM verdicts) FROM measurements"
        assert connection.execute(counts).fetchone() == (sum(trials), 0, 8 * 25) and trials == [2] * 8
    assert all(map(fetch, cache.glob("cpu/*"))) and [path.name for path in cache.glob("drafts/*")] == ["tally"]
    # Each kernel notes its process at each of its thousands of runs. A rank has two trials and its finals.
    runs = log.read_text().split()
    turns = sum(b != "compiler" and a != b for a, b in pairwise(["", *runs]))
    assert len(set(runs)) == 8 + 1 and len(runs) > 1000 and turns <= 8 * 3


def test_the_users_process_does_not_wait_for_ever_for_its_turn():
    with turn(is_timing=True), pytest.raises(MachineError, match="kept the hardware"), timing_turn_within(0.1, []):
        pass
    with timing_turn_within(60, []):
        pass


def test_a_winner_counts_the_trials_of_other_processes(task, database):
    store = tas.SqliteDatabase(database)
    ledger = TrialLog(task, store)
    store.add(task, tas.Record("library", None, None, tas.Measurement(1.0, 0.0)))
    ledger.set_winner(Winner("default", tas.Schedule(task).trace, 1.0, None, None))
    assert store.winner(task).records == 1


def test_threads_tune_at_once(database):
    tasks = [matmul_task(24, 32, depth) for depth in (16, 24, 32)]
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda task: tas.tune(task, trials=3, database=database, verbose=False)[0], tasks))
        fast = threads.submit(tas.optimize, torch.cos, (torch.randn(99),), trials=2, database=database).result()
    assert all(result.trials == 3 and result.generated_us for result in results)
    assert fast.report.to_dict()["tasks"][0]["generated_us"]


@pytest.mark.slow
def test_a_script_with_a_data_loader_and_no_main_guard(tmp_path, cache):
    (script := tmp_path / "train.py").write_text(LOADER)
    assert run_python(script).split() == ["3", "1.0", "True"]


@pytest.mark.slow
def test_a_notebook(tmp_path, cache):
    manager = pytest.importorskip("jupyter_client").KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(env=os.environ | {"PYTHONPATH": str(ROOT), "IPYTHONDIR": str(tmp_path)})
    client, shown = manager.client(), []
    try:
        client.start_channels()
        client.wait_for_ready(120)
        cell = "import torch, torch_autosched as tas\ntas.optimize(torch.cos, (torch.randn(99),), trials=2).report"
        reply = client.execute_interactive(cell, timeout=300, output_hook=lambda message: shown.append(message))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    (page,) = (message["content"]["data"] for message in shown if message["msg_type"] == "execute_result")
    assert "<iframe" in page["text/html"] and "measured on" in page["text/html"]
