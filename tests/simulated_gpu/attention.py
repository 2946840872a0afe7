"""Flash, memory-efficient and cuDNN attention, forward and backward. They differ in arguments and layouts."""

from functools import partial

import torch

from simulated_gpu.layouts import Layout, layouts_of_results, mapped

aten = torch.ops.aten
_SEED_NAMES = ("philox_seed", "rng_state")  # of the result that lets the backward pass repeat the dropout


class _Call:
    """One call's arguments by name, and what both directions compute from them."""

    def __init__(self, operator, args, kwargs):
        parameters = operator._schema.arguments
        self.given = {parameter.name: parameter.default_value for parameter in parameters}
        self.given |= dict(zip((parameter.name.rstrip("_") for parameter in parameters), args)) | kwargs
        self.results = mapped(
            Layout, lambda layout: layout.allocate("cpu").zero_(), layouts_of_results(operator, args, kwargs)
        )
        self.query = self.given["query"].float()
        self.group = self.query.shape[1] // self.given["key"].shape[1]
        self.key, self.value = (self.given[n].float().repeat_interleave(self.group, 1) for n in ("key", "value"))
        self.scale = self.query.shape[-1] ** -0.5 if self.given["scale"] is None else self.given["scale"]
        self._aligns_with_last_key = "flash" in operator.name()

    def scores(self):
        scores = self.query @ self.key.mT * self.scale
        if (bias := self.given.get("attn_bias")) is not None:
            scores += bias
        if self.given["is_causal"]:
            rows, columns = scores.shape[-2:]
            diagonal = columns - rows if self._aligns_with_last_key else 0
            scores.masked_fill_(~scores.new_ones(rows, columns, dtype=torch.bool).tril(diagonal), -torch.inf)
        return scores

    def dropout_factors(self, like, seed):
        if not (dropped := self.given["dropout_p"]):
            return 1
        generator = torch.Generator().manual_seed(int(seed.view(torch.int64).flatten()[0]))
        return torch.empty_like(like).bernoulli_(1 - dropped, generator=generator) / (1 - dropped)


def _weights(scores, logsumexp):
    """A row whose keys are all masked has zeros."""
    return (scores - logsumexp[..., None]).exp().masked_fill(scores == -torch.inf, 0)


def _forward(operator, *args, **kwargs):
    call = _Call(operator, args, kwargs)
    output, saved = call.results[:2]
    seed = next(tensor for tensor, named in zip(call.results, operator._schema.returns) if named.name in _SEED_NAMES)
    if call.given["dropout_p"]:
        seed.view(torch.int64).random_()
    scores = call.scores()
    logsumexp = scores.logsumexp(-1)
    output.copy_((_weights(scores, logsumexp) * call.dropout_factors(scores, seed)) @ call.value)
    if saved.numel():  # it may be padded, or end in a dimension of size 1
        saved.flatten(2)[..., : logsumexp.shape[-1]] = logsumexp
    return call.results


def _backward(operator, *args, **kwargs):
    """From the forward pass's saved results, so that it goes wrong if those do."""
    call = _Call(operator, args, kwargs)
    grad, output, scores = call.given["grad_out"].float(), call.given["out"].float(), call.scores()
    weights = _weights(scores, call.given["logsumexp"].flatten(2)[..., : scores.shape[-2]])
    kept = call.dropout_factors(scores, call.given["philox_seed"])
    grad_scores = weights * (grad @ call.value.mT * kept - (grad * output).sum(-1, keepdim=True))

    def over_groups(tensor):
        return tensor.unflatten(1, (-1, call.group)).sum(2)

    grad_query = grad_scores @ call.key * call.scale
    grad_key = over_groups(grad_scores.mT @ call.query * call.scale)
    grad_value = over_groups((weights * kept).mT @ grad)
    for result, value in zip(call.results, (grad_query, grad_key, grad_value, grad_scores)):
        if result is not None:  # the last is the bias's, if there is one
            result.copy_(value.sum_to_size(result.shape))
    return call.results


def _operator(back_end, suffix):
    return getattr(aten, f"_scaled_dot_product_{back_end}_attention{suffix}").default


OPERATORS = {
    _operator(back_end, suffix): partial(direction, _operator(back_end, suffix))
    for back_end in ("flash", "efficient", "cudnn")
    for suffix, direction in (("", _forward), ("_backward", _backward))
}
