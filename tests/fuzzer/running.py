"""Run programs with sampled schedules, and count what of the compiler they reach."""

import random
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from unittest.mock import patch

from random_schedules import can_run, random_schedule

import torch_autosched as tas
from fuzzer.comparing import convolves_infinities, failure_of, is_pytorchs_too
from fuzzer.shrinking import shrunk
from torch_autosched.capture.substitutes import cross_entropy
from torch_autosched.graph.partition import compact_weights, extraction, fusion_rules, grouping, regions
from torch_autosched.graph.passes import block_extrema, folding, pipeline
from torch_autosched.lowering.runtime.launcher import Launcher
from torch_autosched.search.space.default import default_schedule
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.targets.cpu import matrix_vector
from torch_autosched.search.tuning import choice
from torch_autosched.session import compacting, graphs, layouts, overwriting, partitions
from torch_autosched.session.decisions import Decisions

_FOLDS = {"_merged_linears": "fold: merged linears", "_folded_norm": "fold: batch norm"}
# All that the fuzzer must reach.
PARTS = [
    *(f"pass: {name}" for name in pipeline.PASSES),
    *_FOLDS.values(),
    *(f"fusion: {rule.__name__}" for rule in (*fusion_rules.RULES, *grouping.JOINS)),
    f"fusion: {grouping.HANDED_ON_TAIL}",
    *(f"partition: {kind}" for kind in regions.KINDS),
]


class Fuzzer:
    """`counts` says in how many programs each thing happened."""

    def __init__(self, target, database):
        self.target, self.database = target, database
        self.counts = Counter(dict.fromkeys(PARTS, 0))

    def run(self, program, shrinks=True):
        """What went wrong, with the smallest program that shows it; or None."""
        reached = {"programs"}
        with _watched(reached):
            failure = self.failure(program)
        if failure and is_pytorchs_too(program, self.target, failure):
            failure = reached.add(f"PyTorch differs from itself: {failure.kind}")
        if failure and "Winograd's algorithm" in reached and failure.kind == "values" and convolves_infinities(program):
            failure = reached.add("Winograd's algorithm met an infinity")
        self.counts.update(reached | {f"mode: {name} {value}" for name, value in vars(program.modes).items()})
        if not failure:
            return None
        self.counts[f"FAILED: {failure.kind}"] += 1

        def still_fails(candidate):
            found = self.failure(candidate)
            return found and _sort_of(found) == _sort_of(failure) and not is_pytorchs_too(candidate, self.target, found)

        smallest = shrunk(program, still_fails) if shrinks else program
        return f"{self.failure(smallest) or failure}\n{smallest}"

    def extract(self, program):
        """Only counts what its first call reaches, which takes no compiler."""
        args, reached = program.arguments(0, "cpu")[0], set()

        def with_its_regions(*arguments):
            found = extraction.extract(*arguments)
            reached.update(f"partition: {region.kind}" for region in found.alternatives.regions())
            return found

        with (
            _watched(reached),
            patch.object(graphs, "extract", with_its_regions),
            program.modes.entered("cpu"),
            suppress(RuntimeError, IndexError),
        ):
            options = {"target": self.target, "freeze": True, "dynamic": program.modes.dynamic}
            tas.extract_tasks(program.function(), tuple(args.values()), **options)
        self.counts.update(reached)

    def failure(self, program):
        with (
            patch.object(choice, "default_schedule", partial(self.schedule_of, program)),
            # No tensor here is large enough for these otherwise.
            patch.object(cross_entropy, "MOST_HELD_BYTES", 64),
            patch.object(compact_weights, "FEWEST_ELEMENTS", 1),
            patch.object(overwriting, "FEWEST_BYTES", 1),
            patch.object(matrix_vector, "FEWEST_ELEMENTS", 1),
            patch.object(layouts, "FEWEST_ELEMENTS", 1),
            patch.object(layouts, "_start_of_keys", lambda _: "made up"),
            patch.object(Decisions, "known", lambda *_: {"made up": None}),
            patch.object(Decisions, "verdict_on", partial(_made_up_verdict, program)),
        ):
            return failure_of(program, self.target, self.database)

    def schedule_of(self, program, task):
        return _sampled(random.Random(f"{program.seed} {task.key}"), task, program.modes.schedules)

    def summary(self):
        return "\n".join(f"{count:7,}  {name}" for name, count in sorted(self.counts.items()))


def _made_up_verdict(program, question, _):
    """A chain is taken more often than a cut, which would hide the fusion that it undoes."""
    rng = random.Random(f"{program.seed} {question.topic}")
    return Verdict(2 + rng.random(), 1) if rng.random() < (0.7 if len(question.holders) > 1 else 0.25) else None


def _sort_of(failure):
    """Or shrinking might drift to another failure, with inputs that no longer make sense."""
    return failure.kind, "nan" in failure.detail


def _sampled(rng, task, kind):
    if kind == "primitives" and (sch := random_schedule(rng, task)):
        return sch
    for _ in range(4 if kind == "rules" else 0):
        space = rng.choice(tas.RuleSpace().generate(task)).trace
        with suppress(tas.ScheduleError):
            sch = space.with_decisions(dict.fromkeys(space.decisions)).apply(tas.Schedule(task, rng.getrandbits(31)))
            if can_run(sch):
                return sch
    return default_schedule(task)


@contextmanager
def _watched(reached):
    def noting(owner, name, parts_of):
        def noted(*args, **kwargs):
            reached.update(parts_of(result := original(*args, **kwargs)))
            return result

        original = getattr(owner, name)
        stack.enter_context(patch.object(owner, name, noted))

    with ExitStack() as stack:
        stack.enter_context(patch.multiple(block_extrema, LONG_ROW=9, BLOCK=4, FEWEST_FOR_LAUNCHES=0))
        noting(graphs, "rewritten", lambda result: (f"pass: {name}" for name in result[1]))
        noting(extraction, "partition", lambda result: (f"fusion: {name}" for name in result.rules_used))
        noting(partitions, "Decision", lambda result: [f"partition: {result.kind}"] * result.is_taken)
        noting(layouts, "Decision", lambda result: [f"layout: {result.kind}"] * result.is_taken)
        noting(Launcher, "__call__", lambda _: ["programs that ran generated kernels"])
        noting(compacting.Compactor, "compact", lambda result: ["compact weights"] if result else [])
        noting(overwriting, "stored_over", lambda _: ["results stored over operands"])
        noting(Fuzzer, "schedule_of", lambda sch: ["Winograd's algorithm"] if "winograd" in str(sch.trace) else [])
        for function, part in _FOLDS.items():
            noting(folding, function, lambda _, part=part: [part])
        yield
