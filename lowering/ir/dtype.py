"""Element types, named as PyTorch names them."""

from __future__ import annotations

import re
from enum import Enum

from torch_autosched.lowering.errors import DefinitionError


class DType(Enum):
    bool = "bool"
    uint8 = "uint8"
    int8 = "int8"
    int16 = "int16"
    int32 = "int32"
    int64 = "int64"
    float8_e4m3fn = "float8_e4m3fn"  # it has no infinity: what is too large for it becomes 448
    float8_e5m2 = "float8_e5m2"
    float16 = "float16"
    bfloat16 = "bfloat16"
    float32 = "float32"
    float64 = "float64"

    def __init__(self, name: str) -> None:
        self.bits = int(width[0]) if (width := re.search(r"\d+", name)) else 8
        self.bytes = self.bits // 8
        self.is_float = "float" in name
        self.is_half = self.is_float and self.bits == 16
        self.is_float8 = self.is_float and self.bits == 8
        self.only_stores = self.is_half or self.is_float8
        self.is_quantised = self.bits == 8 and name != "bool"

    def __str__(self) -> str:
        return self.name

    @staticmethod
    def of(dtype: object) -> DType:
        """From a torch type, or from one of these."""
        name = str(dtype).removeprefix("torch.")
        if name not in DType.__members__:
            raise DefinitionError(f"{name} is not supported")
        return DType(name)

    @property
    def arithmetic(self) -> DType:
        """The type that values of this type are computed in."""
        return DType.float32 if self.only_stores else self

    @property
    def limits(self) -> tuple[float, float]:
        if self.is_float:
            return -float("inf"), float("inf")
        if self is DType.bool:
            return False, True
        if self is DType.uint8:
            return 0, 255
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
