"""Make a failing program as small as it can be while it still fails in the same way."""

import re
from dataclasses import fields, replace

from fuzzer.programs import Input, Modes


def shrunk(program, still_fails):
    while True:
        smaller = program
        for simplifications in (_fewer_calls, _fewer_results, _fewer_steps, _plainer_modes, _plainer_inputs):
            position = 0
            while position < len(candidates := list(simplifications(smaller))):
                if still_fails(candidate := _without_unused(candidates[position])):
                    smaller = candidate
                else:
                    position += 1
        if smaller == program:
            return program
        program = smaller


def _names_in(source):
    return set(re.findall(r"\b[av]\d+\b", source))


def _without_unused(program):
    needed, steps = set(program.results), []
    for step in reversed(program.steps):
        if step.name in needed or re.search(r"\w_\(", step.source):  # a write counts even if its result is unused
            needed |= _names_in(step.source)
            steps.insert(0, step)
    return replace(program, steps=tuple(steps), inputs=tuple(given for given in program.inputs if given.name in needed))


def _fewer_calls(program):
    for call in program.calls if len(program.calls) > 1 else ():
        yield replace(program, calls=tuple(other for other in program.calls if other != call))


def _fewer_results(program):
    for name in program.results:
        others = tuple(other for other in program.results if other != name)
        if others:
            yield replace(program, results=others)
        read = {read for step in program.steps if step.name == name for read in _names_in(step.source)}
        for operand in sorted(operand for operand in read - set(others) if operand.startswith("v")):
            yield replace(program, results=(*others, operand))


def _fewer_steps(program):
    """A step gives way to a new input like its result."""
    for step in reversed(program.steps):
        if step.dtype:
            inputs = (*program.inputs, Input(step.name, step.shapes, step.dtype))
            yield replace(program, inputs=inputs, steps=tuple(other for other in program.steps if other is not step))


def _plainer_modes(program):
    for mode in fields(Modes):
        if getattr(program.modes, mode.name) != mode.default:
            yield replace(program, modes=replace(program.modes, **{mode.name: mode.default}))


def _plainer_inputs(program):
    related = {given.sibling for given in program.inputs}
    for position, given in enumerate(program.inputs):
        changes = [{"sibling": None, "aliasing": ()}, {"is_parameter": False}]
        if given.name not in related and not given.sibling:  # siblings have one layout
            changes += [{"layout": "dense"}] + [{"values": "normal"}] * isinstance(given.values, str)
        for plainer in (replace(given, **change) for change in changes):
            if plainer != given:
                yield replace(program, inputs=(*program.inputs[:position], plainer, *program.inputs[position + 1 :]))
