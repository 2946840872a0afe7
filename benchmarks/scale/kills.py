"""End one search again and again at random moments, and count what that costs."""

import argparse
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from benchmarks.scale.local_cluster import marked_processes

# A trial is finished once the search has gone on from it. Until then it is measured, and being written.
SEARCH = """
import os, sys, torch, torch_autosched as tas

class Telling(tas.SqliteDatabase):
    def add(self, task, record):
        print("measured", record.fingerprint, flush=True)
        super().add(task, record)
        print("finished", record.fingerprint, flush=True)

tasks = tas.extract_tasks(torch.mm, (torch.randn(192, 320), torch.randn(320, 256)))
print("starting", flush=True)
tas.tune(tasks, trials=10**6, seed=int(sys.argv[1]), library=False, early_stop=False, database=Telling(), verbose=False)
"""
_MOMENTS = [("measured", 0.004), ("finished", 1.5), ("starting", 4.0)]  # up to so many seconds after such a line


def survive_kills(folder, kills, signal_number):
    rng, lines, orphans, stopping_s = random.Random(0), [], 0, []
    variables = {"TORCH_AUTOSCHED_CACHE": str(folder), "PYTHONPATH": str(Path(__file__).parents[2])}
    stored, lost = [], set()
    for number in range(kills):
        word, longest_s = _MOMENTS[number % len(_MOMENTS)]
        command = [sys.executable, "-c", SEARCH, str(number)]
        with subprocess.Popen(
            command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
        ) as search:
            for _ in range(1 if word == "starting" else rng.randint(3, 6)):
                while not (lines.append(line := next(search.stdout)) or line.startswith(word)):
                    pass
            time.sleep(rng.uniform(0, longest_s))
            sent = time.monotonic()
            search.send_signal(signal_number)
            search.wait()
            stopping_s.append(time.monotonic() - sent)
            while (left := _workers(folder)) and time.monotonic() < sent + 30:
                time.sleep(0.05)
            orphans += len(left)
            lines += search.stdout
        stored = _stored(folder / "measurements.sqlite")
        lost |= _told(lines, "finished") - set(stored)
    return {
        "finished": len(_told(lines, "finished")),
        "lost": len(lost),
        "cut off while being written": sum(line.startswith("measured") - line.startswith("finished") for line in lines),
        "repeated": len(stored) - len(set(stored)),
        "orphans": orphans,
        "longest stop in seconds": round(max(stopping_s), 2),
    }


def _workers(folder):
    return [pid for pid in marked_processes("TORCH_AUTOSCHED_CACHE", folder) if pid != os.getpid()]


def _told(lines, word):
    return {line.split()[1] for line in lines if line.startswith(word) and line.endswith("\n")}


def _stored(path):
    with closing(sqlite3.connect(path)) as connection:
        assert connection.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        is_begun = connection.execute("SELECT count(*) FROM sqlite_master").fetchone()[0]
        return [code for (code,) in connection.execute("SELECT fingerprint FROM measurements")] if is_begun else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--signal", choices=("SIGKILL", "SIGINT"), default="SIGKILL")
    settings = parser.parse_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job's children would inherit "ignore"
    with tempfile.TemporaryDirectory() as folder:
        for name, value in survive_kills(Path(folder), settings.kills, signal.Signals[settings.signal]).items():
            print(f"{name}: {value}")


if __name__ == "__main__":
    main()
