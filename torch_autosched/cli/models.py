"""The model that a command names, with its example inputs."""

from __future__ import annotations

import importlib.util
import os
import re
import sys
import traceback
import zipfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from torch_autosched.api import optimize
from torch_autosched.cli.hub import hub_model
from torch_autosched.comparing.example import Example
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import KERNELS_VARIABLE, Options


@dataclass(frozen=True)
class Model:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def example(self) -> Example:
        return Example(self.function, self.args, self.kwargs)

    def optimized(self, settings: Namespace, **options: Any) -> Any:
        os.environ.pop(KERNELS_VARIABLE, None)  # a command that serves names its file
        return optimize(self.function, self.args, self.kwargs, **given_options(settings) | options)


def given_options(settings: Namespace) -> dict[str, Any]:
    return {option.name: getattr(settings, option.name) for option in fields(Options) if option.name in settings}


def names_a_model(text: str, settings: Namespace) -> bool:
    return bool(re.search(r"\.py(:|$)|\.pt2$", text) or (settings.input and not Path(text).is_file()))


def load_model(text: str, settings: Namespace) -> Model:
    Options.parse(given_options(settings))  # a mistake there should not wait for a download
    file, function = text.rsplit(":", 1) if ".py:" in text else (text, "")
    with users_fault(f"cannot load {text}"):
        if not file.endswith((".py", ".pt2")):
            model = Model(*hub_model(text, settings))
        elif settings.input or settings.dtype:
            raise AutoschedError(f"--input and --dtype are for Hugging Face models; {file} brings its own inputs")
        elif not Path(file).is_file():
            raise AutoschedError(f"there is no file {file}")
        else:
            model = _from_script(Path(file), function) if file.endswith(".py") else _from_archive(Path(file))
    with users_fault(f"{text} fails on its inputs"):
        model.example.run(lambda function: function)
    return model


@contextmanager
def users_fault(what: str) -> Iterator[None]:
    """The user's own code runs inside, and may raise anything."""
    try:
        yield
    except AutoschedError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not re.search(r"-packages/|/lib/python|torch_autosched/|^<", f.filename)]
        where = f" at {os.path.relpath(own[-1].filename)}:{own[-1].lineno}" if own else ""
        first_line = str(error).strip().partition("\n")[0]
        raise AutoschedError(f"{what}: {type(error).__name__}{where}: {first_line}") from error


def _from_script(path: Path, function: str) -> Model:
    if not function:
        raise AutoschedError(f"name the function that returns the model and its inputs, as in {path}:build")
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "autosched_user_model"
    specification = importlib.util.spec_from_file_location(name, path.absolute())
    assert specification and specification.loader
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    sys.path[:0] = [str(path.absolute().parent), os.getcwd()]
    specification.loader.exec_module(module)
    if not callable(build := getattr(module, function, None)):
        raise AutoschedError(f"{path} has no function {function!r}")
    match build():
        case (model, [*args]) if callable(model):
            return Model(model, tuple(args), {})
        case (model, [*args], Mapping() as kwargs) if callable(model):
            return Model(model, tuple(args), dict(kwargs))
    raise AutoschedError(f"{path}:{function} must return (model, args) or (model, args, kwargs), with args a tuple")


def _from_archive(path: Path) -> Model:
    if not zipfile.is_zipfile(path) or any(name.endswith("/data.pkl") for name in zipfile.ZipFile(path).namelist()):
        raise AutoschedError(f"{path} is truncated, or was not written by torch.export.save")
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise AutoschedError(f"{path} holds no example inputs; load it in a file.py:function that adds them")
    module = program.module()
    module.training = False  # its mode was fixed when it was exported, and `eval` refuses
    return Model(module, *program.example_inputs)
