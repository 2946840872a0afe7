"""A GPU's conversions to and from float8, in NumPy. Those of Triton's interpreter round some values wrongly."""

from functools import cache
from typing import Any

import numpy as np

_FRACTION_BITS = {"fp8e4nv": 3, "fp8e5": 2}  # by Triton's name for the type
_SIGN, _NAN = 0x80, 0x7F


@cache
def _magnitudes(name: str) -> Any:
    """The value of each code that has no sign."""
    bits = _FRACTION_BITS[name]
    exponent, fraction = np.divmod(np.arange(_SIGN), 1 << bits)
    bias = (1 << 6 - bits) - 1
    values = np.ldexp((exponent > 0) + fraction / (1 << bits), np.maximum(exponent, 1) - bias).astype(np.float32)
    if name == "fp8e5":
        values[-4:] = np.inf, np.nan, np.nan, np.nan
    values[_NAN] = np.nan
    return values


def decoded(codes: Any, name: str) -> Any:
    return np.concatenate([_magnitudes(name), -_magnitudes(name)])[codes]


def encoded(values: Any, name: str) -> Any:
    """To nearest, ties to even, and never past the largest finite value."""
    finite = _magnitudes(name)[np.isfinite(_magnitudes(name))]
    midpoints = (finite[:-1] + finite[1:]) / 2
    below, above = (np.searchsorted(midpoints, np.abs(values), side) for side in ("left", "right"))  # type: ignore[call-overload]
    codes = np.where(np.isnan(values), _NAN, np.where(below % 2, above, below))
    return (codes | np.signbit(values) * _SIGN).astype(np.uint8)
