"""Search a hand-written design space with a strategy of your own: here, every combination in turn."""

import itertools
import tempfile
from pathlib import Path

import torch

import torch_autosched as tas


def space(sch):
    """Any function that calls sampling primitives is a design space."""
    i, j, k = sch.get_loops(sch.get_block("mm"))
    i_outer, rows = sch.split(i, [None, sch.sample_categorical([2, 4, 6])])
    j_outer, lanes = sch.split(j, [None, sch.sample_categorical([8, 16])])
    sch.reorder(i_outer, j_outer, k, rows, lanes)
    sch.parallel(i_outer)
    sch.unroll(rows)
    sch.vectorize(lanes)


class GridSearch:
    def initialize(self, context):
        self.context = context

    def pre_tuning(self, max_trials, num_trials_per_iter, design_spaces, database=None, cost_model=None):
        trace = design_spaces[0].trace
        choices = [range(len(trace.instructions[position].attrs["candidates"])) for position in trace.decisions]
        traces = (trace.with_decisions(dict(zip(trace.decisions, picks))) for picks in itertools.product(*choices))
        self.waiting = itertools.islice(filter(None, map(self.context.replay, traces)), max_trials)
        self.round_size = num_trials_per_iter

    def generate_measure_candidates(self):
        return list(itertools.islice(self.waiting, self.round_size)) or None

    def notify_runner_results(self, candidates, results):
        for candidate, result in zip(candidates, results):
            print(list(candidate.trace.decisions.values()), result.error or f"{result.time_us:.1f} us")

    def post_tuning(self):
        self.waiting = None

    def clone(self):
        return GridSearch()


a, b = torch.randn(96, 128), torch.randn(128, 160)
(task,) = tas.extract_tasks(torch.mm, (a, b), target="cpu")
context = tas.TuneContext(task, space_generator=tas.ScheduleFn(space), search_strategy=GridSearch())
with tempfile.TemporaryDirectory() as folder:
    (result,) = tas.tune(context, trials=20, database=Path(folder, "grid.sqlite"))
torch.testing.assert_close(result.kernel(a, b), a @ b, rtol=1e-4, atol=1e-4)
