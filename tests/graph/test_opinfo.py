"""PyTorch's own samples for each operator that is claimed. `--all-samples -s` is the long run."""

import random
from collections import Counter

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_autosched as tas

FAMILIES = {
    "products": "mm addmm bmm baddbmm mv dot matmul nn.functional.linear",
    "arithmetic": "add sub rsub mul div neg abs sign reciprocal addcmul addcdiv pow square floor ceil maximum minimum "
    "floor_divide remainder clamp clamp_min clamp_max",
    "functions": "exp exp2 expm1 log log1p log2 log10 sqrt rsqrt sin cos tanh erf sigmoid",
    "logic": "eq ne lt le gt ge isnan where masked_fill logical_and logical_or logical_xor logical_not bitwise_and "
    "bitwise_or bitwise_xor bitwise_not",
    "casts": "clone contiguous float half bfloat16 double int long bool",
    "activations": "F.relu F.relu6 F.leaky_relu F.elu F.celu F.selu F.silu F.gelu F.softplus F.mish F.hardsigmoid "
    "F.hardswish F.hardtanh F.threshold F.glu",
    "reductions": "sum mean amax amin max min argmax argmin any all var std var_mean std_mean",
    "norms": "softmax log_softmax F.layer_norm F.batch_norm F.group_norm F.rms_norm F.instance_norm",
    "losses": "F.cross_entropy F.nll_loss F.mse_loss",
    "convolutions": "F.conv1d F.conv2d F.conv_transpose1d F.conv_transpose2d",
    "pooling": "F.max_pool1d F.max_pool2d F.avg_pool1d F.avg_pool2d F.adaptive_avg_pool2d",
    "indexing": "F.embedding gather index_select cat stack constant_pad_nd flip repeat tril triu",
    "attention": "F.scaled_dot_product_attention",
    "scatters": "scatter scatter_add scatter_reduce index_add index_put index_copy index_fill index_reduce "
    "slice_scatter select_scatter gather index_select F.embedding F.embedding_bag",
    "scans": "cumsum cumprod logcumsumexp topk histc",
    "float8": "torch._scaled_mm",
    "images": "F.interpolate F.pad F.pixel_shuffle F.pixel_unshuffle F.max_pool3d F.avg_pool3d F.adaptive_avg_pool2d "
    "F.adaptive_avg_pool3d F.adaptive_max_pool1d F.adaptive_max_pool2d F.adaptive_max_pool3d roll "
    "_upsample_bilinear2d_aa",
    "rounding": "round trunc frac fmod remainder floor_divide div bitwise_left_shift bitwise_right_shift",
    "others": "F.prelu F.normalize linalg.vector_norm lerp logsumexp nan_to_num isinf F.logsigmoid "
    "F.smooth_l1_loss F.huber_loss "
    "F.binary_cross_entropy_with_logits F.nll_loss F.glu zeros_like ones_like full_like new_zeros new_ones new_full",
}
_WITH_GRADIENTS = {
    name.replace("F.", "nn.functional.")
    for family in ("attention", "scatters", "scans", "images", "rounding", "others")
    for name in FAMILIES[family].split()
}
DTYPES = (torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2)
_MOST_PER_OPERATOR = 40  # for each type; the pooling operators have thousands
_SLICE = 3  # samples of each family
_NOTHING_TO_COMPUTE = "there is nothing to compute"  # such as a cast to the same type
# In the slice, any other reason for a sample to run in PyTorch is a failure.
_KNOWN_GAPS = (
    _NOTHING_TO_COMPUTE,
    "a tensor is empty",
    "no dimension to write along",
    "at most 8 elements of a row",
    "no half type",
)


def operators(family):
    from torch.testing._internal.common_methods_invocations import op_db

    names = FAMILIES[family].replace("F.", "nn.functional.").split()
    assert {info.name for info in op_db} >= set(names)
    return [info for info in op_db if info.name in names]


def samples(info, dtype, rng):
    torch.manual_seed(0)
    has_gradients = info.name in _WITH_GRADIENTS and dtype in info.supported_backward_dtypes("cpu")
    every = [s for s in info.sample_inputs("cpu", dtype, has_gradients) if not s.kwargs.get("dropout_p")]
    if info.name == "topk" and dtype is not torch.float32:  # PyTorch leaves open which of equal elements it takes
        return []
    return [(info, sample) for sample in rng.sample(every, min(len(every), _MOST_PER_OPERATOR))]


def assert_as_accurate_as_eager(got, eager, exact):
    """Close to eager; or, since sums are ordered differently, about as close to float64 as eager is."""
    try:
        torch.testing.assert_close(got, eager, equal_nan=True)
    except AssertionError:
        if not eager.is_floating_point() or got.dtype != eager.dtype:
            raise
        finite = exact.isfinite() & eager.isfinite()
        worst = (eager - exact)[finite].abs().max() if finite.any() else 0
        torch.testing.assert_close(got[finite].double(), exact[finite].double(), rtol=0, atol=4 * float(worst))
        torch.testing.assert_close(got[~finite], eager[~finite], equal_nan=True)


def check(info, sample, target, database, launches):
    """Returns why generated kernels did not do all the work, or None if they did."""

    def copy(tensor):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)

    def copies(convert=copy):
        return tree_map_only(torch.Tensor, convert, ((sample.input, *sample.args), sample.kwargs))

    def call(function, args, kwargs):
        """Its results, and then the gradients of a sum in which each element has another weight."""
        results = tree_leaves(function(*args, **kwargs))
        leaves = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad]
        ends = [result for result in results if result.requires_grad]
        weights = [(torch.arange(end.numel()) % 7 - 2).view(end.shape).to(end.dtype) for end in ends]
        gradients = torch.autograd.grad(ends, leaves, weights, allow_unused=True) if ends else ()
        return [x.detach() for x in (*results, *gradients) if x is not None]

    torch.compiler.reset()
    launches.clear()
    operator = info.op
    if info.name.endswith("attention"):  # its entry reseeds the random generator, which Dynamo cannot trace
        operator = torch.nn.functional.scaled_dot_product_attention

    def function(*args, **kwargs):
        return operator(*args, **kwargs)

    fast = tas.optimize(function, *copies(), target=target, trials=0, library=False, database=database, verbose=False)
    has_float64 = info.supports_dtype(torch.float64, "cpu")
    exact = call(function, *copies(lambda t: copy(t.double() if t.is_floating_point() and has_float64 else t)))
    for results in zip(call(fast, *copies()), call(function, *copies()), exact, strict=True):
        assert_as_accurate_as_eager(*results)
    if fast.report.fallbacks:
        return "; ".join(f"{op}: {reason}" for op, reason in fast.report.fallbacks)
    assert bool(launches) == bool(fast.report.tasks)
    return None if launches else _NOTHING_TO_COMPUTE


@pytest.mark.slow
@pytest.mark.parametrize("target", ["cpu", "interpreter"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore")
def test_samples_match_eager(family, target, database, launches, request):
    rng = random.Random(f"{family} {target}")
    pairs = [(info, dtype) for info in operators(family) for dtype in DTYPES if info.supports_dtype(dtype, "cpu")]
    if request.config.getoption("--all-samples"):
        chosen = [case for pair in pairs for case in samples(*pair, rng)]
    else:
        usable = (
            [c for c in samples(*pair, rng) if tree_leaves(c[1].input)[0].numel()]
            for pair in rng.choices(pairs, k=_SLICE)
        )
        chosen = [cases[0] for cases in usable if cases]

    outcomes, failures = Counter(), []
    for info, sample in chosen:
        try:
            outcomes[check(info, sample, target, database, launches)] += 1
        except Exception as error:
            failures.append(f"{info.full_name} {sample.summary()}: {' '.join(str(error).split())[:300]}")
    generated = outcomes.pop(None, 0)
    print(f"\n{family} on {target}: {len(chosen)} samples, {generated} wholly in generated kernels; {dict(outcomes)}")
    assert not failures, "\n".join(failures)
    assert generated
    reasons = {reason for outcome in outcomes for reason in outcome.split("; ")}
    assert request.config.getoption("--all-samples") or all(reason.endswith(_KNOWN_GAPS) for reason in reasons)
