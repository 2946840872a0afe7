"""Ctrl-C and kill -9, sent to a real search."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest
from helpers import ROOT
from sabotage import compiler, inserting, wait_until

import torch_autosched as tas
from benchmarks.scale.kills import survive_kills
from benchmarks.scale.local_cluster import marked_processes

SEARCH = """
import signal, torch, torch_autosched as tas
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would inherit "ignore"
tasks = tas.extract_tasks(torch.mm, (torch.randn(48, 80), torch.randn(80, 64)))
tas.tune(tasks, trials=100, library=False, builder=tas.LocalBuilder(2, 3000), runner=tas.LocalRunner(3000))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("hang", "ending"), [("compiler", signal.SIGINT), ("kernel", signal.SIGINT), ("compiler", signal.SIGKILL)]
)
def test_a_search_ends_amid_a_hang_and_leaves_its_trials_and_no_process(task, tmp_path, cache, hang, ending):
    """It would wait for most of an hour if it did not abandon the hung worker."""
    stuck = tmp_path / "stuck"
    hangs = {
        "compiler": f"touch {stuck}; sleep 3000",
        "kernel": inserting(f'{{ int creat(const char *, int); creat("{stuck}", 0600); for (;;); }}'),
    }
    variables = {
        "CC": compiler(tmp_path, {"[89]|1[0-9]": hangs[hang]}),
        "PYTHONPATH": str(ROOT),
        "SEARCH": str(tmp_path),
    }
    search = subprocess.Popen([sys.executable, "-c", SEARCH], env=os.environ | variables, stderr=subprocess.PIPE)
    with search, ExitStack() as afterwards:
        afterwards.callback(search.kill)  # should this test fail, a search that lived on would stall the later ones
        wait_until(stuck.exists)
        assert len(marked_processes("SEARCH", tmp_path)) >= 3
        search.send_signal(ending)
        assert search.wait(60) == -ending
        wait_until(lambda: not marked_processes("SEARCH", tmp_path))
    assert [bool(record.measurement.time_us) for record in tas.SqliteDatabase().records(task)] == [True] * 7


@pytest.mark.slow
def test_random_kills_lose_no_finished_measurement(tmp_path):
    outcome = survive_kills(tmp_path, kills=2, signal_number=signal.SIGKILL)
    assert outcome["finished"] > 3 and outcome["lost"] == outcome["repeated"] == outcome["orphans"] == 0
