"""Activation functions."""

import math

import torch

from torch_autosched.lowering.ir.expr import Expr, Number, apply
from torch_autosched.ops.elementwise import elementwise
from torch_autosched.ops.functions import where

aten = torch.ops.aten


@elementwise(aten.relu.default)
def relu(x: Expr) -> Expr:
    return apply("max", x, 0)


@elementwise(aten.leaky_relu.default)
def leaky_relu(x: Expr, negative_slope: Number = 0.01) -> Expr:
    return where(x > 0, x, x * negative_slope)


@elementwise(aten._prelu_kernel.default, operands=2)
def prelu(x: Expr, slope: Expr) -> Expr:
    return where(x > 0, x, x * slope)


@elementwise(aten.elu.default)
def elu(x: Expr, alpha: Number = 1, scale: Number = 1, input_scale: Number = 1) -> Expr:
    return where(x > 0, x * scale, apply("expm1", x * input_scale) * (alpha * scale))


@elementwise(aten.sigmoid.default)
def sigmoid(x: Expr) -> Expr:
    return 1 / (apply("exp", -x) + 1)


@elementwise(aten.silu.default)
def silu(x: Expr) -> Expr:
    return x / (apply("exp", -x) + 1)


@elementwise(aten.gelu.default)
def gelu(x: Expr, approximate: str = "none") -> Expr:
    if approximate == "tanh":
        return x * 0.5 * (apply("tanh", (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)) + 1)
    return x * 0.5 * (apply("erf", x * math.sqrt(0.5)) + 1)


@elementwise(aten.softplus.default)
def softplus(x: Expr, beta: Number = 1, threshold: Number = 20) -> Expr:
    return where(x * beta > threshold, x, apply("log1p", apply("exp", x * beta)) / beta)


@elementwise(aten.mish.default)
def mish(x: Expr) -> Expr:
    return x * apply("tanh", apply("log1p", apply("exp", x)))


@elementwise(aten.hardsigmoid.default)
def hardsigmoid(x: Expr) -> Expr:
    return apply("min", relu(x + 3), 6) / 6


@elementwise(aten.hardswish.default)
def hardswish(x: Expr) -> Expr:
    return x * apply("min", relu(x + 3), 6) / 6
