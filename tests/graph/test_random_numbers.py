"""`exact_random=False`: kernels draw their own numbers."""

import pytest
import torch
import torch.nn.functional as F
from helpers import on_target
from torch.utils.checkpoint import checkpoint

import torch_autosched as tas
from torch_autosched.own_operators.random_numbers import uniform


@pytest.fixture
def own(database):
    def tuned(function, *args, **options):
        settings = {"trials": 0, "library": False, "exact_random": False, "database": database, "verbose": False}
        fast = tas.optimize(function, args, **settings | options)
        assert not fast.report.fallbacks and not fast.report.to_dict()["notes"]
        return fast

    return tuned


def largest_gap(samples, distribution):
    """Kolmogorov and Smirnov's statistic. One fair sample in a thousand gives more than 1.95."""
    shares = distribution.cdf(samples.flatten().double().sort().values)
    return float((shares - (torch.arange(len(shares)) + 0.5) / len(shares)).abs().max()) * len(shares) ** 0.5


def correlation(a, b):
    """In standard deviations of what independent samples give."""
    return abs(float(torch.corrcoef(torch.stack([a.flatten(), b.flatten()]))[0, 1])) * a.numel() ** 0.5


def test_the_distributions(target, own, launches):
    def draws(x):
        return torch.rand_like(x), torch.randn(x.shape, device=x.device), F.dropout(x, 0.3), torch.bernoulli(x / 4)

    x = on_target(target, torch.ones(256, 256))
    fast = own(draws, x, target=target)
    launches.clear()
    (flat, normal, dropped, coins), again = ([drawn.cpu() for drawn in fast(x)] for _ in range(2))
    assert launches and flat.min() >= 0 and flat.max() < 1
    assert largest_gap(flat, torch.distributions.Uniform(0.0, 1.0)) < 1.95
    assert largest_gap(normal, torch.distributions.Normal(0.0, 1.0)) < 1.95
    torch.testing.assert_close(dropped.unique(), torch.tensor([0, 1 / 0.7]))
    for is_chosen, share in ((dropped == 0, 0.3), (coins == 1, 0.25)):
        assert abs(is_chosen.float().mean() - share) < 4 * (share * (1 - share) / x.numel()) ** 0.5
    pairs = [(flat[:, 1:], flat[:, :-1]), (flat[1:], flat[:-1]), (flat, again[0]), (flat, dropped), (flat, normal)]
    assert max(correlation(*pair) for pair in pairs) < 4


def test_neighbouring_seeds_give_unrelated_numbers():
    first, *others = (uniform(torch.tensor(seed, dtype=torch.int32), [1 << 16]) for seed in ([0, 0], [1, 0], [0, 1]))
    assert max(correlation(first, other) for other in others) < 4


def test_torchs_seed_decides_and_sizes_may_vary(own, launches):
    fast = own(lambda x: F.dropout(x, 0.5), torch.ones(3, 5, 7), dynamic=True)
    for shape in [(3, 5, 7), (4, 6, 3)]:
        torch.manual_seed(1)
        seed = torch.randint(-(1 << 31), (1 << 31) - 1, (2,), dtype=torch.int32)
        torch.manual_seed(1)
        launches.clear()
        assert torch.equal(fast(torch.ones(shape)), (uniform(seed, shape) >= 0.5) * 2.0) and launches


def test_by_default_the_numbers_are_eagers(database):
    def function(x):
        return F.dropout(x.sin(), 0.5) * 2

    x = torch.randn(40)
    tas.optimize(function, (x,), trials=0, library=False, exact_random=False, database=database)  # traced otherwise
    fast, results = tas.optimize(function, (x,), trials=0, library=False, database=database), []
    for call in (fast, function):
        torch.manual_seed(0)
        results.append(call(x))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("place", ["inside", "outside", "reentrant"])
def test_checkpointing_draws_the_same_mask_again(place, own):
    def layer(x):
        return F.dropout(x.exp(), 0.5) ** 2 / 2

    x = torch.randn(300, requires_grad=True)
    if place == "inside":
        y = own(lambda x: checkpoint(layer, x, use_reentrant=False), x)(x)
    else:
        y = checkpoint(own(layer, x), x, use_reentrant=place == "reentrant")
    y.sum().backward()
    torch.testing.assert_close(x.grad, 2 * y.detach())
    assert 100 < (y == 0).sum() < 200


@pytest.mark.gpu
@torch.no_grad()
def test_each_replay_of_a_cuda_graph_draws_anew(own):
    x = torch.ones(500, device="cuda")
    fast = own(lambda x: F.dropout(x, 0.5), x, cuda_graphs=True)
    assert len({tuple(fast(x).tolist()) for _ in range(4)}) == 4
