import json
import os
import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
import torch
from fixture_model import build, choices, edit
from helpers import ROOT, matmul_task

import torch_autosched as tas
from torch_autosched.exports.entry import MOST_INSTRUCTIONS, Entry
from torch_autosched.exports.file import DEEPEST, MOST_BYTES, Export

AWKWARD = 'a\'b"c; DROP TABLE tasks; $(touch pwned) `id` */ """ <script>x</script> %s {0} é\\'


def served(path):
    return tas.optimize(*build(), kernels=path, strict=True)


def refusal(path, action=served):
    with pytest.raises(tas.ExportError) as caught:
        action(path)
    assert str(caught.value).startswith(f"{path}: ") and str(caught.value).isprintable()
    return str(caught.value)


def test_it_is_plain_json_with_a_line_for_each_instruction_and_no_path(kernels):
    text = kernels.read_text()
    data = json.loads(text, parse_constant=pytest.fail)
    lines = [line.strip(" ,") for line in text.splitlines()]
    for task in data["tasks"]:
        assert task["generated_us"] > 0 and task["target"].startswith("cpu/") and task["computation"]["computes"]
        assert task["versions"]["torch"] == torch.__version__ and task["versions"]["compiler"]
        assert all(json.dumps(step) in lines for step in task["trace"])
    assert len(data["tasks"]) == 3 and str(ROOT) not in text and '"/' not in text


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: json.dumps(json.loads(text), indent="\t", sort_keys=True).encode(),
        lambda text: json.dumps(json.loads(text, object_pairs_hook=lambda pairs: dict(pairs[::-1]))).encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace('"noise": 0.0,', '"noise": 0, "remark": "by an editor",').encode(),
    ],
)
def test_a_reformatted_file_loads_the_same(tuned, kernels, reformat):
    (other := kernels.with_name("other.json")).write_bytes(reformat(kernels.read_text()))
    assert choices(served(other).report) == choices(tuned.report)
    assert Export.read(other).entries == Export.read(kernels).entries
    assert all(entry.schedule() for entry in Export.read(other).entries.values())


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "<<<<<<< HEAD\n" + text, "not JSON"),
        (lambda text: '{"name": "package"}', "not a file that torch-autosched exported"),
        (lambda text: "[1]", "not a file that torch-autosched exported"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "format version 2.*upgrade"),
        (lambda text: text.replace('"version": 1', '"version": "1"'), "no format version"),
        (lambda text: text.replace('"tasks"', '"jobs"'), "list of tasks"),
        (lambda text: text.replace('"split"', '"teleport"'), "unknown instruction 'teleport'"),
        (lambda text: text.replace('"decision": ', '"decision": 99'), "the decision must be a position"),
        (lambda text: text.replace('"decision": ', '"was": '), "has no decision"),
        (lambda text: text.replace('"count": 1', '"count": true'), "count must be"),
        (lambda text: text.replace('"default_us": ', '"default_us": -'), "default_us must be"),
        (lambda text: text.replace('"verdicts": {}', '"verdicts": {"a": 1}'), "a verdict needs"),
        (lambda text: "[" * 1_000_000, f"limit of {DEEPEST} levels"),
        (lambda text: text.replace('"ops": ', f'"x": {"[" * DEEPEST}{"]" * DEEPEST}, "ops": '), "nested deeper"),
    ],
)
def test_a_bad_file_gets_one_line_that_names_it(kernels, spoil, cause):
    kernels.write_text(spoil(kernels.read_text()))
    with pytest.raises(tas.ExportError, match=cause):
        tas.merge(kernels, kernels.with_name("merged.json"))
    refusal(kernels)


def test_other_things_than_exported_files_are_named(kernels):
    assert "No such file" in refusal(kernels.with_name("absent.json"))
    assert "Is a directory" in refusal(kernels.parent)
    assert "it is a database" in refusal(kernels.with_suffix(".sqlite"))


def test_the_limits(kernels):
    edit(kernels, lambda task: task.update(trace=[task["trace"][0]] * (MOST_INSTRUCTIONS + 1)))
    assert "the limit is 10,000" in refusal(kernels)
    os.truncate(kernels, MOST_BYTES + 1)
    assert "limit of 64 MiB" in refusal(kernels)


@pytest.mark.parametrize("factors", [[10**9, 10**9], [None, 10**30], [None] + [1] * 5000])
def test_a_split_that_would_never_finish_is_refused(kernels, factors):
    def split_wildly(task):
        task["trace"] = [
            {"kind": "get_block", "inputs": [], "attrs": {"name": "addmm"}, "outputs": "b0"},
            {"kind": "get_loops", "inputs": ["b0"], "attrs": {}, "outputs": ["l1", "l2", "l3"]},
            {
                "kind": "split",
                "inputs": ["l1", factors],
                "attrs": {},
                "outputs": [f"l9{n}" for n in range(len(factors))],
            },
        ]

    edit(kernels, split_wildly)
    assert "at most" in refusal(kernels)


def _strings(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    yield from [path] * isinstance(value, str)
    for key, child in children:
        yield from _strings(child, (*path, key))


def test_no_text_of_a_file_becomes_code(kernels, tmp_path):
    """Each string of a task in turn is made awkward. The file is refused, or the text stays out of the code."""
    data = json.loads(kernels.read_text())
    data["tasks"] = [task for task in data["tasks"] if task["name"].startswith("embedding")]
    refused = 0
    for *parents, last in _strings(data["tasks"]):
        spoilt = holder = json.loads(json.dumps(data["tasks"]))
        for key in parents:
            holder = holder[key]
        holder[last] += AWKWARD
        kernels.write_text(json.dumps(data | {"tasks": spoilt}))
        try:
            tas.merge(kernels, tmp_path / "merged.json")
        except tas.ExportError:
            refused += 1
            continue
        assert last == "target" or parents[-1] in ("ops", "versions")
    assert refused > 20


def test_an_awkward_name_of_a_size_is_refused(tmp_path):
    path = tmp_path / "dynamic.json"
    tas.optimize(torch.sin, (torch.randn(20),), trials=0, dynamic=True, library=False).export(path)
    path.write_text(path.read_text().replace("size_0", "n); system(0"))
    assert "not a usable name" in refusal(path, lambda path: tas.merge(path, tmp_path / "merged.json"))


def test_awkward_hardware_operators_and_paths_stay_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / AWKWARD.replace("/", "")).mkdir()
    monkeypatch.setenv("TORCH_AUTOSCHED_CACHE", str(folder))
    task = matmul_task()
    task = replace(task, ops=(AWKWARD,), target=replace(task.target, hardware=AWKWARD))
    (result,) = tas.tune(task, trials=2, database=folder / "a?mode=ro#.sqlite")
    tas.merge(folder / "a?mode=ro#.sqlite", folder / "b.sqlite")
    tas.merge(folder / "b.sqlite", folder / "c.json")
    (entry,) = Export.read(folder / "c.json").entries.values()
    assert (entry.ops, entry.target, entry.generated_us) == ([AWKWARD], task.target.key, result.generated_us)
    assert not list(tmp_path.rglob("pwned"))


def test_a_failed_write_leaves_the_old_file(tuned, kernels, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    kernels.write_text("old")
    before = sorted(kernels.parent.iterdir())
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(tas.ExportError, match=r"cannot write .*tuned\.json: No space left"):
        tuned.export(kernels)
    assert kernels.read_text() == "old" and sorted(kernels.parent.iterdir()) == before


def test_an_export_never_overwrites_a_database(tuned, kernels):
    before = (database := kernels.with_suffix(".sqlite")).read_bytes()
    with pytest.raises(tas.ExportError, match="it is a database"):
        tuned.export(database)
    assert database.read_bytes() == before


def test_a_database_exports_what_its_model_does(kernels):
    tas.merge(kernels.with_suffix(".sqlite"), other := kernels.with_name("other.json"))
    assert other.read_text() == kernels.read_text()


@pytest.mark.parametrize("by_way_of", [None, "merged.sqlite"])
def test_merging_keeps_the_best_for_each_task_and_target(kernels, tmp_path, by_way_of):
    def variant(name, change):
        (path := tmp_path / name).write_text(kernels.read_text())
        edit(path, change)
        return path

    sources = [
        variant("slow.json", lambda task: task.update(generated_us=1e6)),
        variant("fast.json", lambda task: task.update(generated_us=0.25)),
        variant("other.json", lambda task: task.update(target="cpu/256-bit/8 threads/Other", generated_us=7.0)),
        kernels.with_suffix(".sqlite"),
    ]
    for number, order in enumerate((sources, sources[::-1])):
        if by_way_of:
            tas.merge(order, tmp_path / f"{number}{by_way_of}")
        tas.merge(tmp_path / f"{number}{by_way_of}" if by_way_of else order, tmp_path / "merged.json")
        entries = Export.read(tmp_path / "merged.json").entries.values()
        assert len(entries) == 4
        assert sorted(entry.time_us for entry in entries if entry.name.startswith("addmm")) == [0.25, 7.0]


def test_merging_databases_keeps_every_trial_once(kernels, database):
    def count(path):
        with closing(sqlite3.connect(path)) as connection:
            return connection.execute("SELECT count(*) FROM measurements").fetchone()[0]

    tas.tune(matmul_task(), trials=2, library=False, database=database)
    for _ in range(2):
        tas.merge([kernels.with_suffix(".sqlite"), database], database)
    assert count(database) == count(kernels.with_suffix(".sqlite")) + 2


def test_splits_that_together_would_never_end_are_refused(tmp_path):
    sch = tas.Schedule(task := matmul_task())
    for loop in sch.get_loops(sch.get_block("mm"))[:2]:
        sch.split(loop, [None, 3])
    Export(entries={task.identity: Entry.of(tas.TuneResult(task, "search", sch))}).write(path := tmp_path / "slow.json")
    assert path.read_text().count("[null, 3]") == 2
    path.write_text(path.read_text().replace("[null, 3]", "[null, 1048576]"))

    def serve(path):
        tas.optimize(torch.mm, (torch.randn(8, 16), torch.randn(16, 12)), kernels=path)

    assert "the splits together" in refusal(path, serve)
