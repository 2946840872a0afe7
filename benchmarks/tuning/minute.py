"""What a search of whole models buys on the CPU, in float32 and frozen. Each part prints a table.

peers: the default 60 s, beside other compilers, and beside a search that leaves the graph as the rules cut it
random: 15 s with the cost model and its prior, against 15 s of random search, over several seeds
ready: how soon a model of about 60 tasks is ready with nothing measured
knobs: `tune_knobs` on the tables in --landscapes, as they are and with half their configs failing
"""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from math import exp, log
from statistics import geometric_mean, mean, median, stdev

from scipy.stats import t as students_t

from benchmarks.cpu.rivals import OURS, RANDOM_SEARCH, RULES_PARTITION, Rival
from benchmarks.cpu.suite import errors_against_eager
from benchmarks.cpu.workloads import GROUPS

_PEERS = ("max-autotune", "ONNX Runtime", "OpenVINO")
_FOR_RANDOM, _FOR_READY = ("MobileNetV2", "ResNet-50"), "EfficientNet-B0"
_SHORT_BUDGET_S, _STARTS = 15, 3


def in_turns(model, names, turns, **options):
    """Each rival's facts, and its seconds in each turn."""
    with ExitStack() as processes:
        rivals = {name: processes.enter_context(Rival(name, "frozen", model, options)) for name in names}
        if "eager" in rivals:
            errors_against_eager(model, rivals)
        timed = [name for name in names if name != "eager"]
        rounds = [{name: rivals[name].turn() for name in timed} for _ in range(turns)]
    return {name: rival.facts for name, rival in rivals.items()}, rounds


def lead_over(name, rounds):
    return median(seconds[name] / seconds[OURS] for seconds in rounds)


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def peers(settings):
    names, leads = [*settings.peers, OURS, RULES_PARTITION], []
    headings = ["Model", *settings.peers, "Ours", "Over the fastest", "Trials", "Decisions taken", "They gain"]
    print_row(*headings)
    print_row(*["---"] * len(headings))
    for model in (name for name in GROUPS["frozen"] if any(part in name for part in settings.only or [""])):
        facts, rounds = in_turns(model, ["eager", *names], settings.turns)
        report, times = facts[OURS]["report"], (median(r[name] for r in rounds) for name in names[:-1])
        leads.append(min(lead_over(peer, rounds) for peer in settings.peers))
        taken = f"{sum(one['is_taken'] for one in report['decisions'])} of {len(report['decisions'])}"
        cells = f"{leads[-1]:.2f}×", report["trials"], taken, f"{lead_over(RULES_PARTITION, rounds):.2f}×"
        print_row(model, *(f"{seconds * 1e3:.3g}" for seconds in times), *cells)
    print(f"\nTimes are in ms. The leads' geometric mean is {geometric_mean(leads):.2f}×\n")


def random(settings):
    for model in (name for name in _FOR_RANDOM if any(part in name for part in settings.only or [""])):
        options = ({"seed": seed, "budget_s": _SHORT_BUDGET_S} for seed in range(settings.seeds))
        runs = (in_turns(model, [OURS, RANDOM_SEARCH], settings.turns, **one)[1] for one in options)
        logs = [log(lead_over(RANDOM_SEARCH, rounds)) for rounds in runs]
        margin = students_t.ppf(0.975, len(logs) - 1) * stdev(logs) / len(logs) ** 0.5
        low, middle, high = (exp(mean(logs) + side * margin) for side in (-1, 0, 1))
        print(f"{model}: {middle:.3f}× as fast as random search; 95% interval {low:.3f} to {high:.3f}", flush=True)


def ready(settings):
    starts = [in_turns(_FOR_READY, [OURS], 0, trials=0)[0][OURS] for _ in range(_STARTS)]
    seconds = ", ".join(f"{facts['ready_s']:.1f}" for facts in starts)
    print(f"{_FOR_READY}, {len(starts[0]['report']['tasks'])} tasks, trials=0: ready in {seconds} s", flush=True)


def knobs(settings):
    for flags in ([], ["--cliff"]) if settings.landscapes else ():
        subprocess.run([sys.executable, "-m", "benchmarks.tuning.landscapes", settings.landscapes, *flags], check=True)


PARTS = {part.__name__: part for part in (peers, random, ready, knobs)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--only", action="append", help="run only the models whose names contain this; may be repeated")
    parser.add_argument("--peers", nargs="+", default=_PEERS, choices=_PEERS)
    parser.add_argument("--landscapes", metavar="FOLDER")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--turns", type=int, default=15)
    settings = parser.parse_args()
    if unknown := set(settings.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    if settings.seeds < 2:
        parser.error("an interval needs at least two seeds")
    for part in settings.parts:
        PARTS[part](settings)


if __name__ == "__main__":
    main()
