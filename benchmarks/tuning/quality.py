"""The search on ten real CPU tasks that the prior never saw: few trials and many, with LightGBM and without.

Every search starts from an empty cache and database. With `--results`, a later call goes on where this one stopped.
"""

import argparse
import json
import os
import tempfile
from itertools import accumulate
from math import inf, nan
from pathlib import Path
from statistics import geometric_mean, median
from unittest import mock

import numpy as np
import torch
from scipy.stats import spearmanr

import torch_autosched as tas
from benchmarks.cpu.tasks import REAL, with_onednn
from benchmarks.plots import best_so_far
from torch_autosched.search.measure import bench
from torch_autosched.search.model import prior

_FEW, _RANDOM, _PLOTTED, _REPEATS, _EQUAL_S = 32, 48, 48, 5, 4
_FEWEST_TO_RANK = 10
_COLUMNS = ("trials=0", "no prior", "32 trials", "library", "with model", "without", "prior rho", "model rho")


class NoModel:
    def update(self, task, candidates, results):
        pass

    def predict(self, task, candidates):
        return [0.0] * len(candidates)


def search(task, **options):
    """The winner's code, and each trial's candidate and time."""
    trials = []

    def note(task, candidates, results):
        trials.extend((candidate, result.time_us or inf) for candidate, result in zip(candidates, results))

    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TORCH_AUTOSCHED_CACHE=folder):
        (result,) = tas.tune(task, library=False, verbose=False, callbacks=[note], **options)
    return result.kernel.lowered, trials


@torch.no_grad()
def speeds(task, kernels):
    """Of each kernel and of the faster library call, over the first kernel's: medians of comparisons in turns."""
    rows, libraries = [], []
    for rival in filter(None, [task, with_onednn(task)]):
        torch.set_num_threads(rival.target.cpu.threads)
        table = bench.Bench(rival)
        for inputs in table.copies:  # so that oneDNN packs its weights before it is timed
            rival.library(*inputs)
        runs = [[timing.us for timing in table.measure([*kernels, None])] for _ in range(_REPEATS)]
        rows += [[run[0] / us for us in run[:-1]] for run in runs]
        libraries.append(median(run[0] / run[-1] for run in runs))
    return [*map(median, zip(*rows)), max(libraries)]


def rank_correlation(task, model, trials):
    if len(trials) < _FEWEST_TO_RANK:
        return nan
    candidates, times = zip(*trials)
    return -spearmanr(model.predict(task, candidates), times).statistic


def judge(task, many):
    model = tas.LightGbmModel()
    long, long_trials = search(task, trials=many, early_stop=False, seed=1)
    untuned, _ = search(task, trials=0)
    short, short_trials = search(task, trials=_FEW, cost_model=model)
    _, random_trials = search(task, trials=_RANDOM, search_strategy=tas.ReplayTrace(), early_stop=False, seed=2)
    guided, _ = search(task, budget_s=_EQUAL_S, early_stop=False, seed=3)
    with mock.patch.object(prior, "packaged_trees", lambda name: None):
        analytic, _ = search(task, trials=0)
        blind, _ = search(task, budget_s=_EQUAL_S, early_stop=False, seed=3, cost_model=NoModel())
    of_long, *others, of_library = speeds(task, [long, untuned, analytic, short, guided, blind])
    untuned, analytic, short, guided, blind = (speed / max(of_long, of_library) for speed in others)

    known = {candidate.fingerprint for candidate, _ in short_trials}
    unmeasured = [trial for trial in random_trials if trial[0].fingerprint not in known]
    ranking = [rank_correlation(task, ranker, unmeasured) for ranker in (tas.LightGbmModel(), model)]
    figures = untuned, analytic, short, of_library / max(of_long, of_library), guided, blind, *ranking
    curves = {"evolution with the cost model": gains(long_trials), "random search": gains(random_trials)}
    return dict(zip(_COLUMNS, figures)) | {"curves": curves}


def gains(trials):
    """Over the first trial, which is the default schedule: times from different searches are not comparable."""
    return [trials[0][1] / us for us in accumulate((us for _, us in trials), min)]


def plot(path, rows):
    def padded(curve):
        return (curve + curve[-1:] * _PLOTTED)[:_PLOTTED]

    curves = {name: np.mean([padded(row["curves"][name]) for row in rows], 0) for name in rows[0]["curves"]}
    best_so_far(path, curves, "default schedule ÷ best so far")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=512, help="of the long run")
    parser.add_argument("--results", type=Path, help="a JSON file to keep them in")
    parser.add_argument("--plot", type=Path, help="an image file to draw the mean curves in")
    settings = parser.parse_args()
    rows = json.loads(settings.results.read_text()) if settings.results and settings.results.exists() else {}
    print(f"Speeds over the faster of {settings.trials} trials and the library, then Spearman's rho")
    print(" " * 18, *(f"{column:>10}" for column in _COLUMNS))
    for name, make in REAL.items():
        rows[name] = rows.get(name) or judge(make(), settings.trials)
        print(f"{name:18}", *(f"{rows[name][column]:10.3f}" for column in _COLUMNS), flush=True)
        if settings.results:
            settings.results.write_text(json.dumps(rows))
    means = [(np.nanmean if "rho" in c else geometric_mean)([row[c] for row in rows.values()]) for c in _COLUMNS]
    print(f"{'mean':18}", *(f"{mean:10.3f}" for mean in means))
    if settings.plot:
        plot(settings.plot, list(rows.values()))


if __name__ == "__main__":
    main()
