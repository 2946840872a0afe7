"""`tune --script`: run a program as Python would, with its hand-written kernels under our autotuner."""

from __future__ import annotations

import os
import runpy
import sys
from argparse import Namespace
from pathlib import Path

from torch_autosched.api import report
from torch_autosched.autotuning.decorator import autotune_existing
from torch_autosched.cli.models import given_options
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import KERNELS_VARIABLE
from torch_autosched.reporting.report import Report


def run_script(settings: Namespace) -> Report:
    if not (script := Path(settings.script).expanduser()).is_file():
        raise AutoschedError(f"there is no script at {settings.script}")
    os.environ.pop(KERNELS_VARIABLE, None)  # this command tunes
    autotune_existing(**{"verbose": True, "unchecked": settings.unchecked} | given_options(settings))
    sys.argv = [str(script), *settings.script_arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise AutoschedError(f"{script} exited with {ending.code!r}; its winners are in the database") from None
    if not (found := report()).record.configs and not found.tasks:
        raise AutoschedError(f"{script} launched no kernel that has several configs under triton.autotune")
    return found
