"""A compiled graph relies only on what Dynamo guards or we check, never on what happened to hold in the example."""

from contextlib import nullcontext

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from helpers import on_target
from torch import nn

import torch_autosched as tas
from torch_autosched.graph.passes import editor

R = torch.randn


@pytest.fixture
def options(target, database):
    return {"target": target, "trials": 0, "library": False, "database": database}


@pytest.fixture
def compiled(options):
    return lambda function, dynamic=None, **more: torch.compile(
        function, backend="autosched", dynamic=dynamic, options=options | more
    )


@pytest.fixture
def device(target):
    return "cuda" if target == "cuda" else "cpu"


@pytest.mark.parametrize("dynamic", [True, None])
def test_a_run_time_size_of_one_is_broadcast(compiled, dynamic, device, launches):
    def function(a, b):
        return a.view(-1, 4) * b.view(-1, 4)

    fast = compiled(function, dynamic)
    for count, lengths in enumerate([(8, 8), (4, 12), (4, 16), (12, 4), (12, 12)], 1):
        a, b = (R(length, device=device) for length in lengths)
        assert torch.equal(fast(a, b), function(a, b)) and len(launches) == count


@pytest.mark.parametrize("target", ["cpu"])
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.addmm(a[::3], b[:, None], b[None]),
        lambda a, b: torch.where(a[2:] > 0, b, 1),
        lambda a, b: b.clone().copy_(a[: len(a) // 2]),
        lambda a, b: b.outer(b)[a[2:].gt(0).long(), b.gt(0).long()],
    ],
    ids=["bias", "where", "copy", "positions"],
)
def test_so_is_that_of_any_operand(compiled, function, launches):
    a, b = R(3), R(7)
    torch.testing.assert_close(compiled(function, dynamic=True)(a, b), function(a, b))
    assert launches


@torch.no_grad()
def test_a_slice_of_merged_linears_is_not_viewed_across_its_gaps(options, device, launches):
    q, k, head = (nn.Linear(*sizes, device=device) for sizes in [(7, 18), (7, 6), (6, 2)])

    def function(x):
        return head(q(x).unflatten(-1, (3, 6))), k(x).sum(-1)

    fast = torch.compile(function, backend="autosched", dynamic=True, options=options | {"freeze": True})
    x = R(33, 1, 7, device=device)
    with torch.no_grad():
        torch.testing.assert_close(fast(x), function(x))
    assert launches


def test_linears_are_merged_only_if_their_inputs_are_the_same_in_every_call(options, device, launches):
    q, k, x = nn.Linear(8, 8, device=device), nn.Linear(8, 8, device=device), R(2, 5, 8, device=device)

    def function(a, b):
        return q(a) @ k(b).mT

    fast = torch.compile(function, backend="autosched", options=options | {"freeze": True})
    for a, b in [(x[0], x[0]), (x[0], x[1])]:
        launches.clear()
        torch.testing.assert_close(fast(a, b), function(a, b))
        assert launches


def test_constants_are_not_computed_under_the_callers_autocast(options, device, launches):
    def function(x):
        with torch.autocast(device, enabled=False):
            return x * (torch.full((4, 4), 1.001, device=device) @ torch.full((4, 4), 1.003, device=device))

    x = R(4, 4, device=device)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(tas.optimize(function, (x,), **options)(x), function(x))
    assert launches


def test_a_backward_pass_inside_autocast_keeps_the_forwards_types(compiled, device, launches):
    def function(a, b):
        return torch.linalg.solve_triangular(a.sin(), b, upper=True).cos()

    a, b = (R(4, 4, device=device) / 8 + torch.eye(4, device=device)).requires_grad_(), R(4, 4, device=device)
    loss, (expected,) = compiled(function)(a, b).sum(), torch.autograd.grad(function(a, b).sum(), a)
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(torch.autograd.grad(loss, a)[0], expected)
    assert len(launches) > 2


@pytest.mark.parametrize("target", ["cpu"])
def test_a_fake_version_that_lies_is_named(compiled):
    @torch.library.custom_op("assumptions::shorter", mutates_args=())
    def shorter(x: torch.Tensor) -> torch.Tensor:
        return x[:2].clone()

    shorter.register_fake(torch.empty_like)
    with pytest.raises(tas.AutoschedError, match=r"returned shape \[2\].*register_fake"):
        compiled(lambda x: shorter(x) * 2)(R(5000))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_logarithms_are_exact_at_the_powers_of_their_base(compiled, dtype, device, launches):
    twos, tens = torch.arange(-120, 120, dtype=dtype), torch.arange(11, dtype=dtype)
    found = compiled(lambda a, b: (a.log2(), b.log10()))(twos.exp2().to(device), (10**tens).to(device))
    assert torch.equal(found[0].cpu(), twos) and torch.equal(found[1].cpu(), tens) and launches


def test_forward_mode_and_vmap_after_a_plain_call(options, device, launches):
    def function(x):
        return x.sin() * 2

    x, direction = R(2, 5, device=device)
    fast = tas.optimize(function, (x,), **options)
    assert fast(x).shape == (5,) and launches
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(fast(forward_ad.make_dual(x, direction))).tangent
    torch.testing.assert_close(tangent, x.cos() * 2 * direction)
    torch.testing.assert_close(torch.func.jvp(fast, (x,), (direction,))[1], tangent)
    torch.testing.assert_close(torch.vmap(fast)(x.expand(3, 5)), function(x).expand(3, 5))


@pytest.mark.parametrize(
    ("function", "dtype", "shape"),
    [
        (lambda x: x.clamp(-1000, 1000), torch.int8, (6,)),
        (lambda x: x.clamp(-1000, 1000), torch.int8, (100, 100)),
        (lambda x: x.masked_fill(x > 0, -1e9), torch.float16, (6,)),
        (lambda x: F.pad(x, (1, 1), value=300), torch.uint8, (6,)),
        (lambda x: x.relu(), torch.bool, (6,)),
        (lambda x: F.threshold(x, 0, 1000), torch.int8, (6,)),
        (lambda x: x.log_softmax(0).gather(0, x[:2]), torch.int64, (6,)),
        (lambda x: F.glu(x), torch.int32, (6,)),
        (lambda x: x.argmax(), torch.bool, (6,)),
        (lambda x: x + torch.full((6,), 1000, dtype=x.dtype), torch.int8, (6,)),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_what_eager_rejects_raises(compiled, function, dtype, shape):
    x = torch.ones(shape, dtype=dtype)
    with pytest.raises(RuntimeError) as eagers:
        function(x)
    with pytest.raises(RuntimeError) as ours:
        compiled(function)(x)
    assert type(ours.value) is type(eagers.value) or "Dynamo" in str(ours.value)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(x, 2),
        lambda x: F.instance_norm(x),
        lambda x: x.roll(1, 1) * 2,
        lambda x: x.roll((1, x.shape[2]), (1, 2)) * 2,
        lambda x: F.batch_norm(x.flatten(2), x[0, :, 0, 0], x[1, :, 0, 0].abs()),
        lambda x: F.batch_norm(x[..., ::2], None, None, training=True),
        lambda x: (x * 9).int() // torch.arange(1, 16, device=x.device).view(3, 5),
        lambda x: x.softmax(1),
        lambda x: F.pad(x, (1, 1)).flip(2),
        lambda x: x.amax(3, keepdim=True),
        lambda x: torch.cat([x, x.mean(1, keepdim=True)], 1),
    ],
)
def test_a_channels_last_input_gives_eagers_strides(compiled, function, target, launches):
    x = on_target(target, R(2, 4, 3, 5).contiguous(memory_format=torch.channels_last))
    torch.testing.assert_close(compiled(function)(x), function(x), check_stride=True)
    assert launches


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_convolutions_inner_layout_does_not_leak_through_pytorchs_operators(options, device, launches, dynamic):
    def function(x, w, divisor):
        return F.conv2d(x, w, padding=1) // divisor  # of floats, which is left to PyTorch

    def integers(*shape):
        return torch.randint(1, 5, shape, device=device).float()

    calls = [(integers(5, 13, 2, width), integers(2, 13, 1, 1), integers(5, 2, 4, 1)) for width in (3, 6)]
    fast = tas.optimize(function, calls[0], dynamic=dynamic, **options)
    for args in calls[: 1 + dynamic]:
        torch.testing.assert_close(fast(*args), function(*args), check_stride=True)
    assert launches


def test_an_axis_of_size_one_has_a_real_stride(compiled, options, device, launches):
    def function(x):
        return x.amax(1, keepdim=True).view(torch.uint8)

    x = R(3, 5, device=device)
    assert torch.equal(compiled(function)(x), function(x)) and launches
    tasks = tas.extract_tasks(function, (x,), target=options["target"])
    assert tas.tune(tasks, **options)[0].kernel(x).stride() == (1, 1)


def test_the_graph_may_be_retained(options, device, launches):
    x = R(5, device=device, requires_grad=True)
    fast = tas.optimize(lambda a: a.sin().sin(), (x,), **options)
    loss = fast(x).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    torch.testing.assert_close(x.grad, 2 * x.sin().cos() * x.cos())
    assert len(launches) == 3


def test_what_follows_a_gather_takes_no_producer_of_its_table(compiled, device, launches):
    def function(x, w, labels):
        h = x @ w
        return h, -(h / 2).gather(1, labels)

    args = R(4, 6, device=device), R(6, 5, device=device), torch.tensor([[0], [4], [2], [2]], device=device)
    torch.testing.assert_close(compiled(function)(*args), function(*args))
    assert launches


@torch.no_grad()
def test_a_forward_may_assign_to_a_weights_data(options, device, launches):
    class Pruned(nn.Linear):
        def forward(self, x, mask):
            self.weight.data *= mask
            return super().forward(x).relu()

    model, x, mask = Pruned(6, 6, device=device).eval(), R(3, 6, device=device), torch.eye(6, device=device)
    weight = model.weight.clone()
    fast = tas.optimize(model, (x, mask), **options)
    assert torch.equal(model.weight, weight)
    torch.testing.assert_close(fast(x, mask), F.linear(x, weight * mask, model.bias).relu())
    assert torch.equal(model.weight, weight * mask) and launches


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_jagged_tensor(compiled, launches):
    fast = compiled(lambda x: x * 2)
    for lengths in [(2, 5), (4, 1, 3)]:
        x = torch.nested.nested_tensor([R(length, 3) for length in lengths], layout=torch.jagged)
        assert torch.equal(fast(x).values(), x.values() * 2)
    assert len(launches) == 2


def test_the_complement_of_bytes(compiled, device, launches):
    x = torch.tensor([0, 7, 255], dtype=torch.uint8, device=device)
    assert compiled(lambda a: ~a)(x).tolist() == [255, 248, 0] and launches


@pytest.mark.parametrize("target", ["cpu", "interpreter"])
def test_a_result_that_is_read_twice_at_each_of_many_steps(compiled, launches):
    def function(x):
        for _ in range(40):
            x = x * x - x
        return x

    x = torch.rand(9)
    torch.testing.assert_close(compiled(function)(x), function(x))
    assert launches


def test_hardsigmoids_float64_gradient_has_eagers_slope(database, launches):
    x = torch.linspace(-4, 4, 9, dtype=torch.float64, requires_grad=True)
    fast = tas.optimize(F.hardsigmoid, (x,), trials=0, library=False, database=database)
    ours, eagers = (torch.autograd.grad(function(x).sum(), x)[0] for function in (fast, F.hardsigmoid))
    assert torch.equal(ours, eagers) and len(launches) == 2


@pytest.mark.parametrize("takes_sizes_from_the_example", [False, True])
@torch.no_grad()
def test_a_new_layout_keeps_sizes_dynamic(takes_sizes_from_the_example, monkeypatch, compiled, device, launches):
    padded = nn.Sequential(nn.Conv2d(5, 2, 3, padding=1), nn.ReLU(), nn.ZeroPad1d((1, 2))).to(device)
    if takes_sizes_from_the_example:  # as the padding's C++ version does
        monkeypatch.setattr(editor, "enable_python_dispatcher", nullcontext)
    fast = compiled(padded, dynamic=True)
    for shape in [(7, 5, 6, 4), (4, 5, 9, 4)]:
        x = R(shape, device=device)
        torch.testing.assert_close(fast(x), padded(x))
    assert launches
