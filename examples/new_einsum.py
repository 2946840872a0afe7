"""A new operator, given only as an index expression, reaches `tl.dot` and takes its place in a model."""

import torch

import torch_autosched as tas


@torch.library.custom_op("example::mix_heads", mutates_args=())
def mix_heads(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    return torch.einsum("thd,hod->hto", x, weight).contiguous()


@mix_heads.register_fake
def _(x, weight):
    return x.new_empty(x.shape[1], x.shape[0], weight.shape[1])


@tas.define_op(mix_heads)
def _(op, x, weight):
    op.result(lambda h, t, o, d: x[t, h, d] * weight[h, o, d], over=[x.shape[2]])


def model(x, weight):
    return mix_heads(x, weight).relu()


device, target = ("cuda", "cuda") if torch.cuda.is_available() else ("cpu", "interpreter")
args = torch.randn(50, 4, 32, device=device), torch.randn(4, 24, 32, device=device)

(result,) = tas.tune(tas.extract_tasks(model, args, target=target), trials=4, library=False)
assert "tl.dot" in result.kernel.source and result.kernel.stage("ptx")
print(result.kernel.source)

fast = tas.optimize(model, args, target=target, trials=0, library=False)
torch.testing.assert_close(fast(*args), model(*args), rtol=1e-4, atol=1e-4)
print(fast.report)
