"""Train a packaged prior on the measurements in a database. For the CPU, this can take them too.

With `--measure N` it first searches the N first drawn tasks, and goes on where an earlier call stopped. For a GPU, give
it the folder of `benchmarks.gpu.suite`, or its compressed database. The interpreter's and a simulated GPU's times are
never used.
"""

import argparse
import gzip
import json
import lzma
import re
import sqlite3
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from itertools import islice
from math import inf
from pathlib import Path
from statistics import mean

import numpy as np
from scipy.stats import spearmanr

import torch_autosched as tas
from benchmarks.cpu.tasks import drawn
from torch_autosched.lowering.backends.registry import target_of_key
from torch_autosched.lowering.ir.serialize import program_from_json
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.ir.target import is_simulated
from torch_autosched.search.model.prior import predicted, prior_name, prior_path, train_prior
from torch_autosched.search.model.trees import Samples

_GUIDED, _RANDOM = 32, 16  # trials for each task: near its best, and anywhere
_FOLDS = 4


def measure(database, count):
    for number, task in enumerate(islice(drawn(0), count)):
        if not tas.SqliteDatabase(database).records(task):
            options = {"library": False, "database": database, "seed": number, "verbose": False, "early_stop": False}
            tas.tune(task, trials=_GUIDED, **options)
            (result,) = tas.tune(task, trials=_RANDOM, search_strategy=tas.ReplayTrace(), **options)
            print(
                f"{number:4} {task.name:44} {result.default_us:9.1f} us by default, {result.time_us:9.1f}", flush=True
            )


def samples(database):
    """By prior, those of each task. Features are read off the replayed traces, so old measurements stay useful."""
    query = (
        "SELECT target, program, trace, time_us FROM measurements JOIN tasks ON task = key "
        "WHERE trace IS NOT NULL AND target NOT LIKE 'interpreter/%'"
    )
    trials, found = defaultdict(list), defaultdict(list)
    with closing(sqlite3.connect(database)) as connection:
        for target, program, trace, time_us in connection.execute(query):
            if not is_simulated(target):
                trials[target, program].append((tas.Trace.from_json(trace), time_us or inf))
    for (target, text), timed in trials.items():
        program = program_from_json(json.loads(text))
        task = tas.Task(program, target_of_key(target), Signature.of(program.inputs))
        rows = [tas.Candidate(trace.apply(tas.Schedule(task))).features for trace, _ in timed]
        if sum(time_us < inf for _, time_us in timed) > 1:
            found[prior_name(target)].append(Samples(np.array(rows), np.array([time_us for _, time_us in timed])))
    return found


def cross_validate(tasks):
    scores = defaultdict(list)
    for fold in range(_FOLDS):
        trees = train_prior([task for n, task in enumerate(tasks) if n % _FOLDS != fold])
        for rows, times in tasks[fold::_FOLDS]:
            for name, speeds in {"analytic": rows[:, 0], "prior": predicted(trees, rows)}.items():
                correlation = spearmanr(speeds, -times).statistic if np.ptp(speeds) else 0
                scores[name].append((correlation, times.min() / times[speeds.argmax()]))
    for name, pairs in scores.items():
        correlation, first_pick = map(mean, zip(*pairs))
        print(f"{name:9} on unseen tasks: Spearman {correlation:.3f}; its first pick has {first_pick:.3f} of the best")


def compact(trees):
    """The model's text without the statistics of its training, and with four digits for a leaf."""
    unused = "tree_sizes|split_gain|leaf_weight|leaf_count|internal_value|internal_weight|internal_count"
    text = re.sub(rf"^({unused})=.*\n", "", trees.model_to_string(), flags=re.M)
    return re.sub(r"(?<=leaf_value=).*", lambda line: " ".join(f"{float(x):.4g}" for x in line[0].split()), text)


def unpacked(path, scratch):
    """The database in a file, a compressed file or the GPU suite's folder."""
    path = path / "measurements.sqlite.xz" if path.is_dir() else path
    if not path.is_file():
        sys.exit(f"{path} does not exist; --measure creates a database")
    if path.suffix != ".xz":
        return path
    (plain := Path(scratch, "unpacked.sqlite")).write_bytes(lzma.decompress(path.read_bytes()))
    return plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path)
    parser.add_argument("--measure", type=int, default=0, metavar="N")
    parser.add_argument("--output", type=Path, default=prior_path("cpu").parent, help="by default, into the package")
    settings = parser.parse_args()
    measure(settings.database, settings.measure)
    with tempfile.TemporaryDirectory() as scratch:
        found = samples(unpacked(settings.database, scratch))
    if not found:
        sys.exit(f"{settings.database} holds no times from a real processor or GPU")
    for name, tasks in found.items():
        print(f"{name}: {sum(len(task.times) for task in tasks)} measurements of {len(tasks)} tasks")
        if len(tasks) < _FOLDS:
            print(f"a prior needs at least {_FOLDS} tasks")
            continue
        cross_validate(tasks)
        path = settings.output / prior_path(name).name
        path.write_bytes(gzip.compress(compact(train_prior(tasks)).encode(), mtime=0))
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
