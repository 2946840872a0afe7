"""Full and read-only disks, and damaged files."""

import gc
import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
import torch
from helpers import ROOT, assert_matches, matmul_task, run_python
from sabotage import starting_with

import torch_autosched as tas
from torch_autosched.lowering import cache as caching
from torch_autosched.lowering.build import compile_to_cache, load, lower
from torch_autosched.search.model.cost_model import learnt_row
from torch_autosched.search.space.default import default_schedule
from torch_autosched.session import verdicts

ON_SMALL_DISKS = """
import os, subprocess, warnings, torch, torch_autosched as tas

def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)

def tune(name, width, cache, database, trials=200):
    os.environ["TORCH_AUTOSCHED_CACHE"] = cache
    x, weight = torch.randn(48, 80), torch.randn(80, width)
    options = {"trials": trials, "database": database, "library": False, "early_stop": False}
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            fast = tas.optimize(torch.mm, (x, weight), **options)
        except tas.AutoschedError as error:
            return print(name, "raised", error)
    torch.testing.assert_close(fast(x, weight), x @ weight, rtol=1e-4, atol=1e-4)
    (task,) = fast.report.to_dict()["tasks"]
    kept = len(tas.SqliteDatabase(database).records(*tas.extract_tasks(torch.mm, (x, weight))))
    assert kept == task["trials"] + task["reused"]
    print(name, "timed" if task["time_us"] else "untimed", task["source"] == "library", *(w.message for w in caught))

for folder, size in (("small", "200k"), ("tiny", "120k"), ("fixed", "9m")):
    os.mkdir(folder)
    mount("-t", "tmpfs", "-o", f"size={size}", "none", folder)
tune("full-cache", 64, "small", "a.sqlite")
tune("full-database", 72, "roomy", "tiny/b.sqlite")
tune("warming", 80, "fixed", None, 2)
subprocess.run(["cp", "-r", "fixed", "copy"])
os.mkdir("frozen")
mount("--bind", "-o", "ro", "copy", "frozen")
tune("warm-read-only", 80, "frozen", None, 0)
tune("read-only-database", 80, "frozen", None)
tune("read-only-cache", 88, "frozen", "c.sqlite")
"""


@pytest.mark.slow
def test_full_and_read_only_disks(tmp_path):
    unshare = ["unshare", "-m" if os.geteuid() == 0 else "-rm"]
    if subprocess.run([*unshare, "mount", "-t", "tmpfs", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("this system lets no test mount a disk of its own")
    command, environment = [*unshare, sys.executable, "-c", ON_SMALL_DISKS], os.environ | {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
    said = dict(line.split(" ", 1) for line in ran.stdout.splitlines())
    assert said["full-cache"].startswith("timed False the search stops early: cannot write to the cache folder")
    assert "small: No space left on device; set TORCH_AUTOSCHED_CACHE" in said["full-cache"]
    assert (
        said["full-database"].startswith("timed False")
        and "b.sqlite: database or disk is full" in said["full-database"]
    )
    assert said["warm-read-only"] == "timed False"
    assert said["read-only-database"].startswith("raised") and "writable place" in said["read-only-database"]
    assert (
        said["read-only-cache"].startswith("untimed True")
        and "frozen: Read-only file system" in said["read-only-cache"]
    )


def _truncated(content):
    return content[: len(content) // 2]


def _with_a_hole(content):
    middle = len(content) // 2 // 4096 * 4096
    return content[:middle] + b"\x55" * 4096 + content[middle + 4096 :]


@pytest.mark.parametrize("damage", [_truncated, _with_a_hole])
def test_a_damaged_database_is_named_and_never_written(task, database, damage):
    store = tas.SqliteDatabase(database)
    for number in range(60):
        store.add(
            matmul_task() if not number else task,
            tas.Record("search", "[]" + " " * 2000, str(number), tas.Measurement(1.0, 0)),
        )
    database.write_bytes(damaged := damage(database.read_bytes()))
    with pytest.raises(tas.DatabaseError, match=r"measurements\.sqlite is damaged.*left untouched"):
        tas.tune(matmul_task(), trials=2, database=database)
    assert database.read_bytes() == damaged and list(database.parent.iterdir()) == [database]


def test_another_programs_log_is_not_checkpointed(database):
    unfinished = "c = sqlite3.connect(sys.argv[1]); c.executescript('PRAGMA journal_mode = WAL; CREATE TABLE t (x)')"
    run_python("-c", f"import os, sqlite3, sys; {unfinished}; os._exit(0)", database)
    before = {path: path.read_bytes() for path in (database, Path(f"{database}-wal"))}
    with pytest.raises(tas.DatabaseError, match="another program's"):
        tas.SqliteDatabase(database)
    assert {path: path.read_bytes() for path in before} == before


def test_a_database_that_is_lost_during_the_search_ends_only_the_search(database, monkeypatch, launches):
    def add_and_lose(self, *args, add=tas.SqliteDatabase.add):
        add(self, *args)
        database.write_bytes(b"lost" * 999)

    monkeypatch.setattr(tas.SqliteDatabase, "add", add_and_lose)
    monkeypatch.setattr(verdicts, "race", lambda *_: None)
    model, x = torch.nn.Linear(16, 28).eval(), torch.randn(4, 16)
    with pytest.warns(UserWarning, match="not a database"), torch.no_grad():
        fast = tas.optimize(model, (x,), trials=5, database=database)
        torch.testing.assert_close(fast(x), model(x))
        launches.clear()
        torch.testing.assert_close(fast(x := torch.randn(9, 16)), model(x))
    assert launches and fast.report.to_dict()["tasks"][0]["generated_us"] and database.read_bytes() == b"lost" * 999


def test_a_damaged_row_is_named(task, database):
    tas.SqliteDatabase(database).add(task, tas.Record("library", None, None, tas.Measurement(1.0, 0)))
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("UPDATE measurements SET versions = '{\"tor'")
    with pytest.raises(tas.DatabaseError, match="is damaged"):
        tas.tune(task, trials=0, database=database)


@pytest.mark.parametrize("damage", [_truncated, _with_a_hole, lambda content: b""])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_a_damaged_binary_is_never_run(cache, kind, damage):
    a, b = torch.randn(24, 40), torch.randn(40, 56)
    (task,) = tas.extract_tasks(torch.mm, (a, b), target=kind)
    schedule = default_schedule(task)
    resources = compile_to_cache(lower(schedule.mod))
    (binary,) = (*cache.glob("cpu/*"), *cache.glob("triton/*"))
    binary.write_bytes(damage(binary.read_bytes()))
    with pytest.warns(UserWarning, match=f"{binary.name} is damaged, so it is compiled again"):
        assert compile_to_cache(lower(schedule.mod)) == resources
    assert caching.fetch(binary)
    if kind == "cpu":
        assert_matches(tas.build(schedule)(a, b), torch.mm, a, b)


def test_a_compiler_that_vanishes_stops_the_search_and_blames_no_candidate(task, cache, tmp_path, monkeypatch):
    (link := tmp_path / "cc").write_text('#!/bin/sh\nexec gcc "$@"\n')
    link.chmod(0o755)
    monkeypatch.setenv("CC", str(link))
    with pytest.warns(UserWarning, match="stops early: the cpu target needs a C compiler"):
        (result,) = tas.tune(task, trials=9, library=False, callbacks=[lambda *_: link.unlink()])
    assert result.time_us and len(tas.SqliteDatabase().records(task)) == 1


def test_a_broken_toolchain_blames_no_candidate(task, cache, monkeypatch):
    monkeypatch.setenv("CC", "gcc -lno-such-library")
    with pytest.warns(UserWarning, match="stops early: the C compiler cannot build even an empty function"):
        tas.tune(task, trials=9, library=False)
    assert not tas.SqliteDatabase().records(task)


def test_the_cache_keeps_what_was_used_last_within_its_cap(cache, monkeypatch):
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE_MIB", "1")
    paths = [caching.cache_path("cpu", number) for number in range(100)]
    for path in paths:
        caching.store(path, bytes(50_000))
        (cache / "cpu" / "notes.txt").touch()
        assert caching.fetch(paths[0]) and caching.compiled_bytes() <= 1 << 20
    assert paths[-1].exists() and not paths[1].exists() and caching.compiled_bytes() > 700_000
    assert (cache / "cpu" / "notes.txt").exists()
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE_MIB", "2G")
    with pytest.raises(tas.AutoschedError, match="whole number of MiB"):
        caching.store(paths[0], b"")


def loaded_from(cache):
    return {line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines() if str(cache) in line}


def test_a_kernel_is_unloaded_with_its_last_user(task, cache):
    kept = load(starting_with(task, "/* kept */"))
    before, files = loaded_from(cache), len(os.listdir("/proc/self/fd"))
    for number in range(4):
        entry = load(starting_with(task, f"/* {number} */"))
        assert len(loaded_from(cache) - before) == 1
    del entry
    assert kept and loaded_from(cache) == before and len(os.listdir("/proc/self/fd")) <= files


def test_a_dropped_models_kernels_are_unloaded(cache, launches):
    fast = tas.optimize(torch.nn.Linear(16, 27).eval(), (x := torch.randn(4, 16),), trials=0)
    with torch.no_grad():
        fast(x)
    before = len(loaded_from(cache))
    assert launches.pop()
    del fast
    gc.collect()
    assert len(loaded_from(cache)) == before - 1


def test_a_fault_in_the_compilers_optimiser_costs_no_kernel(task, cache, tmp_path, monkeypatch):
    script = 'case "$*" in *-O1*|*--version*) exec gcc "$@";; esac; echo "internal compiler error" >&2; exit 1'
    (faulty := tmp_path / "cc").write_text(f"#!/bin/sh\n{script}\n")
    faulty.chmod(0o755)
    monkeypatch.setenv("CC", str(faulty))
    a, b = (torch.randn(buffer.shape) for buffer in task.program.inputs)
    assert_matches(tas.build(tas.Schedule(task))(a, b), torch.mm, a, b)


def test_a_fault_in_lightgbm_ends_no_search(task, cache, monkeypatch):
    import lightgbm

    def train(*arguments):
        raise lightgbm.basic.LightGBMError("Check failed")

    monkeypatch.setattr(lightgbm, "train", train)
    model, candidate = tas.LightGbmModel(), tas.Candidate(tas.RuleSpace().generate(task)[0])
    row = learnt_row(candidate)
    model.remember(task.target.key, [(key, row, 1.0 + n) for key in "ab" for n in range(8)])
    with pytest.warns(UserWarning, match="without new trees"):
        assert len(model.predict(task, [candidate])) == 1
