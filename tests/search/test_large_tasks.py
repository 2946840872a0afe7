"""No task is too large to check: the reference comes in slices, and for the largest it is sampled."""

import ctypes

import pytest
import torch
import torch.nn.functional as F
from helpers import only_task
from torch._subclasses import FakeTensorMode

from torch_autosched.lowering.build import load, lower
from torch_autosched.search.measure.checking import accuracy, thinning
from torch_autosched.search.measure.checking.accuracy import check, make_cases
from torch_autosched.search.measure.checking.reference import Reference
from torch_autosched.search.measure.checking.room import Room
from torch_autosched.search.measure.checking.slicing import as_slices, volume, whole
from torch_autosched.search.space.default import default_schedule

R = torch.randn
TOKENS = 2085  # a long sum, whose last tile is ragged


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


PROGRAMS = {
    "a long product": (lambda a, b: (a @ b).relu(), R(9, 2100), R(2100, 7)),
    "grouped attention": (causal, *(R(1, heads, 21, 8).half() for heads in (4, 2, 2))),
    "a strided convolution": (lambda x, w: F.conv2d(x, w, None, 2, 1), R(2, 3, 9, 9), R(4, 3, 3, 3)),
    "one long row": (lambda x: x.softmax(0), R(2500)),
    "a reshaped intermediate": (lambda x: x.exp().view(15, 77).log_softmax(1), R(3, 5, 7, 11)),
    "a gather": (lambda t, i: F.layer_norm(t[i], [40]), R(11, 40), torch.randint(11, (30,))),
    "extrema and their places": (lambda x: x.min(1), R(3, 900)),
    "integers": (lambda x: (x.flip(0) * 3).sum(0), torch.randint(9, (700, 3))),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_slices_give_what_the_whole_does(name):
    program = only_task(*PROGRAMS[name]).program
    inputs = make_cases(program, "cpu")[0].inputs
    at_once, cramped = Reference(program, inputs, room=1 << 30), Reference(program, inputs, room=48 << 10)
    for output in program.outputs:
        expected = at_once.values(output, whole(output.shape))
        thinned = tuple(range(size // 3, size, 3) for size in output.shape)
        boxes = list(cramped.slices(output, whole(output.shape)))
        assert sum(map(volume, boxes)) == volume(whole(output.shape))
        for box in (*boxes, thinned):
            value, error = cramped.values(output, box)
            torch.testing.assert_close(value, expected.value[as_slices(box)], rtol=1e-10, atol=1e-12)
            torch.testing.assert_close(error, expected.error[as_slices(box)], rtol=1e-6, atol=1e-15)


def test_cases_share_their_memory_and_keep_nothing_when_there_is_no_room(monkeypatch):
    monkeypatch.setattr(accuracy, "room_for", lambda program, device: Room(working=1 << 20, kept=0))
    task = only_task(lambda x: x.softmax(-1), R(9, 1500))
    first, second, _ = make_cases(task.program, "cpu")
    assert first.memory is second.memory and not first.expected[0].bytes
    lowered = lower(default_schedule(task).mod)
    assert [check(lowered, load(lowered), case) for case in (first, second, first)] == [None] * 3
    assert "wrong result" in check(
        lowered, spoilt(lowered, first, lambda result, *_: result[8, 1499].mul_(1.01)), first
    )


def test_an_input_whose_elements_share_memory_gets_the_same_values_each_time():
    program = only_task(torch.sin, R(40).unfold(0, 8, 2)).program
    first, second = (make_cases(program, "cpu")[0].inputs[0] for _ in range(2))
    assert first.stride() == (2, 1) and torch.equal(first, second)


def spoilt(lowered, case, spoil):
    """The real kernel, after which `spoil` changes its result."""
    entry, (output,) = load(lowered), lowered.outputs

    def run(addresses, device):
        entry(addresses, device)
        memory = (ctypes.c_char * (output.span * output.dtype.bytes)).from_address(addresses[len(lowered.inputs)])
        result = torch.frombuffer(memory, dtype=case.inputs[0].dtype).as_strided(output.shape, output.strides)
        spoil(result, *case.inputs)

    return run


def with_mask(change, rows):
    """These rows of attention, as a kernel would give them whose causal mask had this flaw."""

    def spoil(result, q, k, v):
        mask = torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()
        change(mask)
        result[:, :, rows] = F.scaled_dot_product_attention(q[:, :, rows].float(), k.float(), v.float(), mask[rows])

    return spoil


FLAWS = {
    "one dropped term": with_mask(lambda mask: mask[:, 1500].zero_(), slice(None)),
    "a skipped causal tile": with_mask(lambda mask: mask[1984:2016, 640:672].zero_(), slice(1984, 2016)),
    "an unmasked causal tile": with_mask(lambda mask: mask[1984:2016, 1984:2016].fill_(True), slice(1984, 2016)),
    "a wrong edge tile": with_mask(lambda mask: mask[2080:, 2048:].zero_(), slice(2080, None)),
    "one unwritten result": lambda result, *_: result.view(torch.int16)[0, 0, 1002, 5].fill_(-1),
    "one stray value": lambda result, *_: result[0, 0, 1002, 5].fill_(-9),
}


@pytest.fixture(scope="module")
def sampled_attention():
    task = only_task(causal, *(R(1, 1, TOKENS, 64).bfloat16() for _ in range(3)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thinning, "_ON_THE_HOST", thinning._ON_THE_HOST._replace(points=1))
        boxes = thinning.boxes_to_check(task.program, task.program.outputs[0], "cpu")
        cases = make_cases(task.program, "cpu")
    rows = {row for box in boxes for row in box[2]}
    assert len(rows) < TOKENS / 12 and 1002 not in rows and {0, TOKENS - 1} < rows
    return lower(default_schedule(task).mod), cases


def test_a_sampled_check_passes_a_right_kernel(sampled_attention):
    lowered, cases = sampled_attention
    for spoil in (lambda *_: None, with_mask(lambda mask: None, slice(None))):
        assert [check(lowered, spoilt(lowered, case, spoil), case) for case in cases] == [None] * 4


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_sampled_check_catches(flaw, sampled_attention):
    lowered, cases = sampled_attention
    assert any("wrong result in" in str(check(lowered, spoilt(lowered, c, FLAWS[flaw]), c)) for c in cases)


@pytest.mark.parametrize(("function", "is_sampled"), [(torch.mm, True), (lambda a, b: (a * b).softmax(-1), False)])
def test_only_work_far_beyond_the_tensors_is_sampled(function, is_sampled):
    with FakeTensorMode():
        args = [torch.empty(8192, 8192) for _ in range(2)]
    program = only_task(function, *args).program
    boxes = thinning.boxes_to_check(program, program.outputs[0], "cpu")
    assert (sum(map(volume, boxes)) < 8192**2) == is_sampled
