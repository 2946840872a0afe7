"""Train the packaged priors on the kept measurements, after adding those of a database to them.

With `--measure N` it first searches N drawn CPU tasks into that database, and goes on where an earlier call stopped.
For a GPU, give it the folder of `benchmarks.gpu.suite`, or its compressed database. The interpreter's and a simulated
GPU's times are never used.
"""

import argparse
import gzip
import json
import lzma
import re
import sys
import tempfile
from collections import defaultdict
from itertools import islice
from math import inf
from pathlib import Path
from statistics import mean

import numpy as np
from scipy.stats import spearmanr

import torch_autosched as tas
from benchmarks.cpu.tasks import drawn, drawn_for_training
from benchmarks.tuning import measurements
from torch_autosched.lowering.backends.registry import target_of_key
from torch_autosched.lowering.ir.serialize import program_from_json
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.search.model.prior import predicted, prior_name, prior_path, train_prior
from torch_autosched.search.model.trees import Samples

_GUIDED, _RANDOM = 31, 12  # trials for each task: near its best, and anywhere
_SECONDS = 20  # at most, for each task and kind
_TOGETHER = 13  # tasks in one search
_FOLDS = 4


def measure(database, count, endless_tasks):
    tasks = [task for task in islice(endless_tasks, count) if not tas.SqliteDatabase(database).records(task)]
    options = {"library": False, "database": database, "verbose": False, "early_stop": False}
    for start in range(0, len(tasks), _TOGETHER):
        batch = tasks[start : start + _TOGETHER]
        options |= {"seed": start, "scheduler": "round_robin", "budget_s": _SECONDS * len(batch)}
        tas.tune(batch, trials=_GUIDED * len(batch), **options)
        for result in tas.tune(batch, trials=_RANDOM * len(batch), search_strategy=tas.ReplayTrace(), **options):
            print(f"{result.task.name:44} {result.default_us} us by default, {result.time_us}", flush=True)


def samples(programs, target):
    """Of each task. Features are read off the replayed traces, so old measurements stay useful."""
    found = []
    for text, timed in programs.items():
        program = program_from_json(json.loads(text))
        task = tas.Task(program, target_of_key(target), Signature.of(program.inputs))
        rows = [tas.Candidate(tas.Trace.from_json(trace).apply(tas.Schedule(task))).features for trace in timed]
        if sum(map(bool, timed.values())) > 1:
            found.append(Samples(np.array(rows), np.array([time_us or inf for time_us in timed.values()])))
    return found


def score(title, splits):
    """Each split has the tasks to train on, and those to score on."""
    scores = defaultdict(list)
    for seen, unseen in splits:
        trees = train_prior(seen)
        for rows, times in (task.working for task in unseen):
            for name, speeds in {"analytic": rows[:, 0], "prior": predicted(trees, rows)}.items():
                correlation = spearmanr(speeds, -times).statistic if np.ptp(speeds) else 0
                scores[name].append((correlation, times.min() / times[speeds.argmax()]))
    for name, pairs in scores.items():
        correlation, first_pick = map(mean, zip(*pairs))
        print(f"{name:9} on {title}: Spearman {correlation:.3f}; its first pick has {first_pick:.3f} of the best")


def cross_validate(by_target):
    tasks = [task for own in by_target.values() for task in own]
    others = [[task for n, task in enumerate(tasks) if n % _FOLDS != fold] for fold in range(_FOLDS)]
    score("unseen tasks", [(others[fold], tasks[fold::_FOLDS]) for fold in range(_FOLDS)])
    for target, own in by_target.items() if len(by_target) > 1 else ():
        rest = [task for other, theirs in by_target.items() if other != target for task in theirs]
        score(f"the unseen {target}", [(rest, own)])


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
    parser.add_argument("database", type=Path, nargs="?")
    parser.add_argument("--measure", type=int, default=0, metavar="N")
    parser.add_argument("--seed", type=int, default=0, help="of the drawn tasks; take a new one for each processor")
    parser.add_argument("--processor", metavar="NAME", help="to keep a CPU's times under, if its own name is vague")
    parser.add_argument("--training", action="store_true", help="draw the tasks of backward passes")
    parser.add_argument("--kept", type=Path, default=measurements.FOLDER, help="the folder of kept measurements")
    parser.add_argument("--output", type=Path, default=prior_path("cpu").parent, help="by default, into the package")
    settings = parser.parse_args()
    if settings.measure and not settings.database:
        parser.error("--measure needs a database")
    measure(settings.database, settings.measure, (drawn_for_training if settings.training else drawn)(settings.seed))
    if settings.database:
        with tempfile.TemporaryDirectory() as scratch:
            if not (new := measurements.in_database(unpacked(settings.database, scratch))):
                sys.exit(f"{settings.database} holds no times from a real processor or GPU")
        measurements.keep(measurements.as_from(settings.processor, new) if settings.processor else new, settings.kept)
    by_prior = defaultdict(dict)
    for target, programs in measurements.kept(settings.kept).items():
        by_prior[prior_name(target)][target] = samples(programs, target)
    for name, by_target in by_prior.items():
        tasks = [task for own in by_target.values() for task in own]
        print(f"{name}: {sum(len(task.times) for task in tasks)} measurements of {len(tasks)} tasks")
        if len(tasks) < _FOLDS:
            print(f"a prior needs at least {_FOLDS} tasks")
            continue
        cross_validate(by_target)
        path = settings.output / prior_path(name).name
        path.write_bytes(gzip.compress(compact(train_prior(tasks)).encode(), mtime=0))
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
