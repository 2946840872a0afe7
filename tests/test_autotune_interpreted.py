"""Triton decides whether to interpret when it is imported, so those tests need a process of their own."""

import os
import subprocess
import sys

import pytest
from helpers import ROOT


@pytest.mark.slow
def test_autotune_under_tritons_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "slow", "tests/autotune"]
    variables = os.environ | {"TRITON_INTERPRET": "1"}
    done = subprocess.run(command, env=variables, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-4000:]
