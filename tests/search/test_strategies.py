"""The tuner's parts. Most tests time nothing: their runner is a formula of the tile size."""

import math
import re

import pytest
import torch
from helpers import NoBuilder, assert_matches, matmul_task, on_target, only_task

import torch_autosched as tas

STRATEGIES = [tas.ReplayTrace, tas.ReplayFunc, tas.EvolutionarySearch]


@pytest.fixture(scope="module")
def task():
    return matmul_task(64, 64, 64)


def tiles(sch, sizes=(2, 4, 8, 16, 32)):
    for loop in sch.get_loops(sch.get_block("mm")):
        sch.split(loop, [None, sch.sample_categorical(sizes)])


def formula(sizes):
    return 1 + sum((math.log2(size) - best) ** 2 for size, best in zip(sizes, (2, 4, 3)))


class FormulaRunner:
    def run(self, task, kernels):
        sizes = [[int(n) for n in re.findall(r"\b[ijk]_2 < (\d+)", kernel.source)] for kernel in kernels]
        return [
            tas.Measurement(formula(found) if "omp parallel" not in k.source else 99.0, 0.0)
            for found, k in zip(sizes, kernels)
        ]


def tune(task, database, **options):
    parts = {"space_generator": tas.ScheduleFn(tiles), "builder": NoBuilder(), "runner": FormulaRunner()}
    return tas.tune(task, **{"library": False, "database": database, **parts, **options})[0]


def started(kind, task, max_trials):
    context, strategy = tas.TuneContext(task, tas.ScheduleFn(tiles)), kind()
    strategy.initialize(context)
    strategy.pre_tuning(max_trials, 4, context.generate_design_spaces())
    return context, strategy


def round_sizes(strategy):
    sizes = []
    while (candidates := strategy.generate_measure_candidates()) is not None:
        strategy.notify_runner_results(candidates, [tas.Measurement(1.0, 0.0)] * len(candidates))
        sizes.append(len(candidates))
    return sizes


@pytest.mark.parametrize("kind", STRATEGIES)
def test_life_cycle(kind, task):
    with pytest.raises(tas.AutoschedError, match="call initialize"):
        kind().pre_tuning(1, 1, [tas.Schedule(task)])
    context, strategy = started(kind, task, 10)
    clone = strategy.clone()
    clone.pre_tuning(5, 5, context.generate_design_spaces())
    assert round_sizes(strategy) == [4, 4, 2] and round_sizes(clone) == [5]
    strategy.pre_tuning(3, 2, context.generate_design_spaces())
    assert round_sizes(strategy) == [2, 1]
    strategy.post_tuning()
    with pytest.raises(tas.AutoschedError, match="call pre_tuning"):
        strategy.generate_measure_candidates()


@pytest.mark.parametrize("kind", STRATEGIES)
def test_a_small_space_is_used_up_and_the_task_stops(kind, task, database):
    space = tas.ScheduleFn(lambda sch: tiles(sch, (4, 8)))
    result = tune(task, database, trials=1000, space_generator=space, search_strategy=kind())
    assert result.trials == 1 + 8 and result.source == "search" and result.time_us == formula([4, 8, 8])


def test_bad_settings_are_named():
    with pytest.raises(tas.AutoschedError, match="eps_greedy must be between 0 and 1"):
        tas.EvolutionarySearch(eps_greedy=2)
    with pytest.raises(tas.AutoschedError, match="max_fail_count must be an integer"):
        tas.ReplayTrace(max_fail_count=0)


@pytest.mark.slow
def test_evolution_beats_random_search(task, tmp_path):
    def total(kind):
        runs = (
            tune(task, tmp_path / f"{kind.__name__}{s}", trials=33, seed=s, search_strategy=kind()) for s in range(4)
        )
        return sum(result.time_us for result in runs)

    assert total(tas.EvolutionarySearch) < total(tas.ReplayTrace)


def test_the_cost_model_learns_to_rank(task):
    _, strategy = started(tas.ReplayTrace, task, 100)
    candidates = [candidate for _ in range(25) for candidate in strategy.generate_measure_candidates()]
    results = FormulaRunner().run(task, [candidate.lowering for candidate in candidates])
    model = tas.LightGbmModel()
    model.update(task, candidates[:60], results[:60])
    scores, speeds = torch.tensor(model.predict(task, candidates[60:])), [1 / r.time_us for r in results[60:]]
    assert torch.corrcoef(torch.stack([scores, torch.tensor(speeds)]))[0, 1] > 0.7


def test_replay_func_may_branch_on_a_sample(task, database):
    def either(sch):
        i, j, _ = sch.get_loops(sch.get_block("mm"))
        sch.unroll(i if sch.get(sch.sample_categorical([0, 1])) else j)

    result = tune(task, database, trials=20, space_generator=tas.ScheduleFn(either), search_strategy=tas.ReplayFunc())
    assert result.trials == 1 + 2


def test_every_part_can_be_replaced(task):
    used, seen = set(), []

    class Memory:
        def __init__(self):
            self.kept, self.best = [], None

        def add(self, task, record):
            self.kept.append(record)

        def records(self, task):
            return list(self.kept)

        def set_winner(self, task, winner):
            self.best = winner

        def winner(self, task):
            return self.best

    class Parts:
        def mutate(self, trace, rng):
            used.add("mutate")
            return trace.with_decision(rng.choice(list(trace.decisions)), None)

        def apply(self, sch):
            sch.unroll(sch.get_loops(sch.get_block("mm"))[-1])
            return "range(32)" not in str(sch.mod)

        def update(self, task, candidates, results):
            used.add("update")

        def predict(self, task, candidates):
            used.add("predict")
            return [0.0] * len(candidates)

    memory, parts = Memory(), Parts()
    callback = lambda task, candidates, results: seen.extend(candidates)  # noqa: E731
    result = tune(task, memory, trials=12, mutators=[parts], postprocs=[parts], cost_model=parts, callbacks=[callback])
    assert used == {"mutate", "update", "predict"} and len(seen) == len(memory.kept) == 12
    assert all("range(32)" not in str(c.schedule.mod) and "unrolled" in str(c.schedule.mod) for c in seen[1:])
    assert result.schedule.trace == memory.best.trace


def test_three_empty_rounds_end_a_task(task, database):
    rounds = []

    class Barren(tas.ReplayTrace):
        def generate_measure_candidates(self):
            rounds.append(1)
            return []

    result = tune(task, database, trials=100, search_strategy=Barren())
    assert (len(rounds), result.trials, result.source) == (3, 1, "default")


@pytest.mark.parametrize(("library_us", "source"), [(0.5, "library"), (500.0, "search")])
def test_the_library_competes(task, database, library_us, source):
    class Runner(FormulaRunner):
        def run(self, task, kernels):
            times = [50 + FormulaRunner.run(self, task, [k])[0].time_us if k else library_us for k in kernels]
            return [tas.Measurement(time_us, 0.0) for time_us in times]

    result = tune(task, database, trials=4, runner=Runner(), library=True)
    assert (result.source, result.library_us) == (source, library_us) and result.schedule is not None
    assert tune(task, database, trials=0).source == "search"


def test_the_whole_loop_runs_on_a_small_model(target, database, launches):
    model = torch.nn.Sequential(torch.nn.Linear(48, 40), torch.nn.GELU(), torch.nn.LayerNorm(40)).eval()
    model, x = model.to("cuda" if target == "cuda" else "cpu"), on_target(target, torch.randn(24, 48))
    fast = tas.optimize(model, (x,), target=target, trials=14, library=False, database=database)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), model(x))
    assert fast.report.to_dict()["trials"] == 14 and launches

    for task in tas.extract_tasks(model, (x,), target=target):
        for record in tas.SqliteDatabase(database).records(task):
            assert record.measurement.error is None
            tas.build(record.trace.apply(tas.Schedule(task)))  # for the interpreter, this compiles it too


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: (a @ b).relu(), [(37, 70), (70, 19)]),
        (lambda a: a.softmax(-1), [(3, 300)]),
        (lambda a: a.sum(0), [(45, 9)]),
        (lambda a, b: a.t() + b, [(37, 21), (21, 37)]),
        (torch.mean, [(40_000,)]),
    ],
)
def test_every_design_space_is_right(function, shapes, target):
    args = on_target(target, [torch.randn(shape) for shape in shapes])
    for space in tas.RuleSpace().generate(only_task(function, *args, target=target)):
        assert_matches(tas.build(space)(*args), function, *args)


def test_a_space_that_cannot_be_built_says_why(task, database):
    def unplaced(sch):
        sch.cache_write(sch.get_block("mm"), 0, "local")

    with pytest.warns(UserWarning, match="could be built: mm_local is local"):
        tune(task, database, trials=5, space_generator=unplaced)


@pytest.mark.parametrize(
    "part", [{"search_strategy": "evolutionary"}, {"cost_model": tas.LightGbmModel}, {"callbacks": print}]
)
def test_a_part_of_the_wrong_kind_is_named(task, database, part):
    with pytest.raises(tas.AutoschedError, match=next(iter(part))):
        tune(task, database, trials=1, **part)
