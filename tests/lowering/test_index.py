import itertools
import random

import pytest

from torch_autosched.lowering.codegen.simplify import assuming, rejoined
from torch_autosched.lowering.ir.index import Var, as_index, less_than
from torch_autosched.lowering.runtime.arena import Lifetime, plan_arena

VARS = (Var("a", 4), Var("b", 6), Var("c", 7))
POINTS = [dict(zip("abc", point)) for point in itertools.product(*(range(var.extent) for var in VARS))]


def random_index(rng, depth):
    """An index, and the same arithmetic as unsimplified Python."""
    if depth == 0:
        var = rng.choice(VARS)
        return var.index, var.name
    (left, text), number = random_index(rng, depth - 1), rng.choice([1, 2, 3, 4, 6, 7, 12, 42])
    match rng.choice("+-*/%"):
        case "+":
            right, other = random_index(rng, depth - 1)
            return left * number + right, f"({text} * {number} + {other})"
        case "-":
            return number - left, f"({number} - {text})"
        case "*":
            return left * number, f"({text} * {number})"
        case "/":
            return left // number, f"({text} // {number})"
    return left % number, f"({text} % {number})"


@pytest.mark.parametrize("seed", range(5))
def test_simplifying_keeps_values_bounds_and_guards(seed):
    rng = random.Random(seed)
    for _ in range(100):
        index, text = random_index(rng, rng.randint(1, 5))
        bound = rng.randint(index.lo, index.hi + 1)
        guards = " and ".join(map(str, less_than(index, bound))) or "True"
        code = compile(f"{text}, {index}, {guards}", "<index>", "eval")
        for point in POINTS:
            expected, value, passes = eval(code, dict(point))
            assert value == expected and index.lo <= value <= index.hi, text
            assert passes == (expected < bound), text


def test_a_fused_index_cancels_against_its_strides():
    fused = Var("f", 49 * 8).index
    assert (fused // 49) * 49 + fused % 49 is fused
    assert (fused // 49) * 98 + (fused % 49) * 2 is fused * 2


def test_a_guard_that_bounds_prove_is_dropped():
    assert less_than(VARS[0].index * 6 + VARS[1].index, 24) == ()
    assert less_than(as_index(3), 3) != ()


def test_buffers_in_use_together_never_overlap_in_the_arena():
    rng = random.Random(0)
    for _ in range(50):
        buffers = [Lifetime(rng.randint(1, 3000), *sorted(rng.choices(range(12), k=2))) for _ in range(15)]
        offsets, size = plan_arena(buffers)
        for (a, start), (b, other) in itertools.combinations(zip(buffers, offsets), 2):
            assert a.last < b.first or b.last < a.first or start + a.size <= other or other + b.size <= start
        assert all(offset % 16 == 0 and offset + buffer.size <= size for buffer, offset in zip(buffers, offsets))


def test_a_chain_of_buffers_needs_room_for_two():
    assert plan_arena([Lifetime(1024, step, step + 1) for step in range(10)])[1] == 2048


@pytest.mark.parametrize("seed", range(3))
def test_rejoining_digits_keeps_their_value(seed):
    rng = random.Random(seed)
    for _ in range(100):
        number, middle, last = random_index(rng, rng.randint(1, 4))[0], rng.choice([2, 3, 7]), rng.choice([2, 3, 4])
        index = number // (middle * last) * middle + number // last % middle + random_index(rng, 2)[0]
        code = compile(f"{index} == {rejoined(index)}", "<index>", "eval")
        assert all(eval(code, dict(point)) for point in POINTS), index


def test_digits_that_were_simplified_apart_are_rejoined():
    fused = VARS[0].index * 516 + VARS[1].index
    assert rejoined(fused // 9 * 3 + fused // 3 % 3) is fused // 3
    block, lane = Var("block", 18).index, Var("lane", 528).index
    assert rejoined((block * 11 + lane // 48) // 16 * 768 + (block * 528 + lane) % 768) is block * 528 + lane


def test_a_guard_makes_a_division_needless():
    lane, group = VARS[2].index, VARS[0].index
    channel, guards = group * 4 + lane, less_than(lane, 4)
    assert (assuming(channel // 4, guards), assuming(channel % 4, guards)) == (group, lane)
    assert assuming(channel % 4, less_than(lane, 5)) is channel % 4
