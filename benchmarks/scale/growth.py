"""Time and memory at the usual size and at ten times it. Each size of a graph or a database gets a fresh process."""

import argparse
import json
import os
import random
import resource
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import torch
from torch import nn

import torch_autosched as tas
from benchmarks.scale.local_cluster import marked_processes
from torch_autosched.lowering.cache import compiled_bytes
from torch_autosched.search.measure.workers.memory_use import resident_bytes
from torch_autosched.search.tuning import scheduler
from torch_autosched.search.tuning.choice import choose
from torch_autosched.session.routing import Router
from torch_autosched.session.session import Session

_NODES_IN_BLOCK, _TASKS = 12, 100


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(64, 64), nn.LayerNorm(64)

    def forward(self, x):
        return self.norm(x + self.linear(x).relu() * 0.5).tanh()


def product(rows, depth, columns):
    return tas.extract_tasks(torch.mm, (torch.randn(rows, depth), torch.randn(depth, columns)))[0]


def graph(nodes):
    ours = []

    def timed(function):
        def call(*args):
            start = time.perf_counter()
            function(*args)
            ours.append(time.perf_counter() - start)

        return call

    Router.add, Session.settle = map(timed, (Router.add, Session.settle))
    tas.optimize(Block().eval(), (x := torch.randn(16, 64),), trials=0)  # imports and compiles
    model, before = nn.Sequential(*(Block() for _ in range(nodes // _NODES_IN_BLOCK))).eval(), _peak_mib()
    ours.clear()
    start = time.perf_counter()
    fast = tas.optimize(model, (x,), trials=0)
    with torch.no_grad():
        result, seconds = fast(x), time.perf_counter() - start
        torch.testing.assert_close(result, model(x), rtol=1e-3, atol=1e-3)
    (compiled,) = fast._autosched_wrapper.session.graphs
    sizes = {"nodes": len(compiled.extraction.module.graph.nodes), "added MiB": _peak_mib() - before}
    return sizes | {"s in all": seconds, "s outside Dynamo and AOTAutograd": sum(ours)}


def database(records):
    """Copies of real trials, with drawn times, spread over a hundred tasks."""
    task, store, rng = product(96, 128, 64), tas.SqliteDatabase(), random.Random(0)
    tas.tune(task, trials=16, library=False, early_stop=False, verbose=False)
    columns = "target, trace, elapsed_s, feature_set, features, versions"
    with closing(sqlite3.connect(store.path)) as connection, connection:
        real = connection.execute(f"SELECT {columns} FROM measurements").fetchall()
        keys = [task.key, *(f"{number:032x}" for number in range(_TASKS - 1))]
        rows = (
            (keys[n // 4 % _TASKS], f"{rng.getrandbits(128):032x}", rng.uniform(1, 99), *rng.choice(real))
            for n in range(records - len(real))
        )
        statement = f"INSERT INTO measurements (source, task, fingerprint, time_us, {columns}) VALUES ('search'"
        connection.executemany(statement + ", ?" * 9 + ")", rows)
    record, before = store.best(task), _peak_mib()
    steps = {
        "open": tas.SqliteDatabase,
        "best record": lambda: store.best(task),
        "choose and replay": lambda: choose(task, store, True),
        "add": lambda: store.add(task, record),
        "warm the cost model": lambda: scheduler._warm_model([tas.TuneContext(task)], store),
    }
    times = {f"ms to {name}": _median_ms(step) for name, step in steps.items()}
    return {"records": records, "file MiB": store.path.stat().st_size >> 20, "added MiB": _peak_mib() - before} | times


def trials(marks):
    """One real search of one task, looked at as it passes each mark."""
    os.environ["TORCH_AUTOSCHED_CACHE_MIB"] = "32"
    start, done, marks = time.perf_counter(), [], sorted(marks)

    def look(task, candidates, results):
        done.extend(result.error for result in results)
        if marks and len(done) >= marks[0]:
            marks.pop(0)
            cache = os.environ["TORCH_AUTOSCHED_CACHE"]
            pids = {os.getpid(), *marked_processes("TORCH_AUTOSCHED_CACHE", cache)}
            maps = [line for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines()]
            workers = sum(map(resident_bytes, pids - {os.getpid()}))
            found = {"trials": len(done), "failed": len(list(filter(None, done))), "s": time.perf_counter() - start}
            found |= {"driver's CPU s": time.thread_time(), "driver MiB": (resident_bytes(os.getpid()) - workers) >> 20}
            found |= {"workers MiB": workers >> 20, "open files": sum(len(os.listdir(f"/proc/{p}/fd")) for p in pids)}
            found |= {"loaded kernels": len({line.split()[5] for line in maps if cache in line})}
            _show(found | {"cache MiB": compiled_bytes() >> 20})

    options = {"library": False, "early_stop": False, "verbose": False, "callbacks": [look]}
    tas.tune(product(192, 320, 256), trials=marks[-1], **options)


def _median_ms(step):
    times = []
    for _ in range(21):
        start = time.perf_counter()
        step()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e3


def _peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def _show(found):
    print(json.dumps({name: round(value, 2) for name, value in found.items()}), flush=True)


def main():
    usual = {"graph": 2_500, "database": 100_000, "trials": 1_000}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=usual)
    parser.add_argument("sizes", nargs="*", type=int, help="default: the usual one, and ten times it")
    settings = parser.parse_args()
    sizes = settings.sizes or [usual[settings.subject], 10 * usual[settings.subject]]
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_AUTOSCHED_CACHE"] = folder
        if settings.subject == "trials":
            trials(sizes)
        elif len(sizes) == 1:
            _show({"graph": graph, "database": database}[settings.subject](sizes[0]))
        else:
            for size in sizes:
                subprocess.run(
                    [sys.executable, "-m", "benchmarks.scale.growth", settings.subject, str(size)], check=True
                )


if __name__ == "__main__":
    main()
