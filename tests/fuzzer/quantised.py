"""Steps with quantised factors, and those of a mixture of experts."""

import torch

from fuzzer.steps import WIDTHS, Unsuitable, one_of, operator

_FLOAT8 = ("torch.float8_e4m3fn", "torch.float8_e5m2")


def _rows(b, depth, dtype, ranks=(2,)):
    """An earlier value if it has that depth, else a new input."""
    x = b.pick(ranks, floating=True)
    if x.dtype is dtype and {shape[-1] for shape in x.shapes} == {depth}:
        return x
    return b.input([[*shape[:-1], depth] for shape in x.shapes], dtype)


@operator(0.7)
def through_float8(b):
    options = "{x}.to({t}).to({x}.dtype); {x}.to({t}).float() * 2; {x}.to({t}).flatten().double(); {x}.to({t})"
    one_of(b, options, x=f"{b.pick(floating=True)}.detach()", t=b.rng.choice(_FLOAT8))


@operator(1.5)
def integer_product(b):
    """Of codes that are inputs, or with each row quantised on the way, perhaps for two layers."""
    x, rng = b.pick((2,), floating=True), b.rng
    if rng.random() < 0.5:
        x = _rows(b, rng.choice([8, 16, 36]), b.float)
    if rng.random() < 0.3:
        codes, scale = b.input(x.shapes, rng.choice([torch.int8, torch.uint8]), "whole"), 0.5
    else:
        x = b.add(f"{x}.detach().float().nan_to_num(0, 9, -9)")
        scale = b.add(f"torch.maximum(-{x}.amin(1, True), {x}.amax(1, True)).clamp(min=0.01) / 127")
        codes = f"({x} / {scale}).round().clamp(-128, 127).to(torch.int8)"
    for _ in range(rng.choice([1, 1, 2])):
        weight = b.weight([rng.choice(WIDTHS), x.fixed_size(1)], torch.int8, "whole")
        options = "torch.ops.torch_autosched.int8_mm({c}.to(torch.int8), {w}.t()) * {s}"
        # With one term to each sum, or with expanded rows, oneDNN's product leaves its result unwritten.
        if x.fixed_size(1) > 1:
            product = "torch._int_mm({c}.contiguous(), {w}.t())"
            options += f"; {product} * {{s}}; {product}.float().relu() * {{s}}"
        one_of(b, options, c=codes, w=weight, s=scale)


@operator(0.7)
def scaled_product(b):
    x, width, rng = _rows(b, 16, b.float), b.rng.choice([16, 32]), b.rng
    weight, is_by_row = b.weight([width, 16], b.float), rng.random() < 0.5
    shapes = ([[shape[0], 1] for shape in x.shapes], [[1, width]] * b.count) if is_by_row else [[[]] * b.count] * 2
    scales = ", ".join(f"{b.input(each, torch.float32, 'positive')}.detach().contiguous()" for each in shapes)
    left, right = (f"{factor}.detach().clamp(-99, 99).contiguous()" for factor in (x, weight))
    factors = f"{left}.to({_FLOAT8[0]}), {right}.to({rng.choice(_FLOAT8)}).t()"
    b.add(f"torch._scaled_mm({factors}, {scales}, out_dtype=torch.bfloat16, use_fast_accum={rng.random() < 0.5})")


@operator(2)
def quantised_weights(b):
    depth, width, rng = b.rng.choice([8, 32, 64]), b.rng.choice([3, 16, 17, 32]), b.rng
    x, kind = _rows(b, depth, b.float, (1, 2, 3)), rng.choice(["int8", "int8", "nibbles", "packed 8", "packed 4"])
    if kind == "int8":
        codes, scales = b.weight([width, depth], torch.int8, "whole"), b.weight([width, 1], x.dtype)
        options = """
            F.linear({x}, {c}.to({x}.dtype)) * {s}[:, 0]; F.linear({x}, {c}.to({x}.dtype) * {s}).relu()
            F.linear({x}, ({c} - 3) * {s}, {s}[:, 0]); F.silu({x} @ ({c} * {s}).t()) * ({x} @ ({s} * (1 + {c})).t())
        """
    elif kind == "nibbles":
        codes, scales = b.weight([width, depth // 2], torch.uint8, "whole"), b.weight([width, 2, 1], x.dtype)
        unpacked = f"torch.stack([{codes} & 15, {codes} * 37 >> 4], -1).reshape({width}, 2, -1)"
        options = f"F.linear({x}, (({unpacked}.to({x}.dtype) - 8) * {scales}).flatten(1))"
    elif depth < 32 or width % 16 or x.rank != 2 or b.modes.autograd == "backward":
        raise Unsuitable  # PyTorch's own kernels would read past their operands
    elif kind == "packed 8":
        codes, scales = b.weight([width, depth], torch.int8, "whole"), b.weight([width], x.dtype)
        options = "torch._weight_int8pack_mm({x}.contiguous(), {c}.contiguous().clone(), {s}.contiguous().clone())"
    else:
        codes, scales = b.weight([width, depth // 2], torch.uint8, "whole"), b.weight([depth // 32, width, 2], x.dtype)
        options = "torch._weight_int4pack_mm_for_cpu({x}.contiguous(), ({c} * 37).contiguous(), 32, {s}.contiguous())"
    one_of(b, options, x=x, c=codes, s=scales)


@operator(1.5)
def experts(b):
    """Rows that are sorted by their experts, go through one or two layers of those, and are put back."""
    rng, count = b.rng, b.rng.choice([2, 3, 5])
    x = b.input([[shape[0], 8] for shape in b.pick((1, 2, 3)).shapes], torch.bfloat16, "normal")
    chosen = b.input([shape[:1] for shape in x.shapes], torch.int64, (count,) * b.count)
    up, down = b.weight([count, 16, 8], x.dtype), b.weight([count, 8, 8], x.dtype)
    if rng.random() < 0.25:
        codes = b.weight([count, 16, 8], torch.int8, "whole")
        options = "{x}[:, None] @ {w}[{e}].mT; {x}[:, None] @ ({c} * {w}[..., :1])[{e}].mT; {w}[{e}] @ {x}[..., None]"
        one_of(b, options, x=x, w=up, c=codes, e=chosen)
        return
    if b.modes.autograd == "backward":
        raise Unsuitable  # PyTorch's gradient wants a multiple of 8 rows in each group
    order = b.add(f"{chosen}.sort(stable=True)[1]")
    ends = b.add(f"{chosen}.float().histc({count}, 0, {count - 1}).cumsum(0, dtype=torch.int32)")
    y = b.add(f"torch._grouped_mm({x}[{order}], {up}.contiguous().mT, {ends})")
    if rng.random() < 0.7:
        options = "(lambda g, u: F.silu(g) * u)(*{y}.chunk(2, -1)); {y}[:, :8].tanh() + {x}; {y}[:, 8:] * {x}[:1]"
        hidden = one_of(b, options, y=y, x=x)
        y = b.add(f"torch._grouped_mm({hidden}.contiguous(), {down}.contiguous(), {ends})")
    one_of(b, "torch.zeros_like({y}).index_copy(0, {o}, {y}); {y}[{o}]; {y}.sum(0)", y=y, o=order)
