"""Rules of the layout that import-linter cannot hold."""

import re

from helpers import ROOT

NAMES_A_TARGET = re.compile(r"""["'](cpu|cuda|interpreter)["']|is_triton|target\.(cpu|gpu)\b""")
PRIVATE_IN_TORCH = re.compile(
    r"\btorch(\.\w+)*\._[a-zA-Z]|\._(schema|version|cdata)\b|(getattr|attrgetter)\([^)]*\"_(?!_|autosched)"
)
PRIVATE_IN_TRITON = re.compile(r"triton\.(_[a-zA-Z]|runtime\.(interpreter|jit)|compiler|backends)|\binterpreter\._")


def lines_that_match(pattern, *, outside):
    files = [file for folder in ("lowering", "search", "torch_autosched") for file in (ROOT / folder).rglob("*.py")]
    # Resolved, since two of the folders are also linked into the third.
    names = sorted({str(file.resolve().relative_to(ROOT.resolve())) for file in files})
    assert len(names) > 200
    return [
        f"{name}: {line.strip()}"
        for name in names
        for line in (ROOT / name).read_text().splitlines()
        if not name.startswith(outside) and pattern.search(line)
    ]


def test_shared_code_hardly_names_a_target():
    found = lines_that_match(NAMES_A_TARGET, outside=("lowering/backends/", "search/targets/"))
    assert len(found) <= 10, "\n".join(found)


def test_torchs_private_names_are_in_one_file():
    found = lines_that_match(PRIVATE_IN_TORCH, outside=("torch_autosched/torch_internals.py",))
    assert [line for line in found if "torch.ops.aten._" not in line] == []  # operators have stable schemas


def test_tritons_private_names_are_in_one_file():
    assert lines_that_match(PRIVATE_IN_TRITON, outside=("lowering/backends/triton/internals.py",)) == []


def test_no_module_asks_the_package_itself_for_a_name():
    """That would import every public name, in a cycle that only some orders of importing survive."""
    assert lines_that_match(re.compile(r"^\s*from torch_autosched import (?!__version__)"), outside=()) == []
