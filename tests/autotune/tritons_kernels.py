"""Kernels as people write them for `triton.autotune`. The tests change that name, and nothing else."""

import torch
import triton
import triton.language as tl

SLOPE = tl.constexpr(0.125)


@triton.jit
def leaky(x):
    return tl.where(x > 0, x, x * SLOPE)


def without_oversized_tiles(configs, named_args, **kwargs):
    return [config for config in configs if config.kwargs["ROWS"] <= triton.next_power_of_2(named_args["M"])]


@triton.autotune(
    configs=[
        triton.Config({"ROWS": 32, "COLUMNS": 32, "DEPTH": 32, "SPLIT": 1}, num_warps=2, num_stages=2),
        triton.Config({"ROWS": 64, "COLUMNS": 32, "DEPTH": 16, "SPLIT": 1}),
        triton.Config({"ROWS": 32, "COLUMNS": 64, "DEPTH": 16, "SPLIT": 2}, pre_hook=lambda args: args["c"].zero_()),
        triton.Config({"ROWS": 256, "COLUMNS": 64, "DEPTH": 16, "SPLIT": 1}),
    ],
    key=["M", "N", "K"],
    prune_configs_by={"early_config_prune": without_oversized_tiles},
)
@triton.heuristics({"IS_EVEN": lambda args: args["K"] % (args["DEPTH"] * args["SPLIT"]) == 0})
@triton.jit
def matmul_kernel(
    a, b, c, M, N, K,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr, IS_EVEN: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(tl.cdiv(K, DEPTH * SPLIT)):
        depths = (step * SPLIT + tl.program_id(2)) * DEPTH + tl.arange(0, DEPTH)
        in_a, in_b = rows < M, columns < N
        if not IS_EVEN:
            in_a, in_b = in_a & (depths[None, :] < K), in_b & (depths[:, None] < K)
        left = leaky(tl.load(a + rows * K + depths[None, :], in_a, 0.0)).to(tl.float16)
        total += tl.dot(left, tl.load(b + depths[:, None] * N + columns, in_b, 0.0))
    if SPLIT == 1:
        tl.store(c + rows * N + columns, total, (rows < M) & (columns < N))
    else:
        tl.atomic_add(c + rows * N + columns, total, (rows < M) & (columns < N))


def matmul(a, b):
    (M, K), N = a.shape, b.shape[1]
    c = a.new_empty(M, N, dtype=torch.float32)

    def grid(meta):
        return triton.cdiv(M, meta["ROWS"]), triton.cdiv(N, meta["COLUMNS"]), meta["SPLIT"]

    matmul_kernel[grid](a, b, c, M, N, K)
    return c


@triton.autotune([triton.Config({"ROWS": rows}, num_warps=rows) for rows in (1, 2, 8)], ["columns"])
@triton.jit
def softmax_kernel(x, rows, columns, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    inside = (row < rows) & (column < columns)
    values = tl.where(column < columns, tl.load(x + row * columns + column, inside, 0.0), -float("inf"))
    powers = tl.exp(values - tl.max(values, 1)[:, None])
    tl.store(x + row * columns + column, powers / tl.sum(powers, 1)[:, None], inside)


def softmax_(x):
    """In place, and without `restore_value`, which Triton itself would need."""
    rows, columns = x.shape
    softmax_kernel[lambda meta: (triton.cdiv(rows, meta["ROWS"]),)](x, rows, columns, triton.next_power_of_2(columns))
    return x


@triton.autotune(
    configs=[triton.Config({"ROWS": rows}) for rows in (2, 4, 16)], key=["N"], reset_to_zero=["d_weight", "d_bias"]
)
@triton.jit
def layer_norm_backward_kernel(dy, x, weight, dx, d_weight, d_bias, M, N, eps, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)
    places, inside = row * N + column[None, :], (row < M) & (column[None, :] < N)
    values, gradient = tl.load(x + places, inside, 0.0), tl.load(dy + places, inside, 0.0)
    centred = tl.where(inside, values - tl.sum(values, 1)[:, None] / N, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1) / N + eps)[:, None]
    normal, weighted = centred * scale, gradient * tl.load(weight + column, column < N, 0.0)[None, :]
    shared = tl.sum(weighted, 1)[:, None] + normal * tl.sum(weighted * normal, 1)[:, None]
    tl.store(dx + places, (weighted - shared / N) * scale, inside)
    tl.atomic_add(d_weight + column, tl.sum(gradient * normal, 0), column < N)
    tl.atomic_add(d_bias + column, tl.sum(gradient, 0), column < N)


def layer_norm_backward(dy, x, weight):
    (M, N), results = x.shape, (torch.empty_like(x), torch.zeros_like(weight), torch.zeros_like(weight))
    kernel = layer_norm_backward_kernel[lambda meta: (triton.cdiv(M, meta["ROWS"]),)]
    kernel(dy, x, weight, *results, M, N, eps=1e-5, WIDTH=triton.next_power_of_2(N))
    return results


@triton.autotune(
    configs=[triton.Config({"QUERIES": queries, "KEYS": keys}) for queries, keys in ((16, 16), (32, 16), (64, 32))],
    key=["length", "HEAD"],
    prune_configs_by={"perf_model": lambda QUERIES, **_: 1 / QUERIES, "top_k": 2},
)
@triton.jit
def attention_kernel(q, k, v, out, length, scale, HEAD: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    rows = tl.program_id(0) * QUERIES + tl.arange(0, QUERIES)[:, None]
    head = tl.program_id(1) * length * HEAD + tl.arange(0, HEAD)[None, :]
    queries = tl.load(q + head + rows * HEAD, rows < length, 0.0)
    top, weight = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    total = tl.zeros((QUERIES, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * QUERIES, KEYS):
        keys = start + tl.arange(0, KEYS)
        places, inside = head + keys[:, None] * HEAD, keys[:, None] < length
        scores = tl.dot(queries, tl.trans(tl.load(k + places, inside, 0.0))) * scale
        scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        powers, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay[:, None] + tl.dot(powers.to(tl.float16), tl.load(v + places, inside, 0.0))
        top, weight = new_top, weight * decay + tl.sum(powers, 1)
    tl.store(out + head + rows * HEAD, total / weight[:, None], rows < length)


def causal_attention(q, k, v):
    (heads, length, size), out = q.shape, torch.empty_like(q)
    attention_kernel[lambda meta: (triton.cdiv(length, meta["QUERIES"]), heads)](q, k, v, out, length, size**-0.5, size)
    return out
