"""Random computations on awkward tensors, and random sequences of primitives to apply to them."""

from contextlib import suppress
from math import prod

import torch
import torch.nn.functional as F

import torch_autosched as tas
from torch_autosched.lowering.build import lower
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.tree import loops_around
from torch_autosched.lowering.schedule.winograd import sliding_windows
from torch_autosched.search.rules.contraction import fastest_instruction

SIZES = (1, 2, 3, 5, 7, 8, 13, 16, 17, 19, 33)
_MORE_ONES = 0.1  # a loop over one element is a special case in most primitives
_MOST_INTERPRETED_STEPS = 1500


def _product_of_halves(a, b):
    return a.float() @ b.float().t()


# Each function with its arguments' dimensions, in order of first use. Each gives one task.
WORKLOADS = [
    (lambda a, b: a @ b, "mk kn"),
    (lambda a, b: a.bmm(b), "bmk bkn"),
    (lambda c, a, b: torch.addmm(c, a, b).relu(), "n mk kn"),
    (lambda a, b, w: (a[:, :, None] * b * w[:, None]).sum(1), "mk kn k"),
    (lambda a, b, w: (a[:, :, None] * b * w[:, None] ** 2).sum(1), "mk kn k"),
    *[(lambda a, b, c: (a[:, :, None] * b * c[:, None] * 0.5).sum(1), "mk kn mn")] * 2,
    (lambda a, b: (a * 9).to(torch.int8).int() @ (b * 9).to(torch.int8).int(), "mk kn"),
    *[(_product_of_halves, "mk nk")] * 4,
    (lambda a, b: (a @ b).t().contiguous() * 2, "mk kn"),
    (lambda a, b: (a + b).tanh() * 3 - 1, "bmn n"),
    (lambda a: (a.cos().permute(2, 0, 1).reshape(-1) + 1).abs(), "bmn"),
    (lambda a: (b := a.sin(), (b * 2 + 1).sum(1)), "mk"),
    (lambda a: (a * a + 1).sum((0, 2)), "bmk"),
    (lambda a: (a - 1).amax(0).neg(), "km"),
    (lambda a: (a + 1).mean(), "mk"),
    (lambda a: (a * 0.5).softmax(-1), "mk"),
    (lambda a: a.log_softmax(1), "bkm"),
    (lambda a: (a * 3).softmax(0).sum(1), "km"),
    (lambda a, w: F.layer_norm(a + 1, a.shape[-1:], w, eps=0.1), "mk k"),
    (lambda a: (a > 0).sum(0) * 3, "km"),
    (lambda a, w: F.conv1d(a, w, padding=w.shape[-1] // 2, stride=2).relu(), "1bm nbb"),
    # Winograd's algorithm applies to these alone.
    *[(lambda a, w: F.conv2d(a, w, padding=1) * 2, "1bmn bb33")] * 3,
    *[(lambda a, w: F.conv2d(a, w, padding=1).relu(), "cbst cb33")] * 3,
    (lambda a: F.pad(a.sin() + 1, (2, 3, 1, 0), value=2.0) * 2, "mn"),
    (lambda a: torch.cat([a + 1, a.cos()], 1).argmax(1), "mn"),
    (F.scaled_dot_product_attention, "1bmk 1bnk 1bnk"),
]


def random_workload(rng, target):
    """A task, the function that it computes, and arguments for both."""
    while True:
        function, layout = rng.choice(WORKLOADS)
        sizes = {"1": 1, "3": 3} | {name: rng.choice(SIZES[:3]) for name in "bc"}
        sizes |= {name: rng.choice(SIZES[:6]) for name in "st"}
        sizes |= {name: 1 if rng.random() < _MORE_ONES else rng.choice(SIZES) for name in "mnk"}
        plain = function is F.scaled_dot_product_attention  # PyTorch picks its kernel by the strides
        if function is _product_of_halves:  # in whole pairs, side by side
            args = tuple(torch.randn(sizes[rows], 2 * sizes["k"]).bfloat16() for rows in "mn")
        else:
            args = tuple(_awkward(rng, [sizes[name] for name in dims], plain) for dims in layout.split())
        torch.compiler.reset()
        tasks = tas.extract_tasks(function, args, target=target)
        wanted = function(*args)
        shapes = [tuple(tensor.shape) for tensor in (wanted if isinstance(wanted, tuple) else [wanted])]
        is_whole = len(tasks) == 1 and [buffer.shape for buffer in tasks[0].program.outputs] == shapes
        if is_whole and [buffer.shape for buffer in tasks[0].signature.arguments] == [arg.shape for arg in args]:
            return tasks[0], function, args


def _awkward(rng, shape, plain):
    form = "dense" if plain else rng.choice(["dense", "dense", "permuted", "sliced", "expanded"])
    if form == "permuted":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    if form == "sliced":
        return torch.randn(*shape[:-1], 2 * shape[-1] + 3)[..., 1 : 2 * shape[-1] + 1 : 2]
    return torch.randn(1, *shape[1:]).expand(shape) if form == "expanded" else torch.randn(shape)


def random_schedule(rng, task):
    """The longest start of a random sequence that the target can run, or None."""
    sch, best = tas.Schedule(task, rng.getrandbits(31), debug=True), None
    if rng.random() < 0.2:
        space = rng.choice(tas.RuleSpace().generate(task)).trace
        with suppress(tas.ScheduleError):
            space.with_decisions(dict.fromkeys(space.decisions)).simplified().apply(sch)
    elif windowed := [block for block in sch.state.blocks if sliding_windows(block.compute) and rng.random() < 0.8]:
        sch.winograd(sch.get_block(windowed[0].name))
    elif rng.random() < 0.7:
        sch = _as_a_product(rng, sch.copy()) or sch
    for _ in range(rng.randint(6, 40)):
        before = str(sch.mod)
        trial = sch.copy()
        try:
            _random_step(rng, trial)
        except tas.ScheduleError as error:
            assert "the nest is broken" not in str(error), f"{trial.trace}\n{error}"
            partly_done = any(not step.kind.pure for step in trial.trace.instructions[len(sch.trace) :])
            assert partly_done or str(trial.mod) == before, f"{trial.trace}\n{error}"
            continue
        if can_run(trial):
            sch = best = trial
        elif rng.random() < 0.3:  # later steps may mend it
            sch = trial
    # Replayed, since a new schedule is refused if an annotation changes nothing.
    return best and best.trace.apply(tas.Schedule(task))


def _as_a_product(rng, sch):
    """Random steps seldom make a contraction of the blocks, or a tile that an instruction takes. None if it is none."""
    for block in reversed(sch.state.blocks):
        with suppress(tas.ScheduleError):
            sch.compute_inline(sch.get_block(block.name))
    found = next((block for block in sch.state.blocks if as_contraction(block.compute)), None)
    if found is None:
        return None
    block = sch.get_block(found.name)
    if not as_contraction(found.compute).is_as_written and rng.random() < 0.8:
        sch.regroup(block)
    instruction, tiled = fastest_instruction(sch, block), sch.copy()
    if instruction and rng.random() < 0.8:
        with suppress(tas.ScheduleError):
            *_, rows, columns, depth = tiled.get_loops(block)
            steps, terms = tiled.split(depth, [None, instruction.depth])
            tile = [rows, columns, terms] if instruction.multiplies_matrices else [columns, terms]
            tiled.reorder(steps, *tile)
            tiled.tensorize(tile[0], instruction.name)
            return tiled
    return sch


def can_run(sch):
    try:
        lower(sch.mod)
    except tas.LoweringError:
        return False
    nests = [loops_around(block) for block in sch.state.blocks]
    steps = sum(prod(loop.extent for loop in loops if loop.kind != "vector") for loops in nests)
    return not sch.task.target.is_triton or steps <= _MOST_INTERPRETED_STEPS


def _random_step(rng, sch):
    block = sch.get_block(rng.choice(sch.state.blocks).name)
    loops = sch.get_loops(block) or [None]
    loop, scope = rng.choice(loops), rng.choice(["local", "local", "global"])

    def split():
        if rng.random() < 0.25:
            return sch.split(loop, sch.sample_perfect_tile(loop, rng.randint(2, 3)))
        factors = [None, sch.sample_categorical([1, 2, 3, 4, 5, 8, 16]), *rng.choice([[], [], [2]])]
        return sch.split(loop, rng.sample(factors, len(factors)))

    def place(primitive, relatives):
        other = rng.choice(relatives(block) or [block])
        primitive(block, rng.choice(sch.get_loops(other) or [None]))

    def annotate():
        name, key = rng.choice([*sch.task.target.backend.annotation_keys.items()])
        place = rng.choice([block, loop])
        sch.annotate(place, name, rng.choice(list(key.values)[:4]))

    def unannotate():
        for place in (block, *filter(None, loops)):
            for name in sch.get(place).annotations:
                return sch.unannotate(place, name)

    def roll():
        maxima, sums = ([b for b in sch.state.blocks if b.compute.reducer == kind] for kind in ("maxnum", "add"))
        if maxima and sums:
            around = sch.get_loops(sch.get_block(maxima[0].name))
            reducing = [inner for inner in around if sch.get(inner).var in maxima[0].reduce_vars]
            sch.rolling_update(sch.get_block(rng.choice(sums).name), (reducing or [None])[0])

    def vectorize_tail():
        for inner in filter(None, loops[-rng.randint(1, 3) :]):
            sch.vectorize(inner)

    start = rng.randrange(len(loops))
    steps = [
        *[split] * 4,
        *[lambda: sch.fuse(*loops[start : start + rng.randint(2, 3)])] * 2,
        *[lambda: sch.reorder(*rng.sample(loops, rng.randint(min(2, len(loops)), len(loops))))] * 3,
        lambda: sch.parallel(rng.choice([loop, loops[0]])),
        lambda: sch.bind(rng.choice(loops[:2]), f"blockIdx.{rng.choice('xyz')}"),
        lambda: sch.vectorize(loop),
        *[vectorize_tail] * 2,
        lambda: sch.unroll(loop),
        *[lambda: sch.cache_read(block, rng.choice([0, 0, 1]), scope)] * 2,
        lambda: sch.cache_write(block, 0, scope),
        lambda: sch.pack_layout(block, rng.randrange(2), rng.choice([1, 2, 4, 5])),
        lambda: sch.winograd(block),
        lambda: sch.set_scope(block, 0, scope),
        lambda: sch.storage_align(block, 0, rng.randrange(2), rng.choice([2, 8]), rng.randrange(2)),
        *[lambda: place(sch.compute_at, sch.get_consumers)] * 4,
        *[lambda: place(sch.reverse_compute_at, sch.get_producers)] * 4,
        lambda: sch.compute_inline(block),
        *[lambda: sch.reverse_compute_inline(block)] * 3,
        *[lambda: sch.decompose_reduction(block, loop)] * 2,
        *[lambda: sch.rfactor(rng.choice(loops[-2:]), rng.choice([0, -1]))] * 3,
        *[roll] * 5,
        lambda: sch.regroup(block),
        lambda: sch.tensorize(loop, rng.choice(sch.task.target.intrinsics)),
        *[annotate] * 2,
        *[unannotate] * 2,
        lambda: rng.choice([sch.enter_postproc, lambda: sch.get_child_blocks(loop)])(),
    ]
    rng.choice(steps)()
