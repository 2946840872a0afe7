"""Random computations on awkward tensors, and random sequences of primitives to apply to them."""

import copy
from contextlib import suppress
from functools import partial
from itertools import permutations
from math import prod

import torch
import torch.nn.functional as F

import torch_autosched as tas
from torch_autosched.lowering.build import lower
from torch_autosched.lowering.ir.contraction import as_contraction
from torch_autosched.lowering.ir.tree import loops_around
from torch_autosched.lowering.schedule.deviations import centre_of_deviations
from torch_autosched.lowering.schedule.winograd import sliding_windows
from torch_autosched.own_operators import attention
from torch_autosched.search.rules.contraction import fastest_instruction
from torch_autosched.search.rules.rows import LONG_ROW

SIZES = (1, 2, 3, 5, 7, 8, 13, 16, 17, 19, 33)
_MORE_ONES = 0.1  # a loop over one element is a special case in most primitives
_MOST_INTERPRETED_STEPS = 1500
_LARGEST_TRITON_TILE = 1 << 16  # Triton takes over ten minutes and 5 GB to compile the largest that it allows
_MOST_UNROLLED = 64  # GCC takes minutes over more copies of a nest that it unrolls further


def _product_of_halves(a, b):
    return a.float() @ b.float().t()


def _product_of_bytes(a, b):
    return torch._int_mm(a, b.t())


def _with_4_bits(codes, scales, x):
    return x @ ((torch.stack([codes & 15, codes >> 4], -1).flatten(1).to(x.dtype) / 8 - 1) * scales).t()


def _rotated(a, b, turn):
    y = a @ b
    return y * turn + torch.cat([-y[:, y.shape[1] // 2 :], y[:, : y.shape[1] // 2]], 1)


def _siblings_after_a_norm(a, v, w):
    x = a * a.square().mean(1, keepdim=True).add(1).rsqrt()
    return (x @ v).tanh(), x @ w


def _grouped_heads(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def _momentum(weight, speed, grad):
    new_speed = weight * 0.1 + speed * 0.9 + grad
    return weight.sub_(new_speed), speed.copy_(new_speed)


def _gradients_of_a_norm(grad, x, mean, rstd, weight):
    return torch.ops.aten.native_layer_norm_backward(grad, x, x.shape[1:], mean, rstd, weight, weight, [True] * 3)


def _gradients_of_attention(grad, output, total, query, key, value):
    return attention.backward(grad, output, total, total, query, key, value, None, None, 0.0, True, 0.1)


def _attention_with_dropout(query, key, value, seed):
    return attention.forward(query, key, value, None, seed, 0.3, False, None)


_NEEDING_DENSE_TENSORS = (_grouped_heads, _gradients_of_a_norm)  # strides pick or mislead PyTorch's kernel

# Each function with its arguments' dimensions, in order of first use. One that gives several tasks is passed over.
# An argument after "=" is written to. One after "@" holds distinct positions below n, and one after "%" any.
# "~" makes it channels-last, and "+" at least 1, as a row's statistics must be for its weights to stay below 1.
# One after "-" holds int8, and one after "^" uint8.
WORKLOADS = [
    (lambda a, b: a @ b, "mk kn"),
    (lambda a, b: a.bmm(b), "bmk bkn"),
    (lambda c, a, b: torch.addmm(c, a, b).relu(), "n mk kn"),
    (lambda a, b, w: (a[:, :, None] * b * w[:, None]).sum(1), "mk kn k"),
    (lambda a, b, w: (a[:, :, None] * b * w[:, None] ** 2).sum(1), "mk kn k"),
    *[(lambda a, b, c: (a[:, :, None] * b * c[:, None] * 0.5).sum(1), "mk kn mn")] * 15,
    (lambda a, b: (a * 9).to(torch.int8).int() @ (b * 9).to(torch.int8).int(), "mk kn"),
    *[(_product_of_halves, "mk nk")] * 22,
    *[(_product_of_bytes, f"{sign}mq -nq") for sign in "-^"] * 2,
    *[(_product_of_bytes, f"{sign}s4 -t4") for sign in "-^"] * 7,
    *[(lambda w, x: x @ (w.to(x.dtype) / 128).t(), "-nk mk")] * 2,
    *[(_with_4_bits, "^nk n1 md")] * 3,
    (lambda a: a.float().to(torch.float8_e4m3fn).to(a.dtype).sum(1), "mk"),
    (lambda a, b: a.float().to(torch.float8_e5m2).to(a.dtype) @ b, "mk kn"),
    *[(lambda w, at, x: x.bmm(w[at]), "nkt %s smk")] * 2,
    (lambda a, b: (a @ b).t().contiguous() * 2, "mk kn"),
    (lambda a, b: (a + b).tanh() * 3 - 1, "bmn n"),
    (lambda a: (a.cos().permute(2, 0, 1).reshape(-1) + 1).abs(), "bmn"),
    (lambda a: (b := a.sin(), (b * 2 + 1).sum(1)), "mk"),
    (lambda a: (a * a + 1).sum((0, 2)), "bmk"),
    (lambda a: (a - 1).amax(0).neg(), "km"),
    (lambda a: (a + 1).mean(), "mk"),
    *[(lambda a: (a * 0.5).softmax(-1), "mk")] * 5,
    *[(lambda a: a.log_softmax(1), "bkm")] * 3,
    (lambda a: (a * 3).softmax(0).sum(1), "km"),
    (lambda a, w: F.layer_norm(a + 1, a.shape[-1:], w, eps=0.1), "mk k"),
    (lambda a: (a > 0).sum(0) * 3, "km"),
    (lambda a, w: F.conv1d(a, w, padding=w.shape[-1] // 2, stride=2).relu(), "1bm nbb"),
    # Winograd's algorithm applies to these alone.
    *[(lambda a, w: F.conv2d(a, w, padding=1) * 2, "1bmn bb33")] * 5,
    *[(lambda a, w: F.conv2d(a, w, padding=1).relu(), "cbst cb33")] * 13,
    (lambda a: F.pad(a.sin() + 1, (2, 3, 1, 0), value=2.0) * 2, "mn"),
    (lambda a: torch.cat([a + 1, a.cos()], 1).argmax(1), "mn"),
    (F.scaled_dot_product_attention, "1bmk 1bnk 1bnk"),
    (lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True), "1bmk 1bmk 1bmk"),
    (_grouped_heads, "14bk 12nk 12nk"),
    *[(lambda a, v, w: (a @ v).relu() * (a @ w), "mk kn kn")] * 3,
    *[(lambda a, v, w: (a @ v, (a @ w).tanh()), "mk kn kt")] * 2,
    *[(_siblings_after_a_norm, "bk kn kt")] * 2,
    *[(_rotated, "mk kh mh")] * 2,
    (lambda a: (a.sin(), a[:1].cos()), "mn"),
    (lambda a: (b := a.sin()).sum(1, keepdim=True) + b.amax(1, keepdim=True) * b, "mk"),
    *[(lambda a: a.var(1, correction=0), "mk")] * 9,
    (lambda a: a.var((0, 2), correction=0), "bmk"),
    (lambda a: a.softmax(1), "bL"),
    (lambda a: F.group_norm(a, 2, eps=0.1), "~b4PP"),
    (lambda a: F.max_pool2d(a, 3, 2, 1), "bcmn"),
    (lambda a: F.avg_pool2d(a, 3, 1, 1).relu(), "~bcmn"),
    (lambda a, b, held: held.copy_(a @ b), "mk kn =mn"),
    (lambda a, b, held, at: held.index_copy_(0, at, a @ b), "sk km =nm @s"),
    (lambda a, held, at: held.index_copy_(1, at, a.softmax(1)), "ms =mn @s"),
    (lambda a, at: (a[at] * 2).sum(1), "nk @s"),
    *[(lambda a, d=d: a.sin().cumsum(d), "bmn") for d in (1, 2)],
    (lambda a: a.logcumsumexp(0), "mn"),
    (lambda a, held, at: held.index_add(0, at, a * 2), "sm nm %s"),
    (lambda a, held, at: held.scatter_reduce(1, at.expand_as(a), a.cos(), "amax"), "ms mn %s"),
    *[(_momentum, "=mn =mn mn")] * 2,
    *[(_gradients_of_a_norm, "mk mk m1 m1 k")] * 3,
    *[(_gradients_of_attention, "1bmk 1bmk +1bm 1bmk 1bmk 1bmk")] * 2,
    *[(_attention_with_dropout, "1bmk 1bnk 1bnk %2")] * 2,
]


def random_workload(rng, target):
    """A task, the function that it computes, and arguments for both."""
    while True:
        function, layout = rng.choice(WORKLOADS)
        sizes = _sizes(rng)
        plain = "1bnk" in layout or "1bmk" in layout or function in _NEEDING_DENSE_TENSORS
        if "@" in layout and sizes["s"] > sizes["n"]:
            continue
        if function is _product_of_halves:  # in whole pairs, side by side
            args = tuple(torch.randn(sizes[rows], 2 * sizes["k"]).bfloat16() for rows in "mn")
        else:
            args = tuple(_argument(rng, dims, sizes, plain) for dims in layout.split())
        torch.compiler.reset()
        tasks = tas.extract_tasks(function, args, target=target)
        if len(tasks) == 1 and _is_whole(tasks[0], function, args):
            return tasks[0], function, args


def _sizes(rng):
    sizes = {str(size): size for size in range(1, 5)} | {name: rng.choice(SIZES[:3]) for name in "bc"}
    sizes |= {name: rng.choice(SIZES[:6]) for name in "st"}
    sizes |= {name: 1 if rng.random() < _MORE_ONES else rng.choice(SIZES) for name in "mnk"}
    sizes |= {"d": 2 * sizes["k"], "q": 4 * sizes["k"]}  # for values that share a byte, or a word
    # For heads that have two halves, and for reductions that the rules take in parts.
    return sizes | {"h": rng.choice([2, 4, 8, 32]), "L": LONG_ROW + rng.choice([0, 77]), "P": rng.choice([23, 24])}


def _argument(rng, dims, sizes, plain):
    shape = [sizes[name] for name in dims.lstrip("=@%~+-^")]
    if dims[0] in "-^":
        return torch.randint(256, shape, dtype=torch.uint8).view(torch.int8 if dims[0] == "-" else torch.uint8)
    if dims.startswith("+"):
        return torch.rand(shape) + 1
    if dims.startswith("%"):
        return torch.tensor(rng.choices(range(sizes["n"]), k=shape[0]), dtype=torch.int32 if "2" in dims else None)
    if dims.startswith("@"):
        return torch.tensor(rng.sample(range(sizes["n"]), *shape))
    if dims.startswith("~"):
        return torch.randn(shape).contiguous(memory_format=torch.channels_last)
    return _awkward(rng, shape, plain, may_repeat=not dims.startswith("="))


def _is_whole(task, function, args):
    wanted = function(*copies(args))
    destinations = {write.source: write.destination for write in task.program.writes}
    results = [destinations.get(buffer, buffer).shape for buffer in task.program.returned]
    has_its_results = results == [tensor.shape for tensor in (wanted if isinstance(wanted, tuple) else [wanted])]
    return has_its_results and [buffer.shape for buffer in task.signature.arguments] == [arg.shape for arg in args]


def copies(args):
    """With the same strides and offsets, for a function that may write to them."""
    return copy.deepcopy(args)


def _awkward(rng, shape, plain, may_repeat):
    form = "dense" if plain else rng.choice(["dense", "dense", "permuted", "sliced", *["expanded"] * may_repeat])
    if form == "permuted":
        return torch.randn(shape[::-1]).permute(*reversed(range(len(shape))))
    if form == "sliced":
        return torch.randn(*shape[:-1], 2 * shape[-1] + 3)[..., 1 : 2 * shape[-1] + 1 : 2]
    return torch.randn(1, *shape[1:]).expand(shape) if form == "expanded" else torch.randn(shape)


def random_schedule(rng, task):
    """The longest start of a random sequence that the target can run, or None."""
    sch, best = tas.Schedule(task, rng.getrandbits(31), debug=True), None
    if rng.random() < 0.25:
        space = rng.choice(tas.RuleSpace().generate(task)).trace
        with suppress(tas.ScheduleError):
            space.with_decisions(dict.fromkeys(space.decisions)).simplified().apply(sch)
    elif windowed := [block for block in sch.state.blocks if sliding_windows(block.compute) and rng.random() < 0.8]:
        sch.winograd(sch.get_block(windowed[0].name))
    elif task.target.is_triton and rng.random() < 0.15:
        with suppress(tas.ScheduleError):
            sums = [block for block in sch.state.blocks if block.compute.reducer == "add"]
            _stream(rng, trial := sch.copy(), trial.get_block(rng.choice(sums or sch.state.blocks).name))
            sch = trial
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
    if rng.random() < 0.5:
        with suppress(tas.ScheduleError):
            sch.flip_sign(block, rng.randrange(2))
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


def _stream(rng, sch, block):
    """Random steps seldom leave a sum's loops as stream-K needs them."""
    node, loops = sch.get(block), sch.get_loops(block)
    spatial = [loop for loop in loops if sch.get(loop).var in node.spatial_vars]
    reducing = [loop for loop in loops if sch.get(loop).var in node.reduce_vars]
    if spatial and reducing:
        grid, lanes = zip(*(sch.split(loop, [None, rng.choice([2, 4, 16])]) for loop in spatial))
        steps, terms = sch.split(reducing[-1], [None, rng.choice([1, 2, 16])])
        sch.reorder(*grid, *reducing[:-1], steps, *lanes, terms)
        sch.fuse(*grid)
        for loop in (*lanes, terms):
            sch.vectorize(loop)
    sch.stream_k(block, rng.randint(2, 7))


def can_run(sch):
    try:
        lower(sch.mod)
    except tas.LoweringError:
        return False
    nests = [loops_around(block) for block in sch.state.blocks]
    steps = sum(prod(loop.extent for loop in loops if loop.kind != "vector") for loops in nests)
    tile = max(prod(loop.extent for loop in loops if loop.kind == "vector") for loops in nests)
    return not sch.task.target.is_triton or (steps <= _MOST_INTERPRETED_STEPS and tile <= _LARGEST_TRITON_TILE)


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

    def any_block():
        return sch.get_block(rng.choice(sch.state.blocks).name)

    def join_launch():
        later, earlier = sorted((block, any_block()), key=lambda b: -sch.state.blocks.index(sch.get(b)))
        sch.join_launch(later, earlier)

    def compute_with():
        node = sch.get(block)
        alike = [b for b in sch.state.blocks if b is not node and b.compute.points == node.compute.points]
        sch.compute_with(sch.get_block(rng.choice(alike or [node]).name), loop)

    def merge():
        ours, theirs = ((sch.get_loops(one) or [None])[0] for one in (block, any_block()))
        if ours and theirs and sch.get(ours).extent != sch.get(theirs).extent:
            ours, theirs = (sch.split(outer, [2, None])[0] for outer in (ours, theirs))
        sch.merge(ours, theirs)

    def recompute():
        shared = [b for b in sch.state.blocks if len(sch.state.consumers(b)) > 1]
        source = sch.get_block(rng.choice(shared).name) if shared else block
        readers = sch.get_consumers(source)
        sch.recompute(source, rng.sample(readers, min(len(readers), rng.randint(1, 2))))

    def factor_deviations():
        for total, squares in permutations(sch.state.blocks, 2):
            if centre_of_deviations(squares.compute, total.compute):
                reducing = [n for n in sch.get_loops(sch.get_block(total.name)) if sch.get(n).var in total.reduce_vars]
                parts = sch.split(rng.choice(reducing or [None]), [None, rng.choice([2, 3, 4, 8])])
                partial = sch.rfactor(rng.choice(parts), rng.choice([0, -1]))
                return sch.factor_deviations(sch.get_block(squares.name), partial)

    def unroll():
        if loop is None or sch.get(loop).extent <= _MOST_UNROLLED:
            sch.unroll(loop)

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
        unroll,
        *[lambda: sch.cache_read(block, rng.choice([0, 0, 1]), scope)] * 2,
        lambda: sch.cache_write(block, 0, scope),
        *[lambda: sch.pack_layout(block, rng.randrange(2), rng.choice([1, 2, 4, 5]))] * 2,
        lambda: sch.winograd(block),
        lambda: sch.set_scope(block, 0, scope),
        lambda: sch.storage_align(block, 0, rng.randrange(2), rng.choice([2, 8]), rng.randrange(2)),
        *[lambda: place(sch.compute_at, sch.get_consumers)] * 3,
        lambda: place(partial(sch.compute_at, as_box=True), sch.get_consumers),
        *[lambda: place(sch.reverse_compute_at, sch.get_producers)] * 4,
        *[compute_with] * 6,
        *[recompute] * 4,
        *[merge] * 5,
        *[join_launch] * 5,
        lambda: sch.add_unit_loop(block),
        *[factor_deviations] * 10,
        lambda: sch.compute_inline(block),
        *[lambda: sch.reverse_compute_inline(block)] * 3,
        *[lambda: sch.decompose_reduction(block, loop)] * 2,
        *[lambda: sch.rfactor(rng.choice(loops[-2:]), rng.choice([0, -1]))] * 3,
        lambda: sch.stream_k(block, rng.randint(2, 7)),
        lambda: _stream(rng, sch, block),
        *[roll] * 9,
        lambda: sch.regroup(block),
        lambda: sch.flip_sign(block, rng.randrange(2)),
        lambda: sch.tensorize(loop, rng.choice(sch.task.target.intrinsics)),
        *[annotate] * 2,
        *[unannotate] * 3,
        lambda: rng.choice([sch.enter_postproc, lambda: sch.get_child_blocks(loop)])(),
    ]
    rng.choice(steps)()
