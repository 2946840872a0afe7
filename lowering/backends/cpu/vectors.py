"""The C types and helper functions that a kernel uses, written with GCC's and Clang's vector extensions.

A scalar is a vector of one lane. In registers a narrower float is an already rounded float32, and a bool is an
int32 of all zeros or all ones.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import dedent

from torch_autosched.lowering.backends.cpu.instructions import SPECIALS
from torch_autosched.lowering.backends.cpu.vector_math import FLOAT32_FUNCTIONS
from torch_autosched.lowering.ir.dtype import DType

C_TYPES = {
    DType.bool: "unsigned char", DType.uint8: "unsigned char", DType.int8: "signed char", DType.int16: "short",
    DType.int32: "int", DType.int64: "long long", DType.float16: "unsigned short",
    DType.bfloat16: "unsigned short", DType.float32: "float", DType.float64: "double",
    DType.float8_e4m3fn: "unsigned char", DType.float8_e5m2: "unsigned char",
}  # fmt: skip
_SHORT_NAMES = {
    DType.bool: "b8", DType.uint8: "u8", DType.int8: "i8", DType.int16: "i16", DType.int32: "i32",
    DType.int64: "i64", DType.float16: "f16", DType.bfloat16: "bf16", DType.float32: "f32", DType.float64: "f64",
    DType.float8_e4m3fn: "e4m3", DType.float8_e5m2: "e5m2",
}  # fmt: skip
_BY_SHORT_NAME = {name: dtype for dtype, name in _SHORT_NAMES.items()}
_INTEGER_OF_BITS = {8: DType.int8, 16: DType.int16, 32: DType.int32, 64: DType.int64}

PRELUDE = """\
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif
INLINE long at_most(long x, long limit) { return x < limit ? x : limit; }
INLINE long at_least(long x, long limit) { return x > limit ? x : limit; }
INLINE long inside(long x, long size) { return at_most(at_least(x < 0 ? x + size : x, 0), size - 1); }
"""

# In these, $V is the register type, $B the integers of its width, $M a bool, $R the type in memory, $I the
# integers of that width, $H unsigned ones of 16 bits, $W twice as many signed ones, $S one element of $R, $E one lane
# and $N the lane count. `@name` is a helper, `@name:f32` one of another type.
_HELPERS = {
    "splat": "$V $F($E x) { return x - ($V){0}; }",
    "lane_numbers": "$V $F(void) { return ($V){$LANES}; }",
    "select": """
        $V $F($M test, $V a, $V b) {
            $B bits = __builtin_convertvector(test, $B);
            return ($V)((bits & ($B)a) | (~bits & ($B)b));
        }""",
    "max": "$V $F($V a, $V b) { return @select(__builtin_convertvector((a > b) | (a != a), $M), a, b); }",
    "min": "$V $F($V a, $V b) { return @select(__builtin_convertvector((a < b) | (a != a), $M), a, b); }",
    "maxnum": "$V $F($V a, $V b) { return @select(__builtin_convertvector(a > b, $M), a, b); }",
    "minnum": "$V $F($V a, $V b) { return @select(__builtin_convertvector(a < b, $M), a, b); }",
    "logaddexp": """
        $V $F($V a, $V b) {  // two like infinities are 0 apart
            $V high = @max(a, b), distance = @select(__builtin_convertvector(a == b, $M), ($V){0}, @min(a, b) - high);
            return high + @log1p(@exp(distance));
        }""",
    "bfloat16_pairs": """
        $V $F($B a, $B b, $V c) {  // c, plus the products of the two bfloat16 halves of each lane
            return @fma(($V)(a << 16), ($V)(b << 16), @fma(($V)(a & ~0xffff), ($V)(b & ~0xffff), c));
        }""",
    "int16_pairs": "$V $F($V a, $V b) { return (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16); }",
    "even_bytes": "$V $F($V x) { return ($V)(($W)x << 8 >> 8); }",
    "odd_bytes": "$V $F($V x) { return ($V)(($W)x >> 8); }",
    "int8_quads": """
        $V $F($V a, $V b, $V c) {  // c, plus the products of the four bytes of each lane
            return c + @int16_pairs(@even_bytes(a), @even_bytes(b)) + @int16_pairs(@odd_bytes(a), @odd_bytes(b));
        }""",
    "uint8_int8_quads": """
        $V $F($V a, $V b, $V c) {  // c, plus the products of the four bytes of each lane
            return c + @int16_pairs(a & 0xff00ff, @even_bytes(b)) + @int16_pairs(a >> 8 & 0xff00ff, @odd_bytes(b));
        }""",
    "four_bits_less": "$V $F($B x, $E middle) { return __builtin_convertvector(x & 15, $V) - middle; }",
    "add_block": """
        $V $F($V *total, $V block) {  // adds a block of a long sum to its total, and returns what that rounds off
            $V before = *total, lost = block - ((*total = before + block) - before);
            return @select(__builtin_convertvector(lost - lost == 0, $M), lost, ($V){0});  // an infinity loses nothing
        }""",
    "broadcast": "$V $F(const $S *p) { return @widen(*p - ($R){0}); }",
    "load": "$V $F(const $S *p) { $R x; __builtin_memcpy(&x, p, sizeof x); return @widen(x); }",
    "store": "void $F($S *p, $V value) { $R x = @narrow(value); __builtin_memcpy(p, &x, sizeof x); }",
    "load_first": """
        $V $F(const $S *p, long count) {
            if (count >= $N) return @load(p);
            $R x = {0};
            for (long lane = 0; lane < count; lane++) x[lane] = p[lane];
            return @widen(x);
        }""",
    "load_between": """
        $V $F(const $S *p, long start, long end) {
            if (start <= 0 && end >= $N) return @load(p);
            $R x = {0};
            for (long lane = at_least(start, 0); lane < at_most(end, $N); lane++) x[lane] = p[lane];
            return @widen(x);
        }""",
    "store_first": """
        void $F($S *p, $V value, long count) {
            $R x = @narrow(value);
            if (count >= $N) __builtin_memcpy(p, &x, sizeof x);
            else for (long lane = 0; lane < count; lane++) p[lane] = x[lane];
        }""",
    "widen": "$V $F($R x) { return x; }",
    "narrow": "$R $F($V x) { return x; }",
    "extend": "$M $F($V x) { return __builtin_convertvector(x, $M); }",
    "truncate": "$V $F($M x) { return __builtin_convertvector(x, $V); }",
    "transpose": """
        void $F($V rows[$N]) {  // interleaving the two halves, log2(N) times over, transposes
            _Pragma("GCC unroll 4") for (int step = 1; step < $N; step *= 2) {
                $V next[$N];
                _Pragma("GCC unroll 8") for (int i = 0; i < $N / 2; i++) {
                    next[2 * i] = SHUFFLE($B, rows[i], rows[i + $N / 2], $LOW_HALVES);
                    next[2 * i + 1] = SHUFFLE($B, rows[i], rows[i + $N / 2], $HIGH_HALVES);
                }
                _Pragma("GCC unroll 16") for (int i = 0; i < $N; i++) rows[i] = next[i];
            }
        }""",
}
_TYPED_HELPERS = {
    ("widen", DType.bool): "$V $F($R x) { return __builtin_convertvector(x != 0, $V); }",
    ("narrow", DType.bool): "$R $F($V x) { return __builtin_convertvector(x & 1, $R); }",
    ("widen", DType.bfloat16): "$V $F($R x) { return ($V)(__builtin_convertvector(x, $B) << 16); }",
    ("narrow", DType.bfloat16): """
        $R $F($V x) {  // to nearest, ties to even
            $B bits = ($B)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
            return __builtin_convertvector(@select:i32(x != x, @splat:i32(0x7fc0), rounded), $R);
        }""",
    ("widen", DType.float16): """
        $V $F($R x) {
            $B bits = __builtin_convertvector(x, $B), magnitude = bits & 0x7fff;
            $B rebias = @select:i32(magnitude >= 0x7c00, @splat:i32(224 << 23), @splat:i32(112 << 23));
            $V subnormal = __builtin_convertvector(magnitude, $V) * 0x1p-24f;
            $B wide = @select:i32(magnitude < 0x400, ($B)subnormal, (magnitude << 13) + rebias);
            return ($V)(wide | (bits & 0x8000) << 16);
        }""",
    ("narrow", DType.float16): """
        $R $F($V x) {  // to nearest, ties to even
            $B bits = ($B)x & 0x7fffffff;
            $B half = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
            // Adding 0.5 leaves the multiple of 2^-24 in the low bits, correctly rounded.
            half = @select:i32(bits < 113 << 23, ($B)(($V)bits + 0.5f) - (126 << 23), half);
            half = @select:i32(bits >= 143 << 23, @splat:i32(0x7c00), half);
            half = @select:i32(x != x, @splat:i32(0x7e00), half);
            return __builtin_convertvector(half | (($B)x >> 16 & 0x8000), $R);
        }""",
    ("widen", DType.float8_e5m2): "$V $F($R x) { return @widen:f16(__builtin_convertvector(x, $H) << 8); }",
    ("narrow", DType.float8_e5m2): """
        $R $F($V x) {  // to nearest, ties to even
            $B bits = ($B)x & 0x7fffffff;
            $B code = (bits - (112 << 23) + 0xfffff + (bits >> 21 & 1)) >> 21;
            // Adding 128 leaves the multiple of 2^-16 in the low bits, correctly rounded.
            code = @select:i32(bits < 113 << 23, ($B)(($V)bits + 128.0f) - (134 << 23), code);
            code = @select:i32(x != x, @splat:i32(0x7f), @minnum:i32(code, @splat:i32(0x7c)));
            return ($R)@truncate:u8(code | (($B)x >> 24 & 0x80));
        }""",
    ("widen", DType.float8_e4m3fn): """
        $V $F($R x) {  // as the float16 with the same digits, whose exponent is 8 too low
            $H bits = __builtin_convertvector(x, $H), magnitude = bits & 0x7f;
            return @widen:f16((bits & 0x80) << 8 | magnitude << 7 | ($H)(magnitude == 0x7f)) * 256.0f;
        }""",
    ("narrow", DType.float8_e4m3fn): """
        $R $F($V x) {  // to nearest, ties to even, and at most 448
            $B bits = ($B)x & 0x7fffffff;
            $B code = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
            // Adding 2^14 leaves the multiple of 2^-9 in the low bits, correctly rounded.
            code = @select:i32(bits < 121 << 23, ($B)(($V)bits + 0x1p14f) - (141 << 23), code);
            code = @select:i32(x != x, @splat:i32(0x7f), @minnum:i32(code, @splat:i32(0x7e)));
            return ($R)@truncate:u8(code | (($B)x >> 24 & 0x80));
        }""",
}


@dataclass(frozen=True)
class Vector:
    dtype: DType
    lanes: int

    @property
    def register(self) -> DType:
        return DType.int32 if self.dtype is DType.bool else self.dtype.arithmetic

    @property
    def name(self) -> str:
        return f"{_SHORT_NAMES[self.dtype]}x{self.lanes}"

    def of(self, dtype: DType) -> Vector:
        return Vector(dtype, self.lanes)


class Library:
    """Collects the definition of each type and helper that is asked for, after those that it needs."""

    def __init__(self) -> None:
        self._types: dict[str, str] = {}
        self._helpers: dict[str, str] = {}

    def text(self) -> str:
        return "\n".join([PRELUDE, *self._types.values(), "", *self._helpers.values(), ""])

    def type(self, vector: Vector) -> str:
        """The type that holds `vector` in registers."""
        return self.memory_type(vector.of(vector.register))

    def memory_type(self, vector: Vector) -> str:
        size = vector.dtype.bytes * vector.lanes
        definition = f"typedef {C_TYPES[vector.dtype]} {vector.name} __attribute__((vector_size({size})));"
        self._types.setdefault(vector.name, definition)
        return vector.name

    def shuffled(self, vector: Vector, first: str, second: str, lanes: Sequence[int]) -> str:
        """Those lanes of two vectors, where the second's are counted after the first's."""
        numbers = self.type(vector.of(_INTEGER_OF_BITS[vector.register.bits]))
        return f"SHUFFLE({numbers}, {first}, {second}, {', '.join(map(str, lanes))})"

    def call(self, helper: str, vector: Vector, *arguments: str) -> str:
        return f"{self._function(helper, vector)}({', '.join(arguments)})"

    def _function(self, helper: str, vector: Vector) -> str:
        name = f"{helper}_{vector.name}"
        if name not in self._helpers:
            template = dedent(_template(helper, vector)).strip()
            text = self._expand(template, name, vector)
            if special := SPECIALS.get((helper, vector.dtype, vector.lanes)):
                header, _, rest = text.partition("{")
                body = self._expand(special.body, name, vector)
                condition = f"#if {special.condition}"
                text = f"{header}{{\n{condition}\n    {body}\n#else\n    {rest[:-1].strip()}\n#endif\n}}"
            self._helpers[name] = f"INLINE {text}"
        return name

    def _expand(self, template: str, name: str, vector: Vector) -> str:
        count, half = vector.lanes, vector.lanes // 2
        fields = {
            "F": lambda: name,
            "V": lambda: self.type(vector),
            "B": lambda: self.type(vector.of(_INTEGER_OF_BITS[vector.register.bits])),
            "M": lambda: self.type(vector.of(DType.bool)),
            "R": lambda: self.memory_type(vector),
            "I": lambda: self.memory_type(vector.of(_INTEGER_OF_BITS[vector.dtype.bits])),
            "H": lambda: self.memory_type(vector.of(DType.float16)),
            "W": lambda: self.memory_type(Vector(DType.int16, 2 * count)),
            "S": lambda: C_TYPES[vector.dtype],
            "E": lambda: C_TYPES[vector.register],
            "N": lambda: str(count),
            "LANES": lambda: ", ".join(map(str, range(count))),
            "LOW_HALVES": lambda: ", ".join(f"{i}, {i + count}" for i in range(half)),
            "HIGH_HALVES": lambda: ", ".join(f"{i}, {i + count}" for i in range(half, count)),
        }
        text = re.sub(r"\$([A-Z_]+)", lambda match: fields[match[1]](), template)
        return re.sub(
            r"@(\w+)(?::(\w+))?",
            lambda match: self._function(match[1], vector.of(_BY_SHORT_NAME.get(match[2], vector.dtype))),
            text,
        )


def _template(helper: str, vector: Vector) -> str:
    dtype = vector.dtype
    if template := _TYPED_HELPERS.get((helper, dtype)) or _HELPERS.get(helper):
        return template
    if dtype is DType.float32 and helper in FLOAT32_FUNCTIONS:  # for one lane too: a value must not depend on its tile
        return FLOAT32_FUNCTIONS[helper]
    if helper.startswith("fold_"):
        return _fold(helper.removeprefix("fold_"), vector.lanes)
    if helper == "abs":
        negated = "@select(__builtin_convertvector(x < 0, $M), -x, x)"
        without_sign = "($V)(($B)x & ~($B)@splat(-0.0))"
        return f"$V $F($V x) {{ return {without_sign if dtype.is_float else negated}; }}"
    suffix = "f" if dtype is DType.float32 else ""
    if helper == "fma":
        return f"""
            $V $F($V a, $V b, $V c) {{
            #ifdef __FP_FAST_FMA
                _Pragma("omp simd")
                for (int lane = 0; lane < $N; lane++) c[lane] = __builtin_fma{suffix}(a[lane], b[lane], c[lane]);
                return c;
            #else
                return a * b + c;
            #endif
            }}"""
    parameters, operands = ("$V x, $V y", "x[lane], y[lane]") if helper in ("pow", "fmod") else ("$V x", "x[lane]")
    return f"""
        $V $F({parameters}) {{
            _Pragma("omp simd")
            for (int lane = 0; lane < $N; lane++) x[lane] = __builtin_{helper}{suffix}({operands});
            return x;
        }}"""


def _fold(reducer: str, lanes: int) -> str:
    """Combine all lanes into one, by halves."""
    lines = ["$E $F($V x) {"]
    for distance in (lanes >> shift for shift in range(1, lanes.bit_length())):
        other = f"SHUFFLE($B, x, x, {', '.join(str(lane ^ distance) for lane in range(lanes))})"
        lines.append(f"    x = x + {other};" if reducer == "add" else f"    x = @{reducer}(x, {other});")
    return "\n".join([*lines, "    return x[0];", "}"])
