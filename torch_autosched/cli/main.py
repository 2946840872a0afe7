"""Run one command, and turn how it ends into output and an exit status."""

from __future__ import annotations

import json
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module

from torch_autosched.cli.arguments import PROGRAM, parsed
from torch_autosched.lowering.errors import AutoschedError

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    settings = parsed(sys.argv[1:] if arguments is None else arguments)
    module, _, function = settings.run.partition(":")
    try:
        with redirect_stdout(sys.stderr), warnings.catch_warnings():  # a model may print
            warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
            outcome = getattr(import_module(f"{__package__}.{module}"), function)(settings)  # only now is torch needed
        print(json.dumps(outcome.data, indent=1) if settings.json else outcome.text, flush=True)
    except AutoschedError as error:
        if settings.traceback:
            raise
        return _fail(str(error))
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted; finished measurements are in the database", file=sys.stderr)
        return _INTERRUPTED
    except BrokenPipeError:  # such as `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    return _fail(outcome.failure) if outcome.failure else 0


def _fail(message: str) -> int:
    print(f"{PROGRAM}: error: {message}", file=sys.stderr)
    return 1
