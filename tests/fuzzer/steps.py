"""The registry of steps, and what the functions that draw them share."""

OPERATORS = {}  # with their weights
SOME_RANK = range(1, 6)
WIDTHS = (1, 2, 3, 4, 5, 8, 13, 16, 17)


class Unsuitable(Exception):
    """The operands that were drawn do not suit the operator."""


def operator(weight):
    return lambda function: OPERATORS.update({function: weight}) or function


def one_of(b, options, **names):
    """Adds one of the lines of `options`, which are also parted by semicolons."""
    sources = [source.strip() for line in options.strip().splitlines() for source in line.split(";")]
    return b.add(b.rng.choice(sources).format(**names))
