"""Steps that write: scatters, caches, updates and other changes in place."""

import torch

from fuzzer.steps import SOME_RANK, WIDTHS, Unsuitable, one_of, operator


@operator(3)
def scattering(b):
    """Several values may have one place."""
    x, rng = b.pick(SOME_RANK), b.rng
    dim, length = b.dim(x) % x.rank, rng.choice(WIDTHS)
    held = b.input([[*shape[:dim], length, *shape[dim + 1 :]] for shape in x.shapes], x.dtype)
    limits, is_whole = (length,) * b.count, rng.random() < 0.5
    at = b.input([shape if is_whole else [shape[dim]] for shape in x.shapes], torch.int64, limits)
    by_element = """
        {h}.scatter_add({d}, {i}, {x}); torch.zeros_like({h}).scatter_add({d}, {i}, {x}); {h}.scatter({d}, {i}, 2)
        {h}.scatter_reduce({d}, {i}, {x}, {reduce!r}, include_self={keeps})
    """
    by_slice = """
        {h}.index_add({d}, {i}, {x}); torch.zeros_like({h}).index_add({d}, {i}, {x}, alpha=2)
        {h}.transpose(0, {d}).index_put(({i} - 1,), {x}.transpose(0, {d}), accumulate=True); {h}.index_fill({d}, {i}, 3)
        {h}.select_scatter({x}.select({d}, 0), {d}, -1); {h}.slice_scatter({x}.narrow({d}, 0, 1), {d}, 0, 1)
    """
    settings = {"reduce": rng.choice(["sum", "mean", "amax", "amin"]), "keeps": rng.random() < 0.5}
    one_of(b, by_element if is_whole else by_slice, h=held, d=dim, i=at, x=x, **settings)


@operator(3)
def write(b):
    x = b.pick()
    # Frozen weights are changed between calls. An operand that overlaps its destination gives any result.
    if any(tensor.untyped_storage().data_ptr() in b.weight_addresses for tensor in x.tensors):
        raise Unsuitable
    options = """
        {x}.mul_(2); {x}.add_({y}.clone()); {x}.relu_(); {x}.copy_({y}.clone()); {x}.zero_(); {x}.clamp_(0, 1)
        {x}.masked_fill_({y} > 0, 1); {x}[..., :1].fill_(3); {x}[::2].neg_()
    """
    one_of(b, options, x=x, y=b.partner(x, x.dtype))


@operator(0.3)
def update(b):
    """As an optimizer's step: each of a few tensors is changed by way of the others' old or new values."""
    rng, count = b.rng, b.input([[]] * b.count, torch.float32, "positive")
    rate = b.add(f"1 - 0.5 ** {count}.add_(1)")
    options = """
        {x}.lerp_({y}, 0.1); {x}.mul_(0.9).add_({y} + {z}); {x}.addcmul_({y}, {y}, value=0.5); {x}.sub_({y} * {rate})
        {x}.addcdiv_({y}, {z}.abs().sqrt() + 1); {x}.copy_({y}.tanh() - {z}); {x} * {y}
        (torch._foreach_add_([{x}, {y}], [{z}, {z}], alpha=2), {x})[1]
        (torch._foreach_mul_([{x}, {y}], {rate}), {y})[1]
    """
    for _ in range(rng.randint(1, 3)):
        shapes, dtype = b.fresh(dtype=b.float).shapes, b.float
        tensors = [b.input(shapes, dtype) for _ in range(3)]
        for _ in range(rng.randint(2, 4)):
            one_of(b, options, rate=rate, **dict(zip("xyz", rng.sample(tensors, 3))))


@operator(3)
def cache(b):
    write_to_a_cache(b, b.pick(SOME_RANK))


def write_to_a_cache(b, x):
    """The cache is longer than `x` along one axis. Its old values may be read before the write, and its new after."""
    dim, spare = b.dim(x) % x.rank, b.rng.choice([0, 1, 3, 8])
    counts = [shape[dim] for shape in x.shapes]
    shapes = [[*shape[:dim], shape[dim] + spare, *shape[dim + 1 :]] for shape in x.shapes]
    held, at = b.input(shapes, x.dtype), b.distinct_positions(counts, [count + spare for count in counts])
    if b.modes.autograd == "backward":  # a leaf may not be written
        held = b.add(f"{held}.clone()")
    if b.rng.random() < 0.25:
        one_of(b, "{c} * 2; {c}.sum({d}); {c}.transpose(0, -1)", c=held, d=dim)
    options = """
        {c}.index_copy_({d}, {i}, {x}); {c}.index_copy_({d}, {i}, {x})
        {c}.narrow({d}, {start}, {x}.shape[{d}]).copy_({x})
        {c}.transpose(0, {d}).index_put_(({i},), {x}.transpose(0, {d})); {c}.index_add_({d}, {i}, {x})
        {c}.scatter_({d}, {i}.view(-1, {ones}).expand_as({x}), {x}); {c}.select({d}, -1).copy_({x}.select({d}, 0))
        {c}.narrow({d}, {start}, {x}.shape[{d}]).add_({x}); {c}.index_fill_({d}, {i}, 2)
    """
    ones = "1, " * (x.rank - 1 - dim)
    one_of(b, options, c=held, d=dim, i=at, x=x, start=b.rng.randint(0, spare), ones=ones)
    if b.rng.random() < 0.5:
        one_of(b, "{c} + 1; {c}.amax({d}); {c} @ {c}.mT", c=held, d=dim)
