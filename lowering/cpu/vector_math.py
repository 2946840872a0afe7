"""float32 functions over whole vectors, as templates for `vectors.Library`.

The polynomials are minimax fits, each named beside its coefficients. Other functions, and float64, call
the C library one lane at a time.
"""


def _horner(result: str, x: str, coefficients: tuple[float, ...]) -> str:
    first, *rest = coefficients
    steps = [f"{result} = @fma({result}, {x}, @splat({coefficient}f));" for coefficient in rest]
    return "\n            ".join([f"$V {result} = @splat({first}f);", *steps])


# (exp(r) - 1 - r) / r^2 for |r| <= ln(2) / 2
_EXP = (0.00138146128, 0.00836871006, 0.041668389, 0.166665211, 0.49999994)
# log(erfc(x)) / x for 0 <= x <= 4
_ERF = (
    -4.06552463e-05, 0.000380673824, -0.00125097996, -0.000206570752,
    0.0193221811, -0.102814525, -0.636616468, -1.12837923,
)  # fmt: skip
# (2 atanh(s) / s - 2) / s^2, in s^2, for |s| <= 3 - 2 sqrt(2)
_LOG = (0.298721522, 0.399775267, 0.666667759)

FLOAT32_FUNCTIONS = {
    "reduce_exp": f"""
        $V $F($V x, $B *n) {{  // exp(x) = 2^n * (1 + the result)
            $V shifted = @fma(x, @splat(1.44269502f), @splat(0x1.8p23f)), whole = shifted - 0x1.8p23f;
            *n = ($B)shifted - 0x4b400000;
            $V r = @fma(whole, @splat(-0x1.62e4p-1f), x);  // ln(2) in two parts, the first exact
            r = @fma(whole, @splat(-1.42860677e-6f), r);
            {_horner("p", "r", _EXP)}
            return @fma(p, r * r, r);
        }}""",
    "power_of_two": "$V $F($B n) { return ($V)((n + 127) << 23); }",
    "exp": """
        $V $F($V x) {
            $B n, vanishes = x < -104.0f;  // skip those: an underflow takes the processor's slow path
            x = @select(x > 89.0f, @splat(89.0f), ($V)(($B)x & ~vanishes));
            $V y = @reduce_exp(x, &n) + 1.0f;
            y = y * @power_of_two(n >> 1) * @power_of_two(n - (n >> 1));
            return ($V)(($B)y & ~vanishes);
        }""",
    "exp2": f"""
        $V $F($V x) {{
            $B vanishes = x < -150.0f;
            x = @select(x > 129.0f, @splat(129.0f), ($V)(($B)x & ~vanishes));
            $V shifted = x + 0x1.8p23f, r = (x - (shifted - 0x1.8p23f)) * 0.693147182f;
            $B n = ($B)shifted - 0x4b400000;
            {_horner("p", "r", _EXP)}
            $V y = (@fma(p, r * r, r) + 1.0f) * @power_of_two(n >> 1) * @power_of_two(n - (n >> 1));
            return ($V)(($B)y & ~vanishes);
        }}""",
    "expm1_moderate": """
        $V $F($V x) {  // for |x| < 80
            $B n;
            $V y = @reduce_exp(x, &n), scale = @power_of_two(n);
            return @fma(y, scale, scale - 1.0f);
        }""",
    "with_sign": "$V $F($V magnitude, $V sign) { return ($V)(($B)@abs(magnitude) | (($B)sign & ~0x7fffffff)); }",
    "tanh": """
        $V $F($V x) {
            $V a = @abs(x), grown = @expm1_moderate(@select(a > 10.0f, @splat(10.0f), a) * 2.0f);
            return @with_sign(grown / (grown + 2.0f), x);
        }""",
    "erf": f"""
        $V $F($V x) {{
            $V a = @abs(x);
            a = @select(a > 4.0f, @splat(4.0f), a);
            {_horner("p", "a", _ERF)}
            return @with_sign(@expm1_moderate(p * a), x);
        }}""",
    "log": f"""
        $V $F($V x) {{
            $B tiny = x < 0x1p-126f, bits = ($B)@select(tiny, x * 0x1p24f, x);
            $B n = (bits - 0x3f3504f3) >> 23;  // x = 2^n * m, with m between sqrt(1/2) and sqrt(2)
            $V f = ($V)(bits - (n << 23)) - 1.0f, s = f / (f + 2.0f), square = s * s;
            {_horner("p", "square", _LOG)}
            $V whole = __builtin_convertvector(n - (tiny & 24), $V);
            $V y = @fma(whole, @splat(1.42860677e-6f), s * (p * square - f)) + f;
            y = @fma(whole, @splat(0x1.62e4p-1f), y);
            y = @select(x < __builtin_inff(), y, x);
            return @select(x > 0.0f, y, @select(x == 0.0f, @splat(-__builtin_inff()), @splat(__builtin_nanf(""))));
        }}""",
}
