"""Winners outlast the process, travel in exported files, and help with the next key."""

import importlib.util
import inspect
import json
import re
import subprocess
import sys
import textwrap

import pytest
import torch
import triton
from helpers import ROOT
from planted import DEVICE, GOOD, IS_INTERPRETED, config, double, launch, needs_triton, rows, tuned

import torch_autosched as tas
from torch_autosched.autotuning.identity import whole_source

pytestmark = [*needs_triton, pytest.mark.slow]
KNOBS = {"BLOCK": [32 << n for n in range(6)], "num_warps": [1, 2, 4], "num_stages": [1, 2]}
SCRIPT = """
import sys, torch, triton, triton.language as tl

FACTOR = tl.constexpr(3)

@triton.jit
def scaled(x):
    return x * FACTOR

@triton.autotune([triton.Config({"BLOCK": block}) for block in (32, 64)], ["size"])
@triton.jit
def triple(x, size, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + places, scaled(tl.load(x + places, places < size)), places < size)

def main(size, device):
    x = torch.ones(size, device=device)
    triple[lambda meta: (triton.cdiv(size, meta["BLOCK"]),)](x, size)
    assert (x == FACTOR.value).all()

if __name__ == "__main__":
    main(int(sys.argv[2]), sys.argv[4])
"""


def by_a_formula(tried):
    """Options under which the time is a known function of the config."""
    latest = {}

    def do_bench(call, quantiles):
        call()
        tried.append((latest["BLOCK"], latest["num_warps"], latest["num_stages"]))
        return 1 + abs(latest["BLOCK"].bit_length() - 9) + abs(latest["num_warps"] - 2) + latest["num_stages"] / 4

    return {"pre_hook": lambda args, reset_only=False: latest.update(args), "do_bench": do_bench}


def imported(folder, text):
    (file := folder / f"script{len(list(folder.glob('*.py')))}.py").write_text(text)
    module = importlib.util.module_from_spec(spec := importlib.util.spec_from_file_location(file.stem, file))
    spec.loader.exec_module(module)
    return module


def test_a_script_is_tuned_once_and_then_served_without_measuring(tmp_path, database, monkeypatch):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    file, page = tmp_path / "kernels.json", tmp_path / "report.html"
    command = ["tune", "--script", script, "--database", database, "-o", file, "--html", page, "--json"]
    command += ["--", "--size", "100", "--device", DEVICE]
    done = subprocess.run([sys.executable, "-m", "torch_autosched", *command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    (first,) = json.loads(done.stdout)["configs"]
    assert (first["source"], first["trials"]) == ("search", 2) and "triple(size=100)" in page.read_text()

    monkeypatch.setattr("torch_autosched.autotuning.searching.Rig", None)
    tas.autotune_existing(database=database)
    imported(tmp_path, "# Lines have moved.\n" + SCRIPT).main(100, DEVICE)
    tas.autotune_existing(database=(unused := tmp_path / "unused.sqlite"))
    monkeypatch.setenv("TORCH_AUTOSCHED_KERNELS", str(file))
    imported(tmp_path, SCRIPT).main(100, DEVICE)
    assert [(row["source"], row["config"]) for row in rows()] == [(s, first["config"]) for s in ("database", "file")]
    assert not unused.exists() and "triple(size=100)" in str(tas.report())

    for text, size, reason in [
        (SCRIPT, 7, r"nearest key is triple\(size=100\)"),
        (SCRIPT.replace("(3)", "(4)"), 100, "edited"),
    ]:
        with pytest.warns(tas.MissingKernelWarning, match=reason):
            imported(tmp_path, text).main(size, DEVICE)
        assert (rows()[-1]["source"], rows()[-1]["config"]) == ("guess", first["config"])
    tas.autotune_existing(strict=True)
    with pytest.raises(tas.MissingKernelError, match="no config for triple"):
        imported(tmp_path, SCRIPT).main(7, DEVICE)


def test_an_edit_counts_wherever_it_is_and_a_comment_does_not(tmp_path):
    def source(old, new):
        return whole_source(imported(tmp_path, SCRIPT.replace(old, new)).triple.fn)

    same = source("", "")
    assert source("    places =", '    """Words."""\n    # More.\n    places   =') == same
    assert same not in {source("x * FACTOR", "FACTOR * x"), source("(3)", "(4)"), source("< size)),", "<= size)),")}


def test_an_edited_kernel_and_a_new_key_start_from_the_old_winner(tmp_path):
    tried = []

    def kernel(jitted=double, **options):
        tried.clear()
        return tas.autotune(knobs=KNOBS, key=["size"], **by_a_formula(tried), **options)(jitted)

    assert launch(kernel(trials=20), size=256)["trials"] == len(set(tried)) == 20
    best = 256, 2, 1
    assert best in tried and launch(kernel(), size=512)["trials"] < 10 and tried[0] == best
    row = launch(kernel(trials=0), size=300)
    assert (row["source"], row["config"]["BLOCK"], tried) == ("guess", 256, [])
    text = "import triton, triton.language as tl\n" + textwrap.dedent(inspect.getsource(double.fn))
    row = launch(kernel(imported(tmp_path, text.replace("2.0)", "1.0 + 1.0)")).double, trials=3), size=256)
    assert tried[0] == best and row["note"] == "tuned anew, as the kernel has been edited"


def test_other_configs_a_reference_or_more_trials_call_for_a_new_search():
    more = [*GOOD, config(64)]
    kernels = tuned(), tuned(GOOD[::-1]), tuned(more, trials=2), tuned(more), tuned(more, trials=3), tuned()
    assert [launch(kernel, 64)["trials"] for kernel in kernels] == [2, 0, 2, 0, 3, 0]
    assert launch(tuned(reference=lambda x: 2 * x), 64)["trials"] == 2


def test_the_readmes_five_lines_run(tmp_path, database):
    (code,) = re.findall(r"```python\n(@tas.autotune.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    tas.autotune_existing(trials=3, database=database)
    kernel = imported(tmp_path, f"import triton, triton.language as tl, torch_autosched as tas\n{code}").double
    kernel[lambda meta: (triton.cdiv(99, meta["BLOCK"]),)](x := torch.ones(99, device=DEVICE), 99)
    assert (x == 2).all() and len(code.splitlines()) == 5 and rows()[-1]["trials"] == 3


def test_a_budget_ends_the_search_once_there_can_be_a_majority():
    assert launch(tas.autotune(knobs=KNOBS, key=["size"], budget_s=1e-6)(double), 64)["trials"] == 3
    four = [*GOOD, config(64), config(128)]
    assert [launch(tuned(four, budget_s=seconds), 64)["trials"] for seconds in (1e-6, None, 99, 999)] == [3, 0, 4, 0]


@pytest.mark.skipif(not IS_INTERPRETED, reason="the compiler takes no plain class")
def test_a_helper_may_be_in_another_file_and_in_a_class(tmp_path, monkeypatch, database):
    monkeypatch.setitem(sys.modules, "its_helpers", imported(tmp_path, SCRIPT))
    helpers = "from its_helpers import scaled as inner\n"
    helpers += "class Steps:\n    @triton.jit\n    def scaled(x):\n        return inner(x)\n"
    text = SCRIPT.replace("@triton.autotune", helpers + "@triton.autotune").replace(", scaled(tl", ", Steps.scaled(tl")
    tas.autotune_existing(database=database)
    for edited in (text, text, text.replace("inner(x)", "inner(x) + 0")):
        imported(tmp_path, edited).main(40, DEVICE)
    assert [row["source"] for row in rows()] == ["search", "database", "search"]


def test_winners_move_between_files_and_databases(tmp_path, database):
    first = launch(tuned(), 64)
    tas.export(file := tmp_path / "kernels.json")
    tas.merge(database, again := tmp_path / "again.json")
    assert file.read_text() == again.read_text()
    for number, source in enumerate((file, database)):
        tas.merge(source, other := tmp_path / f"{number}.sqlite")
        row = launch(tuned(database=other), 64)
        assert (row["source"], row["config"]) == ("database", first["config"])
    assert tuned([*GOOD, config(64)], kernels=file).configs == [config(first["config"]["BLOCK"])]


def test_a_database_that_cannot_be_used_costs_a_warning(database):
    database.write_text("not a database" * 99)
    with pytest.warns(tas.AutotuneWarning, match="will not outlast this process"):
        assert launch(tuned(), 64)["source"] == "search"


@pytest.mark.skipif(IS_INTERPRETED, reason="nothing is compiled")
def test_the_builders_compile_and_what_does_not_fit_never_runs(tmp_path, monkeypatch):
    from tritons_kernels import matmul_kernel

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    shapes = [(16, 32, 1), (32, 32, 1), (64, 512, 8)]
    configs = [triton.Config({"ROWS": n, "COLUMNS": n, "DEPTH": k, "SPLIT": 1}, 4, stages) for n, k, stages in shapes]
    kernel = tas.autotune(configs, [])(matmul_kernel.fn)
    a, c = torch.randn(32, 32, device=DEVICE).half(), torch.empty(32, 32, device=DEVICE)
    kernel[lambda meta: (triton.cdiv(32, meta["ROWS"]),) * 2](a, a, c, 32, 32, 32)
    ((rejected,),) = [row["rejected"] for row in rows()]
    assert rejected["config"]["DEPTH"] == 512 and "shared memory" in rejected["reason"]
    assert len(list(tmp_path.rglob("matmul_kernel.cubin"))) == 3  # the bench and this process found the builders'
