"""`verify`: an exported file against a model."""

from __future__ import annotations

import warnings
from argparse import Namespace
from dataclasses import replace
from math import isfinite

import torch

from torch_autosched.capture.wrapper import wrapper_of
from torch_autosched.cli.agreement import relative_error, usual_tolerance
from torch_autosched.cli.models import load_model
from torch_autosched.cli.outcome import Outcome
from torch_autosched.exports.file import Export
from torch_autosched.exports.serving import MissingKernelWarning
from torch_autosched.faults import FallbackWarning
from torch_autosched.search.measure.results import UNCHECKABLE
from torch_autosched.search.measure.runner import shared_runner
from torch_autosched.search.task import deduplicate
from torch_autosched.search.tuning.choice import TuneResult
from torch_autosched.session.session import Session


def verify(settings: Namespace) -> Outcome:
    Export.read(settings.kernels)  # a bad file should not wait for the model
    shared_runner().start()
    model = load_model(settings.model, settings)
    with warnings.catch_warnings():
        for category in (MissingKernelWarning, FallbackWarning):  # they are listed below
            warnings.simplefilter("ignore", category)
        wrapper = wrapper_of(model.optimized(settings))
    results = wrapper.session.results
    missing = [{"name": result.task.name, "reason": result.miss} for result in results if result.miss]
    served = _the_files_results(wrapper.session)
    built = [(r.task, r.kernel) for r in served if r.source != "library" and r.kernel]
    with shared_runner().searching({task.target for task, _ in built}):  # the model needs the card after it
        errors = [(task.name, shared_runner().run(task, [kernel.lowered])[0].error) for task, kernel in built]
    unchecked = [name for name, error in errors if error and error.startswith(UNCHECKABLE)]
    wrong = [{"name": name, "reason": error} for name, error in errors if error and name not in unchecked]
    wrong += [{"name": r.task.name, "reason": r.error} for r in results if r.error and r.generated_us is not None]

    kept, wrapper.keeps_original = wrapper.keeps_original, False  # other hardware would run the kernels
    expected, actual = model.example.results(lambda function: function), model.example.results(wrapper.wrap)
    weights = list(model.function.parameters()) if isinstance(model.function, torch.nn.Module) else []
    error = relative_error(actual, expected)
    tolerance = usual_tolerance([*expected, *weights]) if settings.tolerance is None else settings.tolerance
    carried = [result.task.name for result in results if result.tuned_on]

    lines = [f"Coverage: {len(results) - len(missing)} of {len(results)} tasks are in {settings.kernels}."]
    lines += [f"  missing {item['name']}: {item['reason']}" for item in missing]
    if others := len(served) - (len(results) - len(missing)):
        lines.append(f"  It has {others} more for this target, which the example does not use.")
    if carried:
        lines.append(f"  {len(carried)} were tuned on other hardware, and are unmeasured here.")
    if never := [result.task.name for result in results if not (result.time_us or result.tuned_on or result.miss)]:
        lines.append(f"  {len(never)} were never measured.")
    passed = sum(error is None for _, error in errors)
    lines.append(f"Kernels: {passed} of {len(built)} generated kernels match their float64 reference.")
    lines += [f"  failed {item['name']}: {item['reason']}" for item in wrong]
    lines += [f"  unchecked {name}" for name in unchecked]
    lines.append(f"Model: its relative error against eager is {error:.1e}, and {tolerance:.1e} is allowed.")
    if any(verdict.keeps_original for verdict in wrapper.session.report.verdicts):
        lines.append("  It was not faster as a whole, so on this hardware the original is served.")
    lines += [f"  {note}." for note in wrapper.session.report.notes]
    faults = []
    if missing:
        faults.append(f"{len(missing)} tasks are missing")
    if wrong:
        faults.append(f"{len(wrong)} kernels failed")
    if not error <= tolerance or wrapper.session.has_differed:
        faults.append("the results differ from eager's")
    if not results:
        faults.append("the model has no tasks")
    data = {
        "ok": not faults,
        "tasks": len(results),
        "tasks_in_file": len(served),
        "missing": missing,
        "unmeasured_here": carried,
    }
    data |= {"never_measured": never}
    data |= {"checked": passed, "unchecked": unchecked, "failed": wrong, "keeps_original": kept}
    data |= {"relative_error": error if isfinite(error) else None, "tolerance": tolerance}
    return Outcome("\n".join(lines), data, " and ".join(faults) or None)


def _the_files_results(session: Session) -> list[TuneResult]:
    """What the file gives each of its tasks on the model's targets, also those for other sizes than the example's."""
    server = replace(session.options, strict=False).server()
    assert server is not None
    used = [result.task for result in session.results if not result.miss]
    targets = dict.fromkeys(result.task.target for result in session.results)
    stored = (
        replace(task, target=here) for task in server.tasks() for here in targets if here.kind == task.target.kind
    )
    return [result for result in server.results(deduplicate([*used, *stored])) if not result.miss]
