"""Several kernels come from one call of the C compiler, and each behaves as if it had been compiled alone."""

from dataclasses import replace

import pytest
import torch
from helpers import assert_matches, matmul_task, only_task

import torch_autosched as tas
from torch_autosched.lowering.backends.cpu import compile as compiler
from torch_autosched.lowering.backends.cpu import thread_memory
from torch_autosched.lowering.build import lower
from torch_autosched.lowering.runtime.launcher import Launcher

FUNCTIONS = [torch.sin, torch.exp, torch.tanh, torch.neg, lambda x: x.softmax(-1), lambda x: x.sum(0), torch.erf]


@pytest.fixture
def compiler_calls(tmp_path, cache, monkeypatch):
    """Counts the calls that build a kernel."""
    (log := tmp_path / "calls").touch()
    (script := tmp_path / "cc").write_text(
        f"""#!/bin/bash
source=$(mktemp -p {tmp_path}); cat > $source
if grep -q '^void entry(' $source; then echo >> {log}; fi
exec gcc "$@" < $source
"""
    )
    script.chmod(0o755)
    monkeypatch.setenv("CC", str(script))
    return lambda: len(log.read_text())


def unscheduled(function, *args):
    return lower(tas.Schedule(only_task(function, *args)).mod)


def test_each_kernel_of_a_bundle_computes_its_own_result(compiler_calls):
    x = torch.randn(19, 37)
    kernels = [unscheduled(function, x) for function in FUNCTIONS]
    assert [result.error for result in tas.LocalBuilder(1).build(kernels)] == [None] * 7
    for kernel, function in zip(kernels, FUNCTIONS):
        assert_matches(Launcher.of_part(kernel)(x)[0], function, x)
    assert compiler_calls() == 2


def test_a_kernel_that_does_not_compile_costs_the_others_nothing(compiler_calls):
    x = torch.randn(19, 37)
    first, second, third = (unscheduled(function, x) for function in FUNCTIONS[:3])
    results = tas.LocalBuilder(1).build([first, replace(second, source=second.source + "nonsense"), third])
    assert [result.error is None for result in results] == [True, False, True]
    assert_matches(Launcher.of_part(third)(x)[0], FUNCTIONS[2], x)


def test_a_search_bundles_kernels_that_keep_panels_in_a_threads_memory(compiler_calls, database):
    options = {"library": False, "early_stop": False, "database": database, "builder": tas.LocalBuilder(1)}
    tas.tune(task := matmul_task(96, 160, 200), trials=9, **options)
    records = tas.SqliteDatabase(database).records(task)
    assert len(records) == 9 and all(record.measurement.time_us for record in records)
    libraries = [path.read_bytes() for path in compiler.library_path("", ()).parent.iterdir()]
    assert any(thread_memory.FUNCTION.encode() in one and b"bundled_entry_1" in one for one in libraries)
    assert compiler_calls() < 9
