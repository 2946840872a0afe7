"""A long run of the fuzzer."""

import argparse
import gc
import sys
import tempfile
from pathlib import Path

from fuzzer.drawing import draw_program
from fuzzer.running import Fuzzer

parser = argparse.ArgumentParser(prog="PYTHONPATH=tests python -m fuzzer", description=__doc__)
parser.add_argument("--target", default="cpu", choices=["cpu", "interpreter", "cuda"])
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--programs", type=int, default=100)
parser.add_argument("--no-shrinking", action="store_true")
settings = parser.parse_args()
gc.freeze()  # scanning all of torch's objects took a tenth of the time

with tempfile.TemporaryDirectory() as folder:
    fuzzer, failures = Fuzzer(settings.target, Path(folder, "empty.sqlite")), 0
    for seed in range(settings.first, settings.first + settings.programs):
        print(f"\rseed {seed}", end="", file=sys.stderr)  # which tells the program, should the process crash
        if found := fuzzer.run(draw_program(seed), not settings.no_shrinking):
            failures += 1
            print(f"\n{found}\n", flush=True)
print(f"\n{fuzzer.summary()}")
sys.exit(bool(failures))
