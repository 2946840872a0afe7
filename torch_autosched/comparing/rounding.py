"""Whether rounding explains the difference between a program's results and eager's.

How far rounding can move a result depends on the program: a difference of large numbers, a `floor` or an `argmax`
magnifies it without limit. So that is measured, by running eager with its operands disturbed as rounding might.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from math import inf
from typing import Any

import torch
from torch import Tensor

from torch_autosched.comparing.sharing import is_plain, is_wrapper, written_by
from torch_autosched.torch_internals import OpOverload, TorchDispatchMode, tree_leaves, tree_map

# Relative. Half types are rounded at every step, by us as by eager. The others allow for sums in another order.
_NOISE = {torch.float64: 2.0**-44, torch.float32: 2.0**-17, torch.float16: 2.0**-10, torch.bfloat16: 2.0**-7}
_NARROWER_PRODUCTS = {"tf32": 2.0**-10, "bf16": 2.0**-7}
_GIVES_EITHER_ZERO = re.compile("sum|mean|^mv|^dot|pool|max|min|relu|clamp|hardtanh")
_DIFFERENCES = (torch.ops.aten.sub.Tensor, torch.ops.aten.add.Tensor)
_ADDING_IN_STEPS = (
    torch.ops.aten.index_add.default, torch.ops.aten.index_put.default, torch.ops.aten.scatter_add.default,
    torch.ops.aten.scatter_reduce.two, torch.ops.aten.embedding_dense_backward.default,
)  # fmt: skip
_NORMALISATION = re.compile("_norm(_|$)|softmax$|attention")
_SATURATING = (torch.ops.aten.tanh.default, torch.ops.aten.sigmoid.default, torch.ops.aten.erf.default)
_LOGARITHMS_OF_TOTALS = (torch.ops.aten._log_softmax.default, torch.ops.aten.logsumexp.default)
_CENTRING = re.compile("(layer|group|batch)_norm(?!.*backward)")  # each subtracts a mean from its first operand
_PRODUCT = re.compile("mm$|convolution|attention|^linear|transformer|rnn")  # in an operator's name
_MARGIN = 4  # on what was seen, as a few runs do not show the worst
_MOST_RUNS = 13
_LARGE_FACTOR = 1 << 16  # elements
_MASK_SIZE = 1e4  # masks are filled with this or more, which says nothing of the values beside them
_SLICE, _SAMPLES = 1 << 20, 1 << 12  # elements compared at once, and those that give a tensor's typical size

Results = Mapping[str, Tensor]  # by a name such as "result 0"


class Yardstick:
    """`rerun` makes eager's call again, inside the given mode. It is called only when a difference needs it."""

    def __init__(self, expected: Results, rerun: Callable[[AbstractContextManager[Any]], Results]) -> None:
        self.expected, self._rerun = expected, rerun
        self._spreads: dict[str, Tensor] = {}  # for each element, the furthest that a disturbed run has moved it
        self._runs = 0

    def is_close(self, actual: Results) -> bool:
        """Without any further run."""
        return self.difference(actual, most_runs=0) is None

    def difference(self, actual: Results, most_runs: int = _MOST_RUNS) -> str | None:
        """In words, if rounding does not explain it."""
        if odd := sorted(actual.keys() ^ self.expected.keys()):
            return f"{odd[0]} exists in only one of them"
        for name, tensor in actual.items():
            wanted = self.expected[name]
            if (tensor.shape, tensor.dtype) != (wanted.shape, wanted.dtype):
                return f"{name} is {tensor.dtype}{list(tensor.shape)}, not {wanted.dtype}{list(wanted.shape)}"
            while (excess := _excess(tensor, wanted, self._spreads.get(name))) and self._runs < most_runs:
                self._disturb()
            if excess:
                return f"{name} {excess}"
        return None

    def _disturb(self) -> None:
        """Runs come in pairs with opposite noise, so that one of them crosses any threshold that is near.

        Noise never makes a value exactly zero, as another order of rounding may. So the last run does only that.
        """
        seed, is_second = divmod(self._runs, 2)
        self._runs += 1
        try:
            disturbed = self._rerun(_Disturbance(seed, 0 if self._runs == _MOST_RUNS else -1 if is_second else 1))
        except torch.OutOfMemoryError:
            raise
        except Exception:  # such as a position that has moved out of range
            return
        for name, wanted in self.expected.items():
            other = disturbed.get(name, wanted)
            moved = _distance(other, wanted) if other.shape == wanted.shape else _distance(wanted, wanted).fill_(inf)
            self._spreads[name] = torch.maximum(self._spreads.get(name, moved), moved).contiguous()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference, over the largest finite size of what was expected."""
    worst = float(_distance(actual, expected).max())
    return worst and worst / (float(_size(expected).max()) or 1)


def _excess(actual: Tensor, expected: Tensor, spread: Tensor | None) -> str | None:
    if not expected.numel() or torch.equal(actual, expected):
        return None
    actual, expected = actual.reshape(-1), expected.reshape(-1)
    noise = _NOISE.get(expected.real.dtype, 0.0)
    floor = noise * _typical_size(expected) + (torch.finfo(expected.dtype).tiny if noise else 0)
    if spread is not None and noise:
        floor += float(_sample(spread.view(-1)).nan_to_num(0, 0).median())
    count, example = 0, ""
    for part in _slices(len(expected)):
        allowed = noise * _size(expected[part]) + floor + (0 if spread is None else spread.view(-1)[part])
        if (wrong := _distance(actual[part], expected[part]) > _MARGIN * allowed).any():
            count += int(wrong.sum())
            example = example or f"{actual[part][wrong][0].item():.6g} for {expected[part][wrong][0].item():.6g}"
    return f"differs in {count:,} of its {len(expected):,} elements, such as {example}" if count else None


def _typical_size(tensor: Tensor) -> float:
    sizes = _size(_sample(tensor.reshape(-1)))
    ordinary = sizes[(sizes > 0) & (sizes < _MASK_SIZE)]
    return float((ordinary if len(ordinary) else sizes).median().nan_to_num(0))


def _slices(length: int) -> Iterator[slice]:
    return (slice(start, start + _SLICE) for start in range(0, length, _SLICE))


def _sample(flat: Tensor) -> Tensor:
    return flat[:: len(flat) // _SAMPLES | 1]


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_complex() or tensor.dtype is torch.float64 else tensor.float()


def _size(tensor: Tensor) -> Tensor:
    return _widened(tensor).abs().nan_to_num(0, 0)


def _distance(a: Tensor, b: Tensor) -> Tensor:
    """0 between equal infinities or two NaNs, and infinite between such a value and any other."""
    if not (a.is_floating_point() or a.is_complex()):
        return (a.long() - b.long()).float().abs()
    a, b = _widened(a), _widened(b)
    return (a - b).abs().nan_to_num(inf, inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


class _Disturbance(TorchDispatchMode):
    """Each operator reads copies of its operands, with noise. Small whole numbers get none, as no one rounds those.

    With a `sign` of 0 there is no noise, and what is almost zero becomes zero.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: int, sign: int) -> None:
        super().__init__()
        self._seed, self._sign = seed, sign
        self._generators: dict[torch.device, torch.Generator] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(map(is_wrapper, types)):
            return NotImplemented  # it comes back as operators on the tensors inside
        if isinstance(func, OpOverload) and torch.is_inference_mode_enabled():
            with self:  # only there do composite operators, such as a whole loss, arrive in one piece
                if (in_steps := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return in_steps
        if isinstance(func, OpOverload) and not func.is_view and torch.Tag.inplace_view not in func.tags:
            spared = set(map(id, written_by(func, args, kwargs)))
            is_product = bool(_PRODUCT.search(func.overloadpacket.__name__))
            if is_product or func is torch.ops.aten.embedding.default:
                spared |= _largest_if_large(args)
            # An operand that is given twice gets the same noise, or `x == x` would be false.
            operands = {id(x): x for x in tree_leaves((args, kwargs)) if id(x) not in spared}
            noisy = {identity: self._noisy(x, is_product) for identity, x in operands.items()}
            args, kwargs = tree_map(lambda x: noisy.get(id(x), x), (args, kwargs))
            if not self._sign and func in _DIFFERENCES:
                return _without_residue(func(*args, **kwargs), args[0])
            if not self._sign and func in _ADDING_IN_STEPS and is_plain(args[0]) and args[0].dtype in _NOISE:
                # In a half type eager rounds each partial sum, which may overflow where the total does not.
                wide = tree_map(lambda x: _widened(x) if is_plain(x) and x.is_floating_point() else x, args)
                return func(*wide, **kwargs).to(args[0].dtype)
            if func is torch.ops.aten.gelu.default and is_plain(args[0]) and args[0].dtype in _NOISE:
                # Below zero, 1 + tanh and 1 + erf cancel, and the last digit of either decides much of the result.
                last_digit = torch.finfo(_widened(args[0]).dtype).eps / 4
                return (result := func(*args, **kwargs)).add_(
                    (self._sign * last_digit * _size(args[0])).to(result.dtype)
                )
            if func in _LOGARITHMS_OF_TOTALS and is_plain(args[0]) and args[0].dtype in _NOISE:
                # Eager rounds the total and its logarithm, and then adds the peak, which may cancel most of that.
                return self._as_normalised(func(*args, **kwargs).add_(self._sign * _NOISE[args[0].dtype]))
            if func in _SATURATING or _NORMALISATION.search(func.overloadpacket.__name__):
                results = func(*args, **kwargs)
                if not self._sign and _CENTRING.search(func.overloadpacket.__name__):
                    _without_residue(tree_leaves(results)[0], args[0])
                return tree_map(self._as_normalised, results)
            if is_product or _GIVES_EITHER_ZERO.search(func.overloadpacket.__name__):
                return tree_map(self._with_signed_zeros, func(*args, **kwargs))
        return func(*args, **kwargs)

    def _with_signed_zeros(self, total: Any) -> Any:
        """The sign of a zero that is a sum, or the greater of two, depends on the order and on the hardware."""
        return total.masked_fill_(total == 0, self._sign * 0.0) if is_plain(total) and total.dtype in _NOISE else total

    def _as_normalised(self, result: Any) -> Any:
        """Saturating, or dividing by a total, cancels the operand's noise. Only rounding gives a whole number."""
        if is_plain(result) and result.dtype in _NOISE:
            is_whole = result == result.round()
            result.copy_(result.where(~is_whole, result * (1 + self._sign * _NOISE[result.dtype])))
        return self._with_signed_zeros(result)

    def _noisy(self, x: Any, is_factor: bool) -> Any:
        if not is_plain(x) or x.dtype not in _NOISE or x.is_meta:
            return x
        if x.device not in self._generators:
            self._generators[x.device] = torch.Generator(x.device).manual_seed(self._seed)
        level = max(_NOISE[x.dtype], _product_noise(x) if is_factor else 0)
        is_small = x.numel() <= _SLICE  # a large one that was expanded stays so
        distinct = x[tuple(slice(None) if stride or is_small else slice(1) for stride in x.stride())]
        wide = _widened(distinct)
        if not self._sign:
            is_residue = wide.abs() <= _NOISE[wide.dtype] * _typical_size(wide)
            return torch.empty_like(distinct).copy_(distinct.where(~is_residue, distinct * 0)).expand(x.shape)
        draws = torch.rand(wide.shape, generator=self._generators[x.device], dtype=wide.dtype, device=x.device)
        noise = (draws - 0.5 + (draws - 0.5).sign() / 2) * (self._sign * level)  # from half the level to all of it
        is_exact = (wide == wide.round()) & (wide.abs() <= 1 / (8 * torch.finfo(x.dtype).eps))
        noisy = (wide * (1 + noise)).to(x.dtype)
        copy = torch.empty_like(distinct).copy_(torch.where(is_exact | noisy.isinf(), distinct, noisy))
        return copy.expand(x.shape)


def _without_residue(difference: Any, operand: Any) -> Any:
    """Where all but the last digits cancel, another order of rounding may leave none."""
    if not (is_plain(difference) and is_plain(operand)) or difference.dtype not in _NOISE:
        return difference
    noise = _NOISE[_widened(difference).dtype]
    return difference.masked_fill_(_widened(difference).abs() < noise * _size(operand), 0)


def _largest_if_large(operands: Sequence[Any]) -> set[int]:
    """Its id. Noise in a product's other factor does as much, and copying all the weights would take most of a run."""
    largest = max(filter(is_plain, operands), key=Tensor.numel, default=None)
    return {id(largest)} if largest is not None and largest.numel() > _LARGE_FACTOR else set()


def _product_noise(x: Tensor) -> float:
    """Where the user's settings let float32 products be computed with fewer digits."""
    backends: Any = torch.backends
    settings = [backends.cuda.matmul, backends.cudnn.conv if x.is_cuda else backends.mkldnn.matmul]
    return max(_NARROWER_PRODUCTS.get(s.fp32_precision, 0) for s in settings) if x.dtype is torch.float32 else 0
