"""Quantised products: as ATen's operators, as users write them by hand, and as torchao traces them."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.lowering.build import load, lower
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.space.default import default_schedule

aten = torch.ops.aten
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def generated(function, args, target, database, **options):
    """All of it is."""
    fast = tas.optimize(function, args, target=target, trials=0, library=False, database=database, **options)
    assert not fast.report.to_dict()["fallbacks"]
    return fast


def codes(*shape, dtype=torch.int8):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, dtype=dtype)


def assert_near(actual, expected, tolerance):
    """Relative to the typical result, since one that cancels to nothing has the same rounding as the others."""
    assert actual.dtype == expected.dtype
    actual, expected = actual.cpu().double(), expected.cpu().double()
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance * float(expected.std()))


def last_digit(dtype):
    return {torch.float32: 2e-5, torch.bfloat16: 2**-7}[dtype]


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
def test_float8_conversions_are_pytorchs_bit_for_bit(dtype, target, database, launches):
    every = torch.arange(256, dtype=torch.uint8).view(dtype)
    ordered = every.float().nan_to_num(0, 0, 0).sort()[0]
    ties = (ordered[1:] + ordered[:-1]) / 2
    limits = torch.tensor([464, 465, 480, 61439, 61440, 1e30, torch.inf, torch.nan, 1e-40])
    values = torch.cat([ordered, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), limits, -limits])

    def convert(values, every):
        return values.to(dtype), values.to(dtype).float() * 2, every.float()

    args = on_target(target, (values, every))
    for actual, expected in zip(generated(convert, args, target, database)(*args), convert(values, every)):
        torch.testing.assert_close(actual.cpu().float(), expected.float(), rtol=0, atol=0, equal_nan=True)
        is_number = ~expected.float().isnan()
        assert torch.equal(actual.cpu().float().signbit()[is_number], expected.float().signbit()[is_number])
    assert launches


class IntegerLayer(nn.Linear):
    def __init__(self, depth, width):
        super().__init__(depth, width)
        self.weight = nn.Parameter(codes(width, depth), requires_grad=False)
        self.weight[:2] = torch.tensor([[-128], [127]])

    def forward(self, x):
        return torch._int_mm(x, self.weight.T)


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize(("rows", "width", "depth"), [(37, 72, 136), (24, 16, 2600)])
def test_integer_sums_are_exact_at_the_extremes(rows, width, depth, freeze, target, database, launches):
    layer, x = IntegerLayer(depth, width).eval(), codes(rows, depth)
    x[:2] = torch.tensor([[-128], [127]])
    expected = x.long() @ layer.weight.long().T
    x, layer = on_target(target, x), layer.to(on_target(target, x).device)
    assert torch.equal(generated(layer, (x,), target, database, freeze=freeze)(x).cpu().long(), expected) and launches


@pytest.mark.parametrize("scales", ["tensor", "row", "1x128 by 128x128", "1x128 by 1x128"])
@pytest.mark.parametrize("right", [E4M3, E5M2])
def test_scaled_products(scales, right, target, database, launches):
    if "128" in scales and target != "cuda":
        pytest.skip("PyTorch has blocks of scales on a GPU alone")
    shapes = {"tensor": [(), ()], "row": [(40, 1), (1, 144)], "1x128 by 128x128": [(40, 4), (4, 2)]}
    of_a, of_b = (torch.rand(shape) + 0.5 for shape in shapes.get(scales, [(40, 4), (4, 144)]))
    if "128" in scales:  # as cuBLAS wants them
        of_a, of_b = of_a.T.contiguous().T, of_b.T.contiguous().T if "128x128" in scales else of_b

    def layer(a, b, of_a, of_b, bias):
        return torch._scaled_mm(a, b.T, of_a, of_b, out_dtype=torch.bfloat16).relu() + bias

    factors = torch.randn(40, 512).to(E4M3), torch.randn(144, 512).to(right)
    args = on_target(target, (*factors, of_a, of_b, torch.randn(144).bfloat16()))
    fast = generated(layer, args, target, database)
    assert_near(fast(*args), layer(*args), last_digit(torch.bfloat16))
    (task,) = tas.extract_tasks(layer, args, target=target)
    assert launches and task.program.precision == ("ieee" if target == "cpu" else "float8")


class Weights(nn.Module):
    """A linear layer whose weights are stored in one of several ways."""

    def __init__(self, kind, width, depth, dtype, device):
        super().__init__()
        self.kind, groups = kind, depth // 32
        scales = torch.rand(width, groups if "4" in kind else 1) / 50 + 0.01
        zeros = torch.randn(width, groups) / 50
        if kind == "packed 4":
            scales = torch.stack([scales.T, zeros.T], -1)
            if device.type == "cpu":
                weight = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (width, depth)).int(), 1)
            else:
                weight = aten._convert_weight_to_int4pack(codes(width, depth // 2, dtype=torch.uint8).to(device), 8)
        elif kind == "float8":
            weight = torch.randn(width, depth).to(E4M3)
        elif kind == "4 in bytes":
            weight = codes(width, depth // 2, dtype=torch.uint8)
        elif kind == "4 in int32":
            weight = codes(width, depth // 8, dtype=torch.int32)
        else:
            weight = codes(width, depth)
        self.register_buffer("weight", weight.to(device))
        self.register_buffer("scales", scales.to(device, dtype))
        self.register_buffer("bias", torch.randn(width).to(device, dtype))

    def product(self, x):
        weight, scales = self.weight, self.scales
        match self.kind:
            case "int8":
                return F.linear(x, weight.to(x.dtype)) * scales.T
            case "float8":
                return F.linear(x, weight.to(x.dtype) * scales)
            case "packed 8":
                return aten._weight_int8pack_mm(x, weight, scales[:, 0])
            case "packed 4":
                return (aten._weight_int4pack_mm if x.is_cuda else aten._weight_int4pack_mm_for_cpu)(
                    x, weight, 32, scales
                )
            case "4 in bytes":
                unpacked = torch.stack([weight & 15, weight >> 4], -1)
            case _:
                unpacked = weight[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32, device=x.device) & 15
        return F.linear(x, ((unpacked.view(len(weight), -1, 32).to(x.dtype) - 8) * scales[..., None]).flatten(1))

    def forward(self, x):
        return F.gelu(self.product(x) + self.bias)


KINDS = ["int8", "float8", "packed 8", "packed 4", "4 in bytes", "4 in int32"]


@pytest.mark.parametrize("rows", [1, 21])
@pytest.mark.parametrize("kind", KINDS)
def test_weights_are_unpacked_inside_their_product(kind, rows, target, database, launches):
    dtype = torch.bfloat16 if target == "cuda" else torch.float32
    x = on_target(target, torch.randn(rows, 256, dtype=dtype))
    layer = Weights(kind, 80 if rows > 1 else 576, 256, dtype, x.device).eval()
    fast = generated(layer, (x,), target, database, freeze=True)
    assert_near(fast(x), layer(x), 2 * last_digit(dtype))
    assert launches

    (task,) = tas.extract_tasks(layer, (x,), target=target, freeze=True)
    lowered = tas.build(default_schedule(task)).lowered
    stored = [buffer for part in lowered.parts for buffer in (*part.inputs, *part.outputs, *part.workspaces)]
    assert max(buffer.span * buffer.dtype.bytes for buffer in stored) == layer.weight.nbytes or rows > 1
    assert not any(buffer.dtype.bytes > 1 and buffer.span >= 256 * len(layer.bias) for buffer in stored)


def torchao_config(scheme):
    quantization = pytest.importorskip("torchao.quantization")
    match scheme:
        case "int8 dynamic":
            return quantization.Int8DynamicActivationInt8WeightConfig()
        case "int8 weights":
            return quantization.Int8WeightOnlyConfig()
        case "float8 weights":
            return quantization.Float8WeightOnlyConfig()
        case "float8 dynamic":
            return quantization.Float8DynamicActivationFloat8WeightConfig(granularity=quantization.PerRow())
        case "4 bits for a GPU":
            return quantization.Int4WeightOnlyConfig(group_size=32, int4_packing_format="tile_packed_to_4d")
        case "4 bits for a CPU":
            from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

            return PrototypeInt4WeightOnlyConfig(group_size=32)
    return quantization.IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=quantization.PerGroup(32))


ANYWHERE = ["int8 dynamic", "int8 weights", "float8 weights", "4 bits in int8"]
SCHEMES = [
    *(pytest.param("cpu", scheme, marks=pytest.mark.slow) for scheme in (*ANYWHERE, "4 bits for a CPU")),
    *(pytest.param("cuda", one, marks=pytest.mark.gpu) for one in (*ANYWHERE, "float8 dynamic", "4 bits for a GPU")),
]


@pytest.mark.parametrize(("target", "scheme"), SCHEMES)
@torch.no_grad()
def test_a_llama_from_torchao(target, scheme, database, launches):
    import transformers as hf

    config = torchao_config(scheme)
    from torchao.quantization import quantize_

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    ids = on_target(target, torch.randint(64, (2, 12)))
    dtype = torch.bfloat16 if target == "cuda" else torch.float32
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=64, use_cache=False, **sizes)).eval().to(ids.device, dtype)
    exact = model(ids).logits.float()
    quantize_(model, config)
    expected = model(ids).logits.float()

    fast = generated(model, (ids,), target, database, freeze=True)
    # A last digit of attention's can move a value by a whole step of the next quantisation. So the model as a whole
    # can be held only to a part of that error, but each kernel, on the same inputs as PyTorch, to its last digit.
    allowed = max((expected - exact).norm() / 2, last_digit(dtype) * exact.norm())
    assert (fast(ids).logits - expected).norm() <= allowed
    products = [row for row in tas.compare(fast, ids) if "mm" in row.name]
    assert products and all(row.error <= last_digit(dtype) for row in products)
    assert launches and fast.report.to_dict()["generated_flop_share"] > 0.99


def integer_layer(x, weight, scales):
    scale = x.abs().amax(1, True) / 127
    return torch._int_mm((x / scale).round().to(torch.int8), weight.T) * scale * scales


def float8_layer(x, weight, scales):
    scale = x.float().abs().amax(1, True) / 448
    return torch._scaled_mm((x / scale).to(E4M3), weight.T, scale, scales, out_dtype=torch.bfloat16)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*KINDS, "int8 by int8", "float8 by float8"])
def test_all_that_the_cpus_rules_make_passes_the_check(kind):
    """At sizes where weights are streamed, with one row, a few, and enough for panels."""
    rng = random.Random(0)
    for rows in (1, 5, 37):
        torch.compiler.reset()
        x, scales = torch.randn(rows, 320), torch.rand(1, 432)
        if kind in KINDS:
            tasks = tas.extract_tasks(Weights(kind, 432, 320, x.dtype, x.device), (x,), target="cpu", freeze=True)
        elif kind == "int8 by int8":
            tasks = tas.extract_tasks(integer_layer, (x, codes(432, 320), scales), target="cpu")
        else:
            tasks = tas.extract_tasks(float8_layer, (x, torch.randn(432, 320).to(E4M3), scales), target="cpu")
        for task in tasks:
            cases, passed = make_cases(task.program, "cpu"), 0
            for space in tas.RuleSpace().generate(task):
                resampled = space.trace.with_decisions(dict.fromkeys(space.trace.decisions))
                for trace in (space.trace, resampled):
                    with suppress(tas.ScheduleError, tas.LoweringError):
                        lowered = lower(trace.simplified().apply(tas.Schedule(task, rng.getrandbits(31))).mod)
                        assert [check(lowered, load(lowered), case) for case in cases] == [None] * len(cases)
                        passed += 1
            assert passed


@pytest.mark.parametrize("quads", [None, "int8_quads", "uint8_int8_quads"])
@pytest.mark.parametrize("flags", [(), ("-march=native",)], ids=["plain C", "this processor"])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_each_processor_gets_the_signs_that_its_instruction_takes(dtype, flags, quads):
    def definition(op, a, b):
        op.result(lambda i, j, k: a[i, k].to(torch.int32) * b[j, k].to(torch.int32), over=[72])

    a, b = codes(19, 72, dtype=dtype), codes(37, 72)
    task = tas.define_task("product", definition, [a, b], [torch.empty(19, 37, dtype=torch.int32)], target="cpu")
    cpu = replace(task.target.cpu, multiplies_quads=quads, compiler_flags=flags)
    sch = default_schedule(replace(task, target=replace(task.target, limits=cpu)))
    assert f"'{quads or ('int8_quads' if dtype is torch.int8 else 'uint8_int8_quads')}'" in sch.trace.as_python()
    assert torch.equal(tas.build(sch)(a, b).long(), a.long() @ b.long().T)


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8 dynamic", "4 bits for a CPU"])
@torch.no_grad()
def test_a_model_from_torchao_is_exported_and_packaged(scheme, database, tmp_path, launches):
    config = torchao_config(scheme)
    from torchao.quantization import quantize_

    model, x = nn.Sequential(nn.Linear(128, 256), nn.ReLU()).eval(), torch.randn(9, 128)
    quantize_(model, config)
    fast = tas.optimize(model, (x,), trials=2, library=False, freeze=True, database=database)
    fast.export(tmp_path / "kernels.json")
    tas.package(fast, tmp_path / "model.package")
    served = tas.optimize(model, (x,), kernels=tmp_path / "kernels.json", strict=True, library=False, freeze=True)
    for way in (served, tas.load(tmp_path / "model.package")):
        launches.clear()
        assert_near(way(x), model(x), last_digit(x.dtype))
        assert launches
    assert (tmp_path / "model.package").stat().st_size < 4 * 128 * 256
