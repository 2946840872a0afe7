"""The CPU suite's frozen models, tuned by this checkout and by another, and timed in turns."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

from benchmarks.cpu.rivals import SPIN_S
from benchmarks.cpu.workloads import GROUPS

# It runs in either checkout, with that one's suite. For each line that it reads, it prints the seconds of a turn.
_SERVER = """
import sys
try:
    from benchmarks.cpu import rivals as cpu_rivals
except ImportError:  # a checkout whose benchmarks are all in one folder
    from benchmarks import cpu_rivals
if sys.argv[1] not in cpu_rivals.GROUPS["frozen"]:
    print("missing", flush=True)
    sys.exit()
cpu_rivals._prepare(cpu_rivals.OURS, "frozen", sys.argv[1], {"budget_s": float(sys.argv[2])}, sys.argv[3])
print("ready", flush=True)
for _ in sys.stdin:
    print(cpu_rivals._turn(), flush=True)
"""


def started(stack, checkout, name, budget_s):
    """None if that checkout's suite lacks the model."""
    command = [sys.executable, "-c", _SERVER, name, str(budget_s), stack.enter_context(tempfile.TemporaryDirectory())]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    process = stack.enter_context(subprocess.Popen(command, cwd=checkout, env=environment, **pipes))
    if (answer := process.stdout.readline()) == "missing\n":
        return None
    if answer != "ready\n":
        raise SystemExit(f"{name} failed in {checkout}")
    return process


def turn(process):
    time.sleep(SPIN_S)
    print(file=process.stdin)
    return float(process.stdout.readline())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout's folder")
    parser.add_argument("--only", default="", help="run only the models whose names contain this")
    parser.add_argument("--budget-s", type=float, default=120)
    parser.add_argument("--turns", type=int, default=15)
    settings, ratios = parser.parse_args(), []
    for name in (name for name in GROUPS["frozen"] if settings.only in name):
        with ExitStack() as stack:
            if not (theirs := started(stack, settings.other.resolve(), name, settings.budget_s)):
                print(f"{name}: not in the other checkout's suite", flush=True)
                continue
            rivals = theirs, started(stack, Path(__file__).parents[2], name, settings.budget_s)
            turns = [list(map(turn, rivals)) for _ in range(settings.turns)]
        ratios.append(median(other / ours for other, ours in turns))
        other_ms, our_ms = (median(column) * 1e3 for column in zip(*turns))
        print(f"{name}: {other_ms:.1f} ms there, {our_ms:.1f} ms here, {ratios[-1]:.3f}× as fast", flush=True)
    if ratios:
        print(f"Geometric mean: {geometric_mean(ratios):.3f}×")


if __name__ == "__main__":
    main()
