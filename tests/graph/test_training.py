"""Attention's gradients, losses, what a forward pass saves, and optimizers' steps."""

import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target, only_task
from torch import nn

import torch_autosched as tas
from torch_autosched.capture.substitutes import cross_entropy
from torch_autosched.capture.wrapper import wrapper_of
from torch_autosched.lowering.build import lower
from torch_autosched.own_operators import attention
from torch_autosched.search.space.default import default_schedule

R = torch.randn


@pytest.fixture
def untuned(database):
    def tuned(function, *args, **options):
        fast = tas.optimize(function, args, trials=0, library=False, database=database, verbose=False, **options)
        assert not fast.report.fallbacks and not fast.report.to_dict()["notes"]
        return fast

    return tuned


def leaves(target, *shapes):
    return [x.requires_grad_() for x in on_target(target, [R(shape) for shape in shapes])]


def with_gradients(function, *args):
    result = function(*args)
    seed = torch.arange(result.numel(), device=result.device).cos().view(result.shape)
    return result, torch.autograd.grad(result, [x for x in args if x.requires_grad], seed)


def saved_elements(function, *args):
    """Of the tensors that a call saves for its backward pass, but for its arguments."""
    saved, given = [], {x.data_ptr() for x in args}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        function(*args)
    return [x.numel() for x in saved if x.data_ptr() not in given]


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_attentions_gradients_with_grouped_heads(target, untuned, launches):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    length = 530 if target == "cpu" else 150  # so that both chains take several steps
    args = leaves(target, (1, 2, length, 16), *[(1, 1, length, 16)] * 2)
    fast = untuned(attend, *args, target=target)
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(attend, *args), rtol=1e-4, atol=2e-5)
    kernels = wrapper_of(fast).session.kernels.results.values()
    workspaces = [buffer.span for result in kernels for buffer in lower(result.schedule.mod).workspaces]
    assert launches and max(workspaces) <= args[0].numel()


def test_attention_with_dropout_and_a_mask(target, untuned):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, dropout_p=0.25)

    q, k = leaves(target, (2, 2, 19, 32), (2, 2, 32, 32))
    v = on_target(target, torch.eye(32).repeat(2, 2, 1, 1)).requires_grad_()  # so the result shows the weights
    mask = on_target(target, (torch.rand(19, 32) < 0.8).index_fill(1, torch.tensor(0), True))
    result, gradients = with_gradients(untuned(attend, q, k, v, mask, target=target, exact_random=False), q, k, v, mask)
    is_kept = result.detach() != 0

    def spelt_out(q, k, v):
        return ((q @ k.mT / 32**0.5).masked_fill(~mask, -torch.inf).softmax(-1) * is_kept / 0.75) @ v

    torch.testing.assert_close((result, gradients), with_gradients(spelt_out, q, k, v))
    assert 0.7 < is_kept.sum() / (4 * mask.sum()) < 0.8


@pytest.mark.slow
def test_attentions_gradients_use_wgmma_freely():
    def backward(grad, output, peak, total, q, k, v, seed):
        return attention.backward(grad, output, peak, total, q, k, v, None, seed, 0.1, True, None)

    heads = [torch.empty(8, 1024, 12, 64, dtype=torch.bfloat16).transpose(1, 2) for _ in range(5)]
    args = *heads[:2], R(8, 12, 1024), R(8, 12, 1024), *heads[2:], torch.zeros(2, dtype=torch.int32)
    kernel = tas.build(default_schedule(only_task(backward, *args, target="interpreter")))
    _, chains = kernel.resources
    assert "wgmma" in chains.tensor_cores and not chains.spill_bytes and not chains.warnings
    assert "_end = " in kernel.source and "_start = " in kernel.source  # both skip their masked tiles


def test_a_weight_of_one_stays_one_under_huge_scores(untuned):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q * 4096, k, v, dropout_p=1e-9)

    q, k, v = leaves("cpu", *[(1, 2, 16, 16)] * 3)
    _, (*_, of_values) = with_gradients(untuned(attend, q, k, v, exact_random=False), q, k, v)
    torch.testing.assert_close(of_values, with_gradients(attend, q, k, v)[1][2])


def test_cross_entropy_saves_only_its_rows_statistics(untuned):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, ignore_index=3)

    args = *leaves("cpu", (12, 50)), torch.arange(12) % 5
    fast = untuned(loss, *args)
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(loss, *args))
    assert max(saved_elements(fast, *args)) == 12


def test_the_losses_of_rows_can_be_changed_in_place(untuned):
    def loss(logits, labels):
        return F.cross_entropy(logits, labels, reduction="none").mul_(labels)

    args = *leaves("cpu", (12, 50)), torch.arange(12) % 5
    torch.testing.assert_close(with_gradients(untuned(loss, *args), *args), with_gradients(loss, *args))


def test_a_linear_layer_before_the_loss_never_holds_all_its_logits(target, untuned, monkeypatch):
    def loss(x, weight, bias, labels):
        return 3 * F.cross_entropy(F.linear(x, weight, bias)[:, :-1].flatten(0, 1), labels)

    monkeypatch.setattr(cross_entropy, "MOST_HELD_BYTES", 4000)
    labels = on_target(target, torch.randint(51, (38,)).index_fill(0, torch.tensor([2, 30]), -100))
    args = *leaves(target, (2, 20, 4), (51, 4), (51,)), labels
    fast = untuned(loss, *args, target=target)
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(loss, *args))
    programs = (result.task.program for result in wrapper_of(fast).session.kernels.results.values())
    assert max(buffer.span for program in programs for buffer in program.outputs) < 38 * 51


@pytest.mark.slow
def test_a_loss_is_taken_in_parts_at_any_number_of_rows(target, database, monkeypatch, launches):
    def loss(x, weight, labels):
        return F.cross_entropy(F.linear(x, weight)[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    def arguments(length):
        args = *leaves(target, (2, length, 4), (51, 4)), on_target(target, torch.randint(51, (2, length)))
        for tensor in args[::2]:
            torch._dynamo.maybe_mark_dynamic(tensor, 1)
        return args

    monkeypatch.setattr(cross_entropy, "MOST_HELD_BYTES", 2000)
    fast = tas.optimize(loss, arguments(20), target=target, trials=0, library=False, database=database)
    for args in map(arguments, (20, 32, 31, 30, 9)):
        launches.clear()
        torch.testing.assert_close(with_gradients(fast, *args), with_gradients(loss, *args))
        assert launches
    session = wrapper_of(fast).session
    programs = (result.task.program for result in session.kernels.results.values())
    assert len(session.graphs) == 2 and max(b.span for program in programs for b in program.outputs) < 38 * 51
    torch.testing.assert_close(with_gradients(fast, *(args := arguments(2))), with_gradients(loss, *args))


def test_an_activation_and_a_mask_are_worked_out_again(untuned):
    def layer(x, weight):
        y = x @ weight
        return F.dropout(y * (y + 0.1 * y**3).tanh(), 0.5)

    args = leaves("cpu", (10, 4), (4, 30))
    assert sorted(saved_elements(untuned(layer, *args, exact_random=False), *args)) == [2, 300]


def test_a_relu_between_a_norm_and_a_convolution_is_not_saved(untuned):
    def block(x, first, second, scale):
        return F.conv2d(F.batch_norm(F.conv2d(x, first), None, None, scale, scale, training=True).relu(), second)

    args = leaves("cpu", (2, 3, 5, 5), (7, 3, 1, 1), (2, 7, 1, 1), (7,))
    fast = untuned(block, *args)
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(block, *args), rtol=1e-4, atol=1e-4)
    assert saved_elements(fast, *args).count(2 * 7 * 5 * 5) == 1


def test_a_biass_gradient_shares_the_launch_of_the_weights():
    for product in (lambda x, grad: x.T @ grad, lambda x, grad: grad.T @ x):
        args = R(4096, 768).half(), R(4096, 1024).half()
        task = only_task(lambda x, grad, f=product: (f(x, grad), grad.sum(0)), *args, target="interpreter")
        assert len(lower(default_schedule(task).mod).launches) == 1


@pytest.mark.parametrize("padding", [None, 7])
def test_a_long_half_tables_gradient_is_summed_by_token(target, untuned, padding):
    def embed(table, tokens):
        return F.embedding(tokens, table, padding).float()

    tokens = torch.tensor([[7, 3, 3, 199], [0, 3, 7, 3]])
    table, tokens = on_target(target, (R(200, 8).bfloat16(), tokens))
    fast = untuned(embed, table.requires_grad_(), tokens, target=target)
    (ours,), (exact,) = with_gradients(fast, table, tokens)[1], with_gradients(embed, table.float(), tokens)[1]
    torch.testing.assert_close(ours, exact.bfloat16())
    programs = (result.task.program for result in wrapper_of(fast).session.kernels.results.values())
    assert max(b.span for program in programs for b in program.outputs if b.dtype.bits == 32) < table.numel()


@pytest.mark.parametrize(("start", "padding", "is_scattered"), [(0, None, False), (2, 1, False), (2, 3, True)])
def test_the_gradient_of_position_embeddings_is_no_scatter(untuned, start, padding, is_scattered):
    def embed(x, table):
        return x * F.embedding(torch.arange(5)[None] + start, table, padding)

    args = leaves("cpu", (3, 5, 4), (9, 4))
    fast = untuned(embed, *args)
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(embed, *args))
    assert any("embedding_dense_backward" in task["ops"] for task in fast.report.to_dict()["tasks"]) is is_scattered


def test_a_norms_gradients_share_one_pass():
    def backward(grad, x, mean, rstd, weight):
        return torch.ops.aten.native_layer_norm_backward(grad, x, [24], mean, rstd, weight, weight, [True] * 3)

    args = R(2200, 24), R(2200, 24), R(2200, 1), R(2200, 1), R(24)
    task = only_task(backward, *args, target="interpreter")
    kernel = tas.build(tas.RuleSpace().generate(task)[0])
    first, combining = kernel.lowered.launches
    assert "grad_out" in first.source and "grad_out" not in combining.source
    torch.testing.assert_close(kernel(*args), backward(*args), rtol=1e-4, atol=1e-3)


def test_a_channels_last_batch_norm_is_summed_in_bands(untuned):
    norm = nn.BatchNorm2d(40)
    x = (R(4, 40, 41, 41) + 3).contiguous(memory_format=torch.channels_last).requires_grad_()
    wanted, fast = with_gradients(copy.deepcopy(norm), x), untuned(norm, x)
    torch.testing.assert_close(with_gradients(fast, x), wanted, rtol=1e-4, atol=1e-4)
    assert all("rfactor" in str(task["trace"]) for task in fast.report.to_dict()["tasks"] if "41" in task["name"])


def test_a_filters_gradient_is_computed_before_the_layers_below_it(untuned):
    model = nn.Sequential(*(nn.Conv2d(inputs, 2 * inputs, 3, bias=False) for inputs in (4, 8, 16)))
    fast = untuned(model, R(2, 4, 12, 12))
    backward = wrapper_of(fast).session.graphs[-1].extraction.sites
    in_order = sorted((site for site in backward if site.products), key=lambda site: site.nodes[-1])
    assert ["convolution_backward" in site.task.name for site in in_order] == [False, True, False, True, True]


@pytest.mark.parametrize("kind", ["AdamW", "SGD"])
def test_an_optimizers_step_is_a_few_kernels_in_place(kind, target, database):
    def optimizer(parameters):
        return getattr(torch.optim, kind)(
            parameters, 0.1, weight_decay=0.1, **{"momentum": 0.9} if kind == "SGD" else {}
        )

    ours = leaves(target, (5, 7), (7,), (5, 7))
    theirs = [x.detach().clone().requires_grad_() for x in ours]
    optimizers, steps = [optimizer(ours), optimizer(theirs)], []
    for number in range(3):
        for mine, twin in zip(ours, theirs):
            mine.grad = twin.grad = on_target(target, R(mine.shape))
        if number == 1:  # the first step has made its state
            steps = [tas.optimize(optimizers[0].step, (), target=target, trials=0, library=False, database=database)]
        for step in [*steps, *(one.step for one in optimizers[len(steps) :])]:
            step()
        torch.testing.assert_close(ours, theirs)
    sites = wrapper_of(steps[0]).session.graphs[-1].extraction.sites
    assert len(sites) == (1 + (kind == "AdamW")) * (3 if target == "cpu" else 1)
    assert sum(len(site.task.program.writes) for site in sites) == 3 * (4 if kind == "AdamW" else 2)


def test_a_schedule_that_overwrites_too_early_is_refused():
    def step(weight, speed):
        new_speed = weight + speed
        return weight.sub_(speed), speed.copy_(new_speed)

    sch = tas.Schedule(only_task(step, R(8), R(8)))
    tas.build(sch)
    for name in ("add", "sub", "copy"):
        sch.compute_inline(sch.get_block(name))
    with pytest.raises(tas.LoweringError, match="overwrites it"):
        tas.build(sch)


@pytest.mark.parametrize(
    ("norm", "excluded"),
    [
        (lambda x, w: F.layer_norm(x, [6], w, w), None),
        (lambda x, w: F.layer_norm(x, [6], w, w), torch.ops.aten.native_layer_norm),
        (lambda x, w: F.layer_norm(x, [6], w, w), torch.ops.aten.native_layer_norm_backward),
        (lambda x, w: F.group_norm(x, 2, w, w), None),
        (lambda x, w: F.batch_norm(x, None, None, w, w, training=True), None),
        (lambda x, w: F.batch_norm(x, torch.zeros(6), torch.ones(6), w, w, training=True), None),
    ],
)
def test_a_half_type_with_float32_weights_keeps_its_statistics_in_float32(norm, excluded, database, launches):
    x, weight = (R(5, 6, 6) + 30).bfloat16().requires_grad_(), R(6, requires_grad=True)
    options = {"trials": 0, "library": False, "exclude": excluded, "database": database}
    found, wanted = (
        with_gradients(f, x, weight) for f in (torch.compile(norm, backend="autosched", options=options), norm)
    )
    torch.testing.assert_close(found, wanted, rtol=0.02, atol=0.1)  # a mean in bfloat16 would be off by ten times that
    assert launches


def test_a_loss_of_two_types_gives_each_gradient_its_own(database, launches):
    def loss(x, target):
        return F.smooth_l1_loss(x * 2, target)

    args = R(5, 3).half().requires_grad_(), R(5, 3, requires_grad=True)
    fast = torch.compile(loss, backend="autosched", options={"trials": 0, "library": False, "database": database})
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(loss, *args))
    assert launches


def test_the_gradient_of_a_smooth_l1_loss_keeps_a_nan(target, untuned, launches):
    x, wanted = on_target(target, [torch.tensor([0.5, torch.nan, 3]), torch.zeros(3)])
    args = x.requires_grad_(), wanted
    found = with_gradients(untuned(F.smooth_l1_loss, *args, target=target), *args)
    torch.testing.assert_close(found, with_gradients(F.smooth_l1_loss, *args), equal_nan=True)
    assert launches and found[1][0][1].isnan()


@pytest.mark.parametrize(
    "mode, settings, dynamic",
    [
        ("bilinear", {"size": (4, 17)}, False),
        pytest.param("bicubic", {"scale_factor": 0.4}, True, marks=pytest.mark.slow),
    ],
)
def test_antialiased_resizing_and_its_gradient(mode, settings, dynamic, target, untuned, launches):
    def resized(x):
        return F.interpolate(x, mode=mode, antialias=True, **settings)

    calls = [leaves(target, shape) for shape in [(2, 3, 15, 11), (2, 3, 13, 9)][: 1 + dynamic]]
    fast = untuned(resized, *calls[0], target=target, dynamic=dynamic)
    for args in calls:
        torch.testing.assert_close(with_gradients(fast, *args), with_gradients(resized, *args))
    assert launches


def test_a_graph_may_end_in_a_loss_of_two_types(database, launches):
    def function(x, wanted):
        return F.soft_margin_loss(x.tanh(), wanted.tanh())

    args = R(17, 8, dtype=torch.bfloat16, requires_grad=True), R(17, 8)
    fast = torch.compile(function, backend="autosched", options={"trials": 0, "database": database})
    torch.testing.assert_close(with_gradients(fast, *args), with_gradients(function, *args))
    assert launches
