"""Mixtures of experts: grouped products whose groups' sizes are known only at run time."""

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target

import torch_autosched as tas
from torch_autosched.search.space.default import default_schedule

DEPTH, WIDTH, EXPERTS = 32, 48, 5


def layers(rows, up, down, ends):
    gate, value = torch._grouped_mm(rows, up.mT, ends).chunk(2, -1)
    return torch._grouped_mm(F.silu(gate) * value, down.mT, ends)


def arguments(count):
    shapes = (count, DEPTH), (EXPERTS, 2 * WIDTH, DEPTH), (EXPERTS, DEPTH, WIDTH)
    return [torch.randn(shape, dtype=torch.bfloat16) / 4 for shape in shapes]


def routings(count):
    """Even; all to the first or the last; with empty groups between; and ending on the edges of blocks."""
    every = [[count * (n + 1) // EXPERTS for n in range(EXPERTS)], [count] * 5, [0, 0, 0, 0, count]]
    every += [[1, 1, count - 1, count - 1, count], [16, 16, 32, 33, count]]
    return [torch.tensor(ends, dtype=torch.int32).clamp(max=count) for ends in every]


def assert_near(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=2**-6, atol=2**-6 * float(expected.std()))


def left_to_pytorch(fast):
    return {fallback["op"] for fallback in fast.report.to_dict()["fallbacks"]}


@pytest.mark.parametrize("count", [4, 48, 75])
def test_one_set_of_kernels_serves_every_routing(count, target, database, launches):
    calls = on_target(target, [(*arguments(count), ends) for ends in routings(count)])
    fast = tas.optimize(layers, calls[0], target=target, trials=0, library=False, database=database)
    for call in calls:
        assert_near(fast(*call), layers(*call))
    assert len(launches) >= len(calls) and not left_to_pytorch(fast)


@torch.no_grad()
def test_the_number_of_rows_may_vary(target, database, launches):
    calls = on_target(target, [(*arguments(count), routings(count)[3]) for count in (40, 3, 17, 64)])
    shapes = [{0: torch.export.Dim("rows", max=64)}, None, None, None]
    options = {"target": target, "trials": 0, "library": False, "database": database}
    fast = tas.optimize(layers, calls[0], dynamic_shapes=shapes, **options)
    for call in calls:
        assert_near(fast(*call), layers(*call))
    assert len(launches) >= len(calls) and not any("mm" in name for name in left_to_pytorch(fast))


@pytest.mark.parametrize("is_grouped", [False, True])
def test_quantised_experts_are_picked_before_they_are_widened(is_grouped, target, database, launches):
    def layer(rows, codes, scales, routing):
        weights = (codes.to(rows.dtype) * scales).mT
        return torch._grouped_mm(rows, weights, routing) if is_grouped else rows[:, None] @ weights[routing]

    codes = torch.randint(-128, 128, (EXPERTS, 256, DEPTH), dtype=torch.int8)
    routing = routings(20)[0] if is_grouped else torch.randint(EXPERTS, (20,))
    args = on_target(target, (arguments(20)[0], codes, torch.rand(EXPERTS, 256, 1).bfloat16(), routing))
    fast = tas.optimize(layer, args, target=target, trials=0, library=False, database=database)
    assert_near(fast(*args), layer(*args))
    assert launches and not left_to_pytorch(fast)
    for task in tas.extract_tasks(layer, args, target=target):
        lowered = tas.build(default_schedule(task)).lowered
        assert all(buffer.span < codes.numel() for buffer in (*lowered.outputs, *lowered.workspaces))


def mixture(name):
    import transformers as hf

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "use_cache": False}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
    if name == "mixtral":
        return hf.MixtralForCausalLM(hf.MixtralConfig(num_local_experts=4, **sizes))
    experts = {"num_experts": 6, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 48}
    return hf.Qwen2MoeForCausalLM(hf.Qwen2MoeConfig(**experts, **sizes))


@pytest.mark.parametrize(
    "target", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("name", "dtype", "tokens"),
    [("mixtral", torch.bfloat16, 24), ("qwen", torch.float32, 24), ("qwen", torch.float32, 1)],
)
@torch.no_grad()
def test_a_mixture_from_transformers(name, dtype, tokens, target, database, launches):
    ids = on_target(target, torch.randint(64, (1, tokens)))
    model = mixture(name).eval().to(ids.device, dtype)
    model.set_experts_implementation("grouped_mm" if tokens > 1 else "batched_mm")
    for parameter_name, parameter in model.named_parameters():
        if ".mlp." in parameter_name:  # or the experts would hardly show, and the routing would be all ties
            parameter.normal_(std=0.2)
    fast = tas.optimize(model, (ids,), target=target, trials=0, library=False, freeze=True, database=database)
    actual, expected = fast(ids).logits.float(), model(ids).logits.float()
    assert (actual - expected).norm() <= (2**-6 if dtype is torch.bfloat16 else 1e-5) * expected.norm()
    assert launches and left_to_pytorch(fast) <= {"aten.sort.default"}
