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

# Adding 1.5 * 2^23 rounds a number to the integer n, and leaves n in the low bits of the `shifted` sum.
# A `bias` that is added with it makes those bits a float's exponent.
FLOAT32_FUNCTIONS = {
    "reduce_exp": """
        $V $F($V x, float bias, $V *shifted) {  // x = n * ln(2) + the result
            *shifted = @fma(x, @splat(1.44269502f), @splat(0x1.8p23f + bias));
            $V n = *shifted - (0x1.8p23f + bias);
            $V r = @fma(n, @splat(-0x1.62e4p-1f), x);  // ln(2) in two parts, the first exact
            return @fma(n, @splat(-1.42860677e-6f), r);
        }""",
    "exp_near_zero": f"""
        $V $F($V r) {{
            {_horner("p", "r", (*_EXP, 1.0, 1.0))}
            return p;
        }}""",
    "with_exponent": "$V $F($B biased) { return ($V)(biased << 23); }",
    "scale_unless_below": """
        $V $F($V y, $V shifted, $V x, $V least) {  // y * 2^n; or 0, without the slow path of an underflow
            $B kept = ~(x < least), both = ($B)shifted & kept;  // 2^n may be no float, so it is two, each with a bias
            return ($V)(($B)y & kept) * @with_exponent(both >> 1) * @with_exponent(both - (both >> 1));
        }""",
    "exp": """
        $V $F($V x) {
            $V shifted, y = @exp_near_zero(@reduce_exp(@minnum(@splat(89.0f), x), 2 * 127, &shifted));
            return @scale_unless_below(y, shifted, x, @splat(-104.0f));
        }""",
    # A sigmoid's denominator. Nothing tiny survives the sum, so one factor will do, of half the size lest it overflow.
    "exp_plus_one": f"""
        $V $F($V x) {{
            $V shifted, r = @reduce_exp(@maxnum(@splat(-80.0f), @minnum(@splat(89.0f), x)), 127 - 1, &shifted);
            {_horner("twice", "r", tuple(2 * coefficient for coefficient in (*_EXP, 1.0, 1.0)))}
            return @fma(twice, @with_exponent(($B)shifted), @splat(1.0f));
        }}""",
    "exp2": """
        $V $F($V x) {
            x = @minnum(@splat(129.0f), x);
            const float shift = 0x1.8p23f + 2 * 127;
            $V shifted = x + shift, y = @exp_near_zero((x - (shifted - shift)) * 0.693147182f);
            return @scale_unless_below(y, shifted, x, @splat(-150.0f));
        }""",
    "expm1_moderate": f"""
        $V $F($V x) {{  // for |x| < 80
            $V shifted, r = @reduce_exp(x, 127, &shifted), scale = @with_exponent(($B)shifted);
            {_horner("p", "r", _EXP)}
            return @fma(@fma(p, r * r, r), scale, scale - 1.0f);
        }}""",
    "with_sign": "$V $F($V magnitude, $V sign) { return ($V)(($B)@abs(magnitude) | (($B)sign & ~0x7fffffff)); }",
    "tanh": """
        $V $F($V x) {
            $V grown = @expm1_moderate(@minnum(@splat(10.0f), @abs(x)) * 2.0f);
            return @with_sign(grown / (grown + 2.0f), x);
        }""",
    "erf": f"""
        $V $F($V x) {{
            $V a = @minnum(@splat(4.0f), @abs(x));
            {_horner("p", "a", _ERF)}
            return @with_sign(@expm1_moderate(p * a), x);
        }}""",
    "reduce_log": f"""
        $V $F($V x, $V *whole, $V *rest) {{  // x = 2^whole * m, and log(m) = the result + rest
            $B tiny = x < 0x1p-126f, bits = ($B)@select(tiny, x * 0x1p24f, x);
            $B n = (bits - 0x3f3504f3) >> 23;  // so that m is between sqrt(1/2) and sqrt(2)
            $V f = ($V)(bits - (n << 23)) - 1.0f, s = f / (f + 2.0f), square = s * s;
            {_horner("p", "square", _LOG)}
            *whole = __builtin_convertvector(n - (tiny & 24), $V);
            *rest = s * (p * square - f);
            return f;
        }}""",
    "log_at_the_edges": """
        $V $F($V x, $V y) {  // y is the logarithm wherever x is positive and finite
            y = @select(x < __builtin_inff(), y, x);
            return @select(x > 0.0f, y, @select(x == 0.0f, @splat(-__builtin_inff()), @splat(__builtin_nanf(""))));
        }""",
    "log": """
        $V $F($V x) {
            $V whole, rest, f = @reduce_log(x, &whole, &rest);
            $V y = @fma(whole, @splat(1.42860677e-6f), rest) + f;
            return @log_at_the_edges(x, @fma(whole, @splat(0x1.62e4p-1f), y));
        }""",
    # These two are exact at the powers of their base, which a multiple of `log` is not.
    "log2": """
        $V $F($V x) {
            $V whole, rest, f = @reduce_log(x, &whole, &rest);
            return @log_at_the_edges(x, @fma(f, @splat(1.44269502f), rest * 1.44269502f) + whole);
        }""",
    "log10": """
        $V $F($V x) {
            $V whole, rest, f = @reduce_log(x, &whole, &rest);
            $V y = @fma(f, @splat(0.434294492f), @fma(whole, @splat(4.60503907e-6f), rest * 0.434294492f));
            return @log_at_the_edges(x, @fma(whole, @splat(0x1.344p-2f), y));  // log10(2) in two parts, the last exact
        }""",
}
