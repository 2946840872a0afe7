"""Real faults, put into kernels by a compiler that edits their source."""

import time
from dataclasses import replace

import torch_autosched as tas
from torch_autosched.lowering.build import lower

ENTRY = "void entry(void *const *buffers, int threads) {"


def starting_with(task, statement):
    lowered = lower(tas.Schedule(task).mod)
    assert ENTRY in lowered.source
    return replace(lowered, source=lowered.source.replace(ENTRY, f"{ENTRY}\n{statement}\n"))


def inserting(statement):
    """A shell command for `compiler`."""
    return f"sed -i 's|^void entry([^{{]*{{|& {statement}|' $source"


def compiler(folder, cases):
    """A C compiler that first runs the shell command for the kernel's number, which may be a pattern.

    It refuses several kernels at once, so that each comes alone."""
    branches = "".join(f"    {number}) {command};;\n" for number, command in cases.items())
    (script := folder / "cc").write_text(
        f"""#!/bin/bash
source=$(mktemp -p {folder}); cat > $source
if grep -q bundled_entry $source; then exit 1; fi
if grep -q '^void entry(' $source; then
  number=1; until mkdir {folder}/kernel-$number 2> /dev/null; do number=$((number + 1)); done
  case $number in
{branches}  esac
fi
exec gcc "$@" < $source
"""
    )
    script.chmod(0o755)
    return str(script)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return found
