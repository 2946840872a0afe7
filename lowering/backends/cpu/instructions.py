"""Helpers that some processors do in one instruction. `vectors` has the C for the others, and explains the `$`s."""

from typing import NamedTuple

from torch_autosched.lowering.ir.dtype import DType


class Special(NamedTuple):
    """The `body` of a helper, where the preprocessor's `condition` holds."""

    condition: str
    body: str


def _builtin(macro: str, body: str) -> Special:
    """Clang names its builtins otherwise, and finds most of these instructions by itself."""
    return Special(f"defined({macro}) && !defined(__clang__)", body)


def _accumulating(macro: str, instruction: str, register: str) -> Special:
    """In assembly, as the builtins' types differ between compilers and their versions."""
    operands = f'"+{register}"(c) : "{register}"(a), "{register}"(b)'
    return Special(f"defined({macro})", f'__asm__("{instruction}" : {operands});\n    return c;')


_BYTES = "(char __attribute__((vector_size(16))))"
_IN_LOW_HALF = "(long long __attribute__((vector_size(16)))){(long long)x}"
_TRUNCATE_TO_BYTES = _builtin("__AVX512F__", f"return ($V)__builtin_ia32_pmovdb512_mask(x, {_BYTES}{{0}}, -1);")

# By the helper, its type and its lanes.
SPECIALS = {
    ("fma", DType.float32, 16): _builtin("__AVX512F__", "return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);"),
    ("fma", DType.float64, 8): _builtin("__AVX512F__", "return __builtin_ia32_vfmaddpd512_mask(a, b, c, -1, 4);"),
    ("fma", DType.float32, 8): _builtin("__FMA__", "return __builtin_ia32_vfmaddps256(a, b, c);"),
    ("fma", DType.float64, 4): _builtin("__FMA__", "return __builtin_ia32_vfmaddpd256(a, b, c);"),
    ("fma", DType.float32, 4): _builtin("__FMA__", "return __builtin_ia32_vfmaddps(a, b, c);"),
    ("bfloat16_pairs", DType.float32, 16): _accumulating("__AVX512BF16__", "vdpbf16ps %2, %1, %0", "v"),
    ("uint8_int8_quads", DType.int32, 16): _accumulating("__AVX512VNNI__", "vpdpbusd %2, %1, %0", "v"),
    ("uint8_int8_quads", DType.int32, 8): _accumulating("__AVXVNNI__", "%{vex%} vpdpbusd %2, %1, %0", "x"),
    ("int8_quads", DType.int32, 4): _accumulating("__ARM_FEATURE_DOTPROD", "sdot %0.4s, %1.16b, %2.16b", "w"),
    ("int16_pairs", DType.int32, 16): _builtin(
        "__AVX512BW__", "return __builtin_ia32_pmaddwd512_mask(($W)a, ($W)b, a, -1);"
    ),
    ("int16_pairs", DType.int32, 8): _builtin("__AVX2__", "return __builtin_ia32_pmaddwd256(($W)a, ($W)b);"),
    ("int16_pairs", DType.int32, 4): _builtin("__SSE2__", "return __builtin_ia32_pmaddwd128(($W)a, ($W)b);"),
    # One permutation, which looks at no other bits, picks each from a table.
    ("four_bits_less", DType.float32, 16): _builtin(
        "__AVX512F__", "return __builtin_shuffle(@lane_numbers() - middle, x);"
    ),
    # GCC would convert bytes a few at a time.
    ("extend", DType.int8, 16): _builtin(
        "__AVX512F__", f"return __builtin_ia32_pmovsxbd512_mask({_BYTES}x, ($M){{0}}, -1);"
    ),
    ("extend", DType.uint8, 16): _builtin(
        "__AVX512F__", f"return __builtin_ia32_pmovzxbd512_mask({_BYTES}x, ($M){{0}}, -1);"
    ),
    ("extend", DType.int8, 8): _builtin("__AVX2__", f"return __builtin_ia32_pmovsxbd256({_BYTES}{_IN_LOW_HALF});"),
    ("extend", DType.uint8, 8): _builtin("__AVX2__", f"return __builtin_ia32_pmovzxbd256({_BYTES}{_IN_LOW_HALF});"),
    ("truncate", DType.int8, 16): _TRUNCATE_TO_BYTES,
    ("truncate", DType.uint8, 16): _TRUNCATE_TO_BYTES,
    # GCC would widen each half of the vector on its own.
    ("widen", DType.bfloat16, 16): _builtin(
        "__AVX512F__",
        "return ($V)(__builtin_ia32_pmovzxwd512_mask(($I)x, ($B){0}, -1) << 16);",
    ),
    ("widen", DType.bfloat16, 8): _builtin("__AVX2__", "return ($V)(__builtin_ia32_pmovzxwd256(($I)x) << 16);"),
    ("widen", DType.float16, 16): _builtin(
        "__AVX512F__", "return __builtin_ia32_vcvtph2ps512_mask(($I)x, ($V){0}, -1, 4);"
    ),
    ("widen", DType.float16, 8): _builtin("__F16C__", "return __builtin_ia32_vcvtph2ps256(($I)x);"),
    ("maxnum", DType.float32, 16): _builtin("__AVX512F__", "return __builtin_ia32_maxps512_mask(a, b, a, -1, 4);"),
    ("minnum", DType.float32, 16): _builtin("__AVX512F__", "return __builtin_ia32_minps512_mask(a, b, a, -1, 4);"),
    ("maxnum", DType.float32, 8): _builtin("__AVX__", "return __builtin_ia32_maxps256(a, b);"),
    ("minnum", DType.float32, 8): _builtin("__AVX__", "return __builtin_ia32_minps256(a, b);"),
    ("scale_unless_below", DType.float32, 16): _builtin(
        "__AVX512F__",
        "unsigned short kept = __builtin_ia32_cmpps512_mask(x, least, 5, -1, 4);"
        "\n    return __builtin_ia32_scalefps512_mask(y, shifted - (0x1.8p23f + 2 * 127), ($V){0}, kept, 4);",
    ),
    ("load_first", DType.float32, 16): _builtin(
        "__AVX512F__",
        "return __builtin_ia32_loadups512_mask(p, ($V){0}, (1 << at_least(at_most(count, 16), 0)) - 1);",
    ),
    ("load_first", DType.int32, 16): _builtin(
        "__AVX512F__",
        "return __builtin_ia32_loaddqusi512_mask(p, ($V){0}, (1 << at_least(at_most(count, 16), 0)) - 1);",
    ),
    ("load_between", DType.float32, 16): _builtin(
        "__AVX512F__",
        "int before = (1 << at_least(at_most(start, 16), 0)) - 1, within = (1 << at_least(at_most(end, 16), 0)) - 1;"
        "\n    return __builtin_ia32_loadups512_mask(p, ($V){0}, within & ~before);",
    ),
    ("store_first", DType.float32, 16): _builtin(
        "__AVX512F__",
        "__builtin_ia32_storeups512_mask(p, value, (1 << at_least(at_most(count, 16), 0)) - 1);",
    ),
    ("load_first", DType.float32, 8): _builtin(
        "__AVX__",
        "return __builtin_ia32_maskloadps256((const $V *)p, @lane_numbers:i32() < (int)at_most(count, 8));",
    ),
}
