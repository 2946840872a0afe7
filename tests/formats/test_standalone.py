"""Exported source gives the package's own results, in a process that cannot import the package."""

import importlib.util
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from fixture_model import build
from helpers import matmul_task, run_python
from torch import nn

import torch_autosched as tas
from torch_autosched.exports.standalone import write_sources
from torch_autosched.lowering.build import lower
from torch_autosched.lowering.ir.signature import Signature
from torch_autosched.lowering.runtime.launcher import Launcher
from torch_autosched.search.measure.checking.accuracy import compare, make_cases
from torch_autosched.search.space.generator import RuleSpace

WITHOUT_THE_PACKAGE = """
import importlib, inspect, sys, torch
sys.modules["torch_autosched"] = None
sys.path.insert(0, "kernels")
results = []
for name, inputs, sizes in torch.load("calls.pt"):
    run = importlib.import_module(name).run
    results.append(run(*inputs, **{size: n for size, n in sizes.items() if size in inspect.signature(run).parameters}))
torch.save(results, "results.pt")
"""


def attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True).relu()


def imported(path):
    specification = importlib.util.spec_from_file_location(path.stem, path)
    specification.loader.exec_module(module := importlib.util.module_from_spec(specification))
    return module


@pytest.mark.slow
def test_every_kernel_runs_without_the_package(target, tmp_path):
    device = "cuda" if target == "cuda" else "cpu"
    tagger, (ids,) = build()
    convolution = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU()).eval()
    calls, expected = [], []
    for number, (model, args, options) in enumerate(
        [
            (tagger.to(device), [ids], {}),
            (tagger, [ids], {"dynamic": True}),
            (convolution.to(device), [torch.randn(1, 16, 12, 12)], {"freeze": True}),
            (attention, [torch.randn(1, 2, 20, 16) for _ in range(3)], {}),
            (lambda x: x.max(1), [torch.randn(6, 40)], {}),
        ]
    ):
        args = tuple(tensor.to(device) for tensor in args)
        fast = tas.optimize(model, args, target=target, trials=0, library=False, **options)
        fast.export(tmp_path / "kernels.json", sources=tmp_path / "kernels" / f"model{number}")
        for entry in fast.report.choices.entries.values():
            program = entry.task().program
            case = make_cases(program, device, None, [24 if size.hi == 32 else size.hi for size in program.sizes])[-1]
            calls.append((f"model{number}.{program.name}", case.inputs, {s.name: n for s, n in case.sizes.items()}))
            launcher = Launcher.of_kernel(lower(entry.schedule().mod), Signature.of(program.inputs))
            expected.append((case.expected, launcher(*case.inputs, sizes=tuple(case.sizes.values()))))
    torch.save([(name, [t.clone() for t in inputs], sizes) for name, inputs, sizes in calls], tmp_path / "calls.pt")
    run_python("-c", WITHOUT_THE_PACKAGE, cwd=tmp_path, TRITON_INTERPRET=str(int(target == "interpreter")))
    assert len(calls) >= 9
    for results, (bounds, ours) in zip(torch.load(tmp_path / "results.pt"), expected, strict=True):
        for result, bound, our in zip(results if isinstance(results, tuple) else [results], bounds, ours, strict=True):
            assert compare(result, bound) is None and torch.equal(result, our)


def test_a_launcher_checks_its_inputs_and_keeps_prepared_weights(tmp_path):
    model, (ids,) = build()
    tas.optimize(model, (ids,), trials=0, freeze=True, library=False).export(tmp_path / "k.json", sources=tmp_path)
    embedding, linear = (imported(next(tmp_path.glob(f"{name}*.py"))) for name in ("embedding", "addmm"))
    table, (weight, bias), x = model.embedding.weight, model.linear.parameters(), torch.randn(32, 24).t()
    assert torch.equal(embedding.run(table, ids), table[ids])
    with pytest.raises(IndexError, match="for a dimension of size 50"):
        embedding.run(table, ids + 50)
    with pytest.raises(ValueError, match=r"must be torch.int64\[24\] on cpu, not torch.int32\[24\]"):
        embedding.run(table, ids.int())
    result = linear.run(bias, x, weight.t(), prepared=linear.prepare(weight.t()))
    torch.testing.assert_close(result, F.gelu(model.linear(x)))


def test_a_tma_kernel_is_given_its_descriptors(tmp_path):
    task = matmul_task(256, 256, 128, target="interpreter", dtype=torch.float16)
    traces = (space.trace for space in RuleSpace().generate(task))
    schedules = (
        trace.with_decisions(dict.fromkeys(trace.decisions)).apply(tas.Schedule(task, seed))
        for trace in traces
        for seed in range(20)
    )
    schedule = next(s for s in schedules if "tma_loads=1" in str(s.mod) and lower(s.mod).launches[0].descriptors)
    (path,) = write_sources(tas.Report.of([tas.TuneResult(task, "search", schedule)]).choices, tmp_path / "kernels")
    a, b = torch.randn(256, 128).half(), torch.randn(128, 256).half()
    torch.save([(path.stem, [a, b], {})], tmp_path / "calls.pt")
    run_python("-c", WITHOUT_THE_PACKAGE, cwd=tmp_path, TRITON_INTERPRET="1")
    assert "TensorDescriptor(" in path.read_text()
    assert torch.equal(torch.load(tmp_path / "results.pt")[0], tas.build(schedule)(a, b))


def test_awkward_names_stay_out_of_the_code(tmp_path):
    def definition(op, x):
        op.result(lambda i: x[i] + 1)

    task = tas.define_task("lambda", definition, [torch.ones(8)], [torch.ones(8)])
    task = replace(task, target=replace(task.target, hardware='"""; raise SystemExit # coding: x\u2028'))
    write_sources(tas.Report.of(tas.tune(task, trials=0)).choices, tmp_path)
    (path,) = tmp_path.glob("*.py")
    assert task.target.key == imported(path).TUNED_FOR and path.stem == "lambda_1"
    assert imported(path).run(torch.ones(8)).tolist() == [2] * 8
