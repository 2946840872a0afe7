"""What programs are made of. Each function adds one step, or the few that models often have together.

A new operator joins the fuzzer here, or in `writes.py` or `quantised.py`.
A new graph pass or fusion rule needs steps that give it something to do.
"""

import torch

from fuzzer.steps import SOME_RANK, WIDTHS, Unsuitable, one_of, operator
from fuzzer.writes import write_to_a_cache

_NUMBERS = ("2", "3", "-1", "0", "1", "0.5", "-1.5", "0.1", "1e-3", "100", "1000", "-0.0", "True")
_FLOAT_TYPES = ("float32", "float32", "float64", "float16", "bfloat16")


@operator(10)
def unary(b):
    options = """
        {x}.abs(); -{x}; {x}.relu(); {x}.tanh(); {x}.sigmoid(); {x}.clamp(-9, 9).exp(); {x}.clamp(-9, 9).exp2()
        {x}.sin(); {x}.cos(); {x}.erf(); {x}.clamp(-9, 9).expm1(); {x}.abs().log1p(); {x}.abs().sqrt(); {x}.sign()
        ({x}.abs() + 1).log(); {x}.abs().log2(); {x}.abs().log10(); {x}.abs().log2().floor(); {x}.abs().log10().ceil()
        ({x}.abs() + 1).rsqrt(); {x}.reciprocal(); {x}.floor(); {x}.ceil(); {x}.square(); {x} ** 3; {x}.abs() ** 1.5
        F.gelu({x}); F.gelu({x}, approximate="tanh"); F.silu({x}); F.mish({x}); F.elu({x}); F.softplus({x})
        F.leaky_relu({x}, 0.2); F.hardswish({number}); F.hardsigmoid({x}); F.hardtanh({x}); F.relu6({x}); F.celu({x})
        F.threshold({x}, 0.5, 2); {x}.isnan(); ~{x}; {x}.logical_not(); {x}.clone(); {x}.contiguous(); {x}.detach()
        {x}.round(); {x}.trunc(); {x}.frac(); {x}.round(decimals=1); {x}.nan_to_num(); {x}.isinf(); F.logsigmoid({x})
    """
    x = b.pick()
    # At NaN, the gradient of PyTorch's hardswish depends on whether a vector or a scalar loop comes to that element.
    one_of(b, options, x=x, number=f"{x}.nan_to_num(0, 9, -9)" if b.modes.autograd == "backward" else x)


@operator(7)
def with_a_number(b):
    options = """
        {x} + {n}; {x} * {n}; {n} - {x}; {x} / {n}; {x} / 2; {x} * {n} + {m}; {x} > {n}; {x} == {n}; {x} <= {n}
        {x}.clamp({n}, {m}); {x}.clamp(min={n}); {x}.clamp_max({n}); {x} // {n}; {x} % {n}; {x} & 6; {x} | 1
        {x} * {x}.numel(); {x}.add({n}, alpha=2); {x}.masked_fill({x} < 0, {n}); torch.where({x} > 0, {x}, {n})
        {x}.fmod({n}); {x}.div({n}, rounding_mode="trunc"); {x} << 2; {x} >> 1; torch.full_like({x}, {n})
    """
    one_of(b, options, x=b.pick(), n=b.rng.choice(_NUMBERS), m=b.rng.choice(_NUMBERS))


_BINARY = """
    {x} + {y}; {x} + {y}; {x} - {y}; {y} - {x}; {x} * {y}; {y} * {x}; {x} / {y}; {x} / ({y}.abs() + 1)
    torch.maximum({x}, {y}); torch.minimum({y}, {x}); {x} < {y}; {x} >= {y}; {x} != {y}; {x} ^ {y}; {x} // {y}
    torch.add({x}, {y}, alpha=3); torch.addcmul({x}, {y}, {x}, value=2); torch.where({y} > 0, {x}, {y})
    torch.logical_and({x}, {y}); {x}.clamp(min={y}); {x}.masked_fill({y} > 0, 2)
    F.mse_loss({x}, {y}.expand_as({x})); F.smooth_l1_loss({x}, {y}.expand_as({x}))
    F.soft_margin_loss({x}.tanh(), {y}.expand_as({x}).tanh().detach())
    F.huber_loss({x}, {y}.expand_as({x})); {x}.lerp({y}, 0.3); {x}.lerp({y}, {y}.sigmoid()); {x} % {y}; {x}.fmod({y})
"""


@operator(12)
def binary(b):
    one_of(b, _BINARY, x=(x := b.pick()), y=b.partner(x))


@operator(2)
def rows_of_flat_inputs(b):
    """Each has as many rows as its length allows, which may be one."""
    width, rng = b.rng.choice([2, 3, 4, 8]), b.rng
    rows = [rng.choice(WIDTHS) for _ in range(b.count)]
    lengths = [[[rng.choice([1, count, count]) * width] for count in rows] for _ in range(2)]
    x, y = (b.add(f"{b.input([each[0], each[0], *each[2:]], b.float)}.view(-1, {width})") for each in lengths)
    one_of(b, _BINARY, x=x, y=y)


@operator(3)
def conversion(b):
    x, integer = b.pick(), b.rng.choice(["int64", "int32", "int16", "int8", "uint8"])
    options = "{x}.to(torch.{f}); {x}.to(torch.{f}); {x}.bool()"
    # A float outside an integer type's range converts to anything.
    options += (
        "; {x}.nan_to_num().abs().clamp_max(99).to(torch.{i})" if x.dtype.is_floating_point else "; {x}.to(torch.{i})"
    )
    one_of(b, options, x=x, f=b.rng.choice(_FLOAT_TYPES), i=integer)


@operator(1)
def widened(b):
    """As a norm or a loss reads a half type in float32, more than once."""
    x = b.pick(SOME_RANK, floating=True)
    wide = b.add(f"{x}.to(torch.{'float32' if x.dtype.itemsize < 4 else 'float64'})")
    options = "{y} * {y}.square().mean(-1, True).add(1).rsqrt(); {y}.amax(0) + {y}.sum(0); {y}[[0]] - {y}.softmax(-1)"
    one_of(b, options, y=wide)


@operator(0.5)
def as_bytes(b):
    """Only of exact values, as the bytes would show each rounding."""
    one_of(b, "{x}.view(torch.uint8); {x}.amax(-1, keepdim=True).view(torch.uint8)", x=b.fresh(b.rng.randint(1, 3)))


@operator(10)
def view(b):
    x, rng = b.pick(SOME_RANK), b.rng
    options = """
        {x}.transpose({d}, {e}); {x}.permute({order}); {x}.unsqueeze({d}); {x}.squeeze({d}); {x}.flatten()
        {x}.reshape(-1, {x}.shape[-1]); {x}.reshape({x}.shape[0], -1); {x}.reshape(-1, {k})
        {x}.unflatten({d}, (-1, {k}))
        {x}.select({d}, {i}); {x}[..., 1:]; {x}[:-1]; {x}[::2]; {x}[..., :{k}]; {x}.narrow({d}, 0, 1)
        {x}.chunk(2, {d})[{i}]; {x}.unsqueeze(0).expand({k}, *{x}.shape); {x}.diagonal(0, {d}, {e})
        {x}.unfold({d}, 2, 1); {x}[..., : {x}.shape[-1] // 2]; {x}.view(-1)
    """
    order = rng.sample(range(x.rank), x.rank)
    one_of(b, options, x=x, d=b.dim(x), e=b.dim(x), order=order, k=rng.choice([2, 3, 4]), i=rng.choice([0, -1]))


@operator(7)
def reduction(b):
    x = b.pick()
    options = """
        {x}.sum({d}, {keep}); {x}.sum({d}, {keep}); {x}.mean({d}, {keep}); {x}.amax({d}, {keep}); {x}.amin({d}, {keep})
        {x}.var({d}, correction=0, keepdim={keep}); {x}.std({d}, keepdim={keep}); torch.var_mean({x}, {d})[{i}]
        {x}.max({d}, {keep})[{i}]; {x}.min({d}, {keep})[{i}]; {x}.argmax({d}, {keep}); {x}.argmin()
        {x}.sum(); {x}.mean(); {x}.max(); {x}.sum((0, -1), {keep}); {x}.any({d}); {x}.all({d}, {keep})
        {x} - {x}.mean({d}, True); {x} / ({x}.abs().amax({d}, True) + 1); {x}.logsumexp({d}, {keep})
        {x}.norm(2, {d}, {keep}); {x}.norm(1, {d}); torch.linalg.vector_norm({x}, torch.inf); F.normalize({x}, dim={d})
    """
    one_of(b, options, x=x, d=b.dim(x), keep=b.rng.random() < 0.5, i=b.rng.randrange(2))


@operator(4)
def normalisation(b):
    x, kind = b.pick(SOME_RANK, floating=True), b.rng.random()
    dtype = _type_of_a_norms_weights(b, x)
    if kind < 0.5:
        one_of(b, "{x}.softmax({d}); {x}.log_softmax({d}); F.rms_norm({x}, {x}.shape[-1:], eps=0.01)", x=x, d=b.dim(x))
    elif kind < 0.75:
        weight, bias = (b.weight([x.fixed_size(-1)], dtype, "normal") for _ in range(2))
        b.add(f"F.layer_norm({x}, {x}.shape[-1:], {weight}, {b.rng.choice([bias, None])}, 0.01)")
    elif x.rank > 1 and kind < 0.9:
        weight = b.weight([channels := x.fixed_size(1)], dtype, "normal")
        b.add(f"F.group_norm({x}, {b.rng.choice([1, 2, channels or 1])}, {b.rng.choice([weight, None])}, eps=0.01)")
    elif x.rank > 1:
        _batch_norm(b, x)


def _type_of_a_norms_weights(b, x):
    return torch.float32 if x.dtype.itemsize == 2 and b.rng.random() < 0.5 else x.dtype


def _batch_norm(b, x):
    channels, is_training, dtype = x.fixed_size(1), b.rng.random() < 0.15, _type_of_a_norms_weights(b, x)
    mean, variance = (f"{b.weight([channels], dtype, kind)}.detach()" for kind in ("small", "positive"))
    if b.modes.autograd == "backward":  # eager's backward pass reads stray memory unless they are contiguous
        mean, variance = f"{mean}.contiguous()", f"{variance}.contiguous()"
    gain, shift = (b.rng.choice([b.weight([channels], dtype, "normal")] * 3 + [None]) for _ in range(2))
    statistics = "None, None" if is_training else f"{mean}, {variance}"
    return b.add(f"F.batch_norm({x}, {statistics}, {gain}, {shift}, {is_training}, eps=0.01)")


def _linear(b, x, width=None, has_bias=None):
    width, has_bias = width or b.rng.choice(WIDTHS), b.rng.random() < 0.5 if has_bias is None else has_bias
    weight = b.weight([width, x.fixed_size(-1)], x.dtype)
    return b.add(f"F.linear({x}, {weight}, {b.weight([width], x.dtype) if has_bias else None})")


@operator(5)
def linear(b):
    _linear(b, b.pick(SOME_RANK, floating=True))


@operator(3)
def projections(b):
    """As attention's queries and keys are, of one tensor or of two."""
    x = b.pick((2, 3), floating=True) if b.rng.random() < 0.3 else b.fresh(b.rng.choice([2, 3]), b.float)
    width, has_bias = b.rng.choice(WIDTHS), b.rng.random() < 0.5
    first, second = (_linear(b, y, width, has_bias) for y in (x, b.sibling(x) if b.rng.random() < 0.7 else x))
    one_of(b, "{p} @ {q}.mT; torch.cat([{p}, {q}], -1); F.silu({p}) * {q}; {q}", p=first, q=second)


@operator(1.5)
def gated(b):
    x, width = b.pick((2, 3), floating=True), b.rng.choice(WIDTHS)
    gate, up = (_linear(b, x, width) for _ in range(2))
    one_of(b, "F.silu({g}) * {u}; {u} * F.gelu({g}); {g} - {u}", g=gate, u=up)


@operator(1)
def scaled_channels(b):
    """A short vector that takes some work, for a much larger tensor."""
    x = b.input([[9, 8, b.rng.choice(WIDTHS)]] * b.count, b.float)
    scale = b.input([shape[-1:] for shape in x.shapes], b.float, "positive")
    y = _linear(b, x, x.fixed_size(-1)) if b.rng.random() < 0.5 else x
    one_of(b, "{y} * {s}.rsqrt(); {y} * {s}.log() + {s}.sin(); {y} - {s}.exp()", y=y, s=scale)


@operator(2.5)
def rotary_projections(b):
    """As a decoder's layer begins: perhaps a norm, a few projections, and a rotation of each head's halves."""
    x, rng = b.pick((2, 3), floating=True), b.rng
    if rng.random() < 0.5:
        x = b.add(f"F.rms_norm({x}, {x}.shape[-1:], {b.weight([x.fixed_size(-1)], x.dtype, 'normal')}, 0.01)")
    half, has_bias = rng.choice([1, 2, 3, 4, 8, 16]), rng.random() < 0.3
    has_norms, heads = rng.random() < 0.4, []
    for _ in range(rng.randint(1, 3)):
        y = f"{_linear(b, x, 2 * half * rng.choice([1, 2, 3]), has_bias)}.unflatten(-1, (-1, {2 * half}))"
        heads.append(b.add(f"F.rms_norm({y}, [{2 * half}], eps=0.01)" if has_norms else y))
    cos, sin = (b.input([[shape[-2], 1, 2 * half] for shape in x.shapes], x.dtype, "normal") for _ in range(2))
    options = """
        {y} * {cos} + torch.cat([-{y}[..., {h}:], {y}[..., :{h}]], -1) * {sin}
        {y} * {cos} + torch.cat([-{y}[..., {h}:], {y}[..., :{h}]], -1) * {sin}
        torch.cat([{y}[..., :{h}] * {cos}[..., :{h}] - {y}[..., {h}:], {y}[..., {h}:] + {y}[..., :{h}] * 2], -1)
        {y}[..., :{h}].sigmoid() * {y}[..., {h}:]; torch.stack([-{y}[..., 1::2], {y}[..., ::2]], -1).flatten(-2)
    """
    for y in heads[:2]:
        rotated = one_of(b, options, y=y, h=half, cos=cos, sin=sin)
    if rng.random() < 0.4:
        write_to_a_cache(b, rotated)


@operator(5)
def product(b):
    x, width = b.pick(SOME_RANK, floating=b.rng.random() < 0.95), b.rng.choice(WIDTHS)
    is_batched, columns = b.rng.random() < 0.4, b.rng.choice([[width]] * 5 + [[]])
    y = b.input([[*shape[:-2] * (is_batched and bool(columns)), shape[-1], *columns] for shape in x.shapes], x.dtype)
    options = "{x} @ {y}; {x} @ {y}; {x} @ {y}" + "; {x} @ {x}.mT" * (x.rank > 1)
    if len(y.shapes[0]) == 2:  # spelt out, with further factors, as `regroup` takes it
        options += "; ({x}[..., None] * {y} * 0.5).sum(-2); ({x}[..., None] * {y} * {y}[:, :1]).sum(-2)"
        options += "; ({x}[..., None] * {y} * {y}[:, :1] ** 2).sum(-2)"
    options += "; torch.addmm({y}[0], {x}, {y}, beta=-2, alpha=0.5)" * (x.rank == 2)
    one_of(b, options, x=x, y=y)


@operator(2)
def attention(b):
    q, keys, width = b.pick((2, 3, 4), floating=True), b.rng.choice(WIDTHS), b.rng.choice(WIDTHS)
    k = b.input([[*shape[:-2], keys, shape[-1]] for shape in q.shapes], q.dtype, "normal")
    v = b.input([[*shape[:-2], keys, width if q.rank < 4 else shape[-1]] for shape in q.shapes], q.dtype)
    mask = b.input([[shape[-2], keys] for shape in q.shapes], q.dtype, "normal")
    options = """
        ({q} @ {k}.mT * 0.3).softmax(-1) @ {v}; ({q} @ {k}.mT + {m}).softmax(-1) @ {v}
        F.scaled_dot_product_attention({finite}, {k}, {v}, is_causal={causal})
        F.scaled_dot_product_attention({finite}, {k}, {v}, {m})
        F.scaled_dot_product_attention({finite}, {k}, {v}, dropout_p=1e-9, is_causal={causal})
    """
    finite = f"{q}.nan_to_num(0, 9, -9)" if q.name.startswith("v") else q  # of NaN, PyTorch's kernel may make zeros
    one_of(b, options, q=q, finite=finite, k=k, v=v, m=mask, causal=b.rng.random() < 0.5)


@operator(0.5)
def attention_within_ranges(b):
    """What `flex_attention` is traced as."""
    q, keys, block = b.pick((4,), floating=True), b.rng.choice([5, 40, 150]), b.rng.choice([1, 4, 16])
    k = b.input([[*shape[:2], keys, shape[3]] for shape in q.shapes], q.dtype, "normal")
    shapes = [[1, shape[1], -(-shape[2] // block)] for shape in q.shapes]
    starts, stops = (f"{b.input(shapes, torch.int64, (keys,) * b.count)}.int()" for _ in range(2))
    if b.modes.autograd == "backward":
        raise Unsuitable
    scores = f"torch.ops.torch_autosched.within_ranges({q} @ {k}.mT, {starts}, {stops}, {block})"
    b.add(f"torch.ops.aten._safe_softmax({scores}, -1) @ {k}")


@operator(1)
def convolution_and_norm(b):
    """In one step, so that nothing else reads the convolution and the norm can fold into it."""
    x, filters = b.pick((3, 4), floating=True), b.rng.choice([1, 3, 8])
    weight = b.weight([filters, x.fixed_size(1), *[b.rng.choice([1, 3])] * (x.rank - 2)], x.dtype)
    bias, gain, shift = (b.rng.choice([b.weight([filters], x.dtype), None]) for _ in range(3))
    statistics = ", ".join(f"{b.weight([filters], x.dtype, kind)}.detach().clone()" for kind in ("small", "positive"))
    b.add(f"F.batch_norm(F.conv{x.rank - 2}d({x}, {weight}, {bias}, padding=1), {statistics}, {gain}, {shift})")


@operator(3)
def convolution(b):
    x, rng = b.pick(b.rng.choice([(3,), (4,), (4,), (4,)]), floating=True), b.rng
    channels, window = x.fixed_size(1), [rng.choice([1, 3, 3, 2])] * (x.rank - 2)
    groups = rng.choice([1, 1, 1, channels or 1])
    filters, is_transposed = groups * rng.choice([1, 2, 3, 8]), rng.random() < 0.1
    sides = [channels, filters // groups] if is_transposed else [filters, channels // groups]
    weight, bias = b.weight([*sides, *window], x.dtype), rng.choice([b.weight([filters], x.dtype), None])
    settings = f"stride={rng.choice([1, 1, 2])}, padding={rng.choice([0, 1, 1])}, groups={groups}"
    y = b.add(f"F.conv{'_transpose' * is_transposed}{x.rank - 2}d({x}, {weight}, {bias}, {settings})")
    if rng.random() < 0.4:
        _batch_norm(b, y)


@operator(1.5)
def mobile_block(b):
    """Layers that each feed only the next, and so can be one task."""
    rng = b.rng
    x = b.input([[rng.choice([1, 2]), 4, rng.choice([4, 7]), rng.choice([5, 8])]] * b.count, b.float)
    x = b.add(f"{x}.contiguous(memory_format=torch.channels_last)")
    for layer in rng.choice(["pwp", "pw", "wp", "pp"]):
        channels = x.fixed_size(1)
        if layer == "p":
            filters = rng.choice([4, 16, 20])
            call = f"F.conv2d({x}, {b.weight([filters, channels, 1, 1], x.dtype)}, {b.weight([filters], x.dtype)})"
        elif rng.random() < 0.3:
            call = f"F.max_pool2d({x}, 3, {rng.choice([1, 2])}, 1)"
        else:
            weight = b.weight([channels, 1, 3, 3], x.dtype)
            call = f"F.conv2d({x}, {weight}, None, {rng.choice([1, 2])}, 1, 1, {channels})"
        x = b.add(call + rng.choice(["", ".relu()", ".tanh()"]))


@operator(1)
def narrow_layers(b):
    x = _linear(b, b.pick((2, 3), floating=True))
    if b.rng.random() < 0.5:
        _linear(b, b.add(f"F.gelu({x})"))
    else:
        options = "F.layer_norm({x}, [{n}]); F.rms_norm({x}, [{n}], eps=0.01); {x}.softmax(-1)"
        one_of(b, options, x=x, n=x.fixed_size(-1))


@operator(1.5)
def pooling(b):
    options = """
        F.max_pool2d({x}, 2); F.max_pool2d({x}, 3, 2, 1); F.avg_pool2d({x}, 2, ceil_mode=True)
        F.avg_pool2d({x}, 3, 1, 1, count_include_pad=False); F.adaptive_avg_pool2d({x}, 1)
        {x}.contiguous(memory_format=torch.channels_last); F.adaptive_avg_pool2d({x}, (3, 2))
        F.adaptive_max_pool2d({x}, 2); F.max_pool3d({x}, 2, 1, 1); F.avg_pool3d({x}, 2, 2, 1)
        F.adaptive_avg_pool3d({x}, 2); F.adaptive_max_pool3d({x}, (1, 2, 3))
    """
    one_of(b, options, x=b.pick((3, 4), floating=True))


@operator(2)
def resizing(b):
    options = """
        F.interpolate({x}, scale_factor=2); F.interpolate({x}, 5, mode="nearest-exact")
        F.interpolate({x}, 3, mode="area"); F.interpolate({x}, scale_factor=1.5, mode={linear!r})
        F.interpolate({x}, 7, mode={linear!r}, align_corners=True); F.interpolate({x}, 6, mode="bicubic")
        F.interpolate({x}, (3, 2), mode={smooth!r}, antialias=True)
        F.interpolate({x}, None, 1.5, {smooth!r}, antialias=True)
        F.pad({x}, (1, 2, 0, 1), "reflect"); F.pad({x}, (2, 1, 3, 0), "replicate")
        F.pixel_shuffle({x}, 2); F.pixel_unshuffle({x}, 2); F.prelu({x}, {slopes})
    """
    x = b.pick((3, 4), floating=True)
    slopes = b.weight([b.rng.choice([1, x.fixed_size(1)])], x.dtype)
    linear, smooth = "linear" if x.rank == 3 else "bilinear", b.rng.choice(["bilinear", "bicubic"])
    one_of(b, options, x=x, linear=linear, smooth=smooth, slopes=slopes)


@operator(2)
def scan(b):
    options = """
        {x}.cumsum({d}); {x}.cumsum({d}); {x}.clamp(-2, 2).cumprod({d}); {x}.logcumsumexp({d})
        {x}.detach().topk({k}, {d}, {largest})[0]
    """  # PyTorch leaves open which of equal elements `topk` takes, and so its positions and its gradient
    one_of(b, options, x=(x := b.pick(SOME_RANK)), d=b.dim(x), k=b.rng.randint(1, 3), largest=b.rng.random() < 0.7)


@operator(5)
def gathering(b):
    x, count, kind = b.pick(SOME_RANK), b.rng.choice([1, 1, 2, 5]), b.rng.random()
    if b.rng.random() < 0.3:  # as from logits at a temperature
        x = b.add(f"{_linear(b, x) if x.dtype.is_floating_point else x} / 2")
    dim = b.dim(x) % x.rank if kind < 0.8 else 0
    limits = tuple(shape[dim] for shape in x.shapes)
    if kind < 0.5:
        index = b.input([[*shape[:dim], count, *shape[dim + 1 :]] for shape in x.shapes], torch.int64, limits)
        one_of(
            b, "{x}.gather({d}, {i}); {x}.gather({d}, {i}); {x}.log_softmax({d}).gather({d}, {i})", x=x, d=dim, i=index
        )
    else:
        index = b.input([[count]] * b.count, torch.int64, limits)
        options = "{x}.index_select({d}, {i})" if dim else "{x}[{i}]; {x}[{i} - 1]; F.embedding({i}, {x})"
        one_of(b, options, x=x, d=dim, i=index)


@operator(1)
def bags(b):
    table, mode = b.pick((2,), floating=True), b.rng.choice(["sum", "mean", "max"])
    ids = b.input([[3, b.rng.choice([1, 2, 5])]] * b.count, torch.int64, tuple(shape[0] for shape in table.shapes))
    options = """
        F.embedding_bag({i}, {t}, mode={mode!r}); F.embedding_bag({i}, {t}, mode={mode!r}, padding_idx=0)
        F.embedding_bag({i}.flatten(), {t}, torch.arange(4, device={i}.device) // 2 * 2, mode={mode!r})
    """
    one_of(b, options, i=ids, t=f"{table}.nan_to_num()", mode=mode)  # PyTorch's maximum sees only some NaNs


@operator(1)
def table_rows(b):
    """A few rows of a long table, by token or by position; or the gradient of that."""
    table, length = b.weight([b.rng.choice([5, 13, 33]), b.rng.choice(WIDTHS)], b.float), b.rng.choice([1, 3, 4])
    count = table.fixed_size(0)
    counted = f"torch.arange({length}, device={table}.device)[None] + {b.rng.choice([0, 1])}"
    rows = counted if b.rng.random() < 0.6 else b.input([[2, length]] * b.count, torch.int64, (count,) * b.count)
    padding = b.rng.choice([None, None, 0, 2])
    picked = b.add(f"F.embedding({rows}, {table}, {padding})")
    if b.modes.autograd != "backward":
        padding = -1 if padding is None else padding
        b.add(f"torch.ops.aten.embedding_dense_backward({picked}.sin(), {rows}, {count}, {padding}, False)")


@operator(1)
def layer_gradients(b):
    """Those of a linear layer's weights and bias."""
    grad = b.pick((2,), floating=True)
    x = b.input([[shape[0], 5] for shape in grad.shapes], grad.dtype)
    one_of(b, "{x}.t() @ {g}; {g}.t() @ {x}", x=x, g=grad)
    b.add(f"{grad}.sum(0, keepdim={b.rng.random() < 0.5})")


@operator(2)
def cross_entropy(b):
    x = b.pick((2,), floating=True)
    if b.rng.random() < 0.5:  # so that only the loss sees the logits
        weight, bias = b.weight([width := b.rng.choice(WIDTHS), x.fixed_size(1)], x.dtype), b.weight([width], x.dtype)
        labels = b.input([shape[:1] for shape in x.shapes], torch.int64, (width,) * b.count)
        b.add(f"F.cross_entropy(F.linear({x}, {weight}, {b.rng.choice([bias, None])}), {labels}, ignore_index=1)")
        return
    labels = b.input([shape[:1] for shape in x.shapes], torch.int64, tuple(shape[1] for shape in x.shapes))
    reduction = b.rng.choice(["mean", "sum", "none"])
    b.add(f"F.cross_entropy({x}, {labels}, ignore_index={b.rng.choice([-100, 1])}, reduction={reduction!r})")


@operator(1)
def one_token(b):
    """As a classifier's last layer, of which only one row is kept."""
    y = _linear(b, b.pick((2, 3), floating=True))
    y = one_of(b, "{y}.tanh(); F.layer_norm({y}, {y}.shape[-1:], eps=0.01); {y} * {z}", y=y, z=b.partner(y))
    b.add(f"{y}[..., {b.rng.choice([0, -1])}, :]")


@operator(4)
def moving(b):
    x = b.pick(SOME_RANK)
    options = """
        torch.cat([{x}, {y}], {d}); torch.cat([{y}, {x}, {x}], {d}); torch.stack([{x}, {y}], {d}); {x}.flip({d})
        F.pad({x}, (1, 2)); F.pad({x}, (2, -1), value=3); {x}.repeat(2, *[1] * ({x}.dim() - 1), 2)
        {x}.tril(); {x}.triu(1); F.glu({x}, {d}); {x}.roll(1, {d}); {x}.roll(2)
    """
    one_of(b, options, x=x, y=b.partner(x), d=b.dim(x))


@operator(2)
def constant(b):
    options = """
        {x} + torch.arange({x}.shape[-1], device={x}.device); {x} * torch.full((1,), 3, device={x}.device)
        {x} - torch.linspace(0, 1, {x}.shape[-1], device={x}.device).cos(); torch.ones_like({x}); {x}.new_zeros(3)
        {x} * (torch.ones(1, 3, device={x}.device) @ torch.full((3, 1), 0.3, device={x}.device))[0]
        {x} * {x}.new_ones(()); {x} + {x}.new_zeros(1, dtype=torch.int32)
        {x}[torch.arange(len({x}), device={x}.device)]
    """
    one_of(b, options, x=b.pick(SOME_RANK))


@operator(1.5)
def of_weights_alone(b):
    x = b.pick(SOME_RANK, floating=True)
    options = "{x} * {w}.softmax(0); {x} + {w}.exp() / {w}.abs().sum(); {x} * {w}[:1]"
    one_of(b, options, x=x, w=b.weight([x.fixed_size(-1)], x.dtype))


@operator(2)
def random_numbers(b):
    """Eager draws others, so either they do not show in the result, or their seed is an input."""
    x, seed = b.pick(SOME_RANK, floating=True), b.input([[2]] * b.count, torch.int32, "whole")
    options = """
        F.dropout({x}, 1e-9); F.dropout({x}, 1e-9); {x} * (torch.rand_like({x}) < 1)
        {x} + torch.bernoulli({x}.new_ones(()))
        torch.where(torch.randn({x}.shape, device={x}.device) < 9, {x}, 0)
        {x} * torch.ops.torch_autosched.uniform({seed}, {x}.shape)
    """
    one_of(b, options, x=x, seed=seed)


@operator(2)
def left_to_pytorch(b):
    x = b.pick(SOME_RANK)
    one_of(b, "{x}.cummax({d})[0]; {x}.sort({d})[0]; {x}.atan(); {x}.asinh()", x=x, d=b.dim(x))


@operator(1.5)
def again(b):
    """An earlier step, as layers repeat the work on a mask."""
    if not b.steps:
        raise Unsuitable
    first = b.rng.choice(b.steps)
    b.add(f"{b.add(first.source)} + {first.name}")


HEAVY = (reduction, normalisation, linear, product, attention, convolution, gathering)
LIGHT = (unary, with_a_number, binary)
