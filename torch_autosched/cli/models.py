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
from torch_autosched.exports.file import Export
from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.sizes import expression
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.options import KERNELS_VARIABLE, Options
from torch_autosched.torch_internals import tree_leaves

_ASSUMED_LEAST = 2  # torch.export gives this to a size with no lower bound, and then lets it be 1 all the same


@dataclass(frozen=True)
class Model:
    function: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    dynamic_shapes: Any = None

    @property
    def example(self) -> Example:
        return Example(self.function, self.args, self.kwargs)

    def optimized(self, settings: Namespace, **options: Any) -> Any:
        os.environ.pop(KERNELS_VARIABLE, None)  # a command that serves names its file
        options = given_options(settings) | options
        return optimize(self.function, self.args, self.kwargs, dynamic_shapes=self.dynamic_shapes, **options)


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
            model = _from_script(Path(file), function) if file.endswith(".py") else _from_archive(Path(file), settings)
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


def _from_archive(path: Path, settings: Namespace) -> Model:
    if not zipfile.is_zipfile(path) or any(name.endswith("/data.pkl") for name in zipfile.ZipFile(path).namelist()):
        raise AutoschedError(f"{path} is truncated, or was not written by torch.export.save")
    program = torch.export.load(path)
    if program.example_inputs is None:
        raise AutoschedError(f"{path} holds no example inputs; load it in a file.py:function that adds them")
    module = program.module()
    module.training = False  # its mode was fixed when it was exported, and `eval` refuses
    # A file that lists no ranges was tuned for the example's sizes alone.
    is_fixed = getattr(settings, "dynamic", None) is False or (
        "kernels" in settings and not Export.read(settings.kernels).ranges
    )
    args, kwargs = program.example_inputs
    return Model(module, args, kwargs, None if is_fixed else _exported_ranges(program))


def _exported_ranges(program: Any) -> torch.export.ShapesCollection | None:
    dimensions = {}
    for symbol, bounds in program.range_constraints.items():
        if symbol.is_Symbol:
            least = int(bounds.lower) if bounds.lower > _ASSUMED_LEAST else 1
            most = int(bounds.upper) if bounds.upper.is_Integer else None
            dimensions[symbol] = torch.export.Dim(symbol.name, min=least, max=most)

    def dimension(size: Any) -> Any:
        """A size is a symbol, or a multiple of one plus a constant."""
        (symbol,) = size.free_symbols
        factor, offset = int(size.coeff(symbol)), int(size.subs(symbol, 0))
        scaled = dimensions[symbol] if factor == 1 else factor * dimensions[symbol]
        return scaled + offset if offset else scaled

    names = [spec.arg.name for spec in program.graph_signature.input_specs if spec.kind.name == "USER_INPUT"]
    traced = {node.name: value_of(node) for node in program.graph.find_nodes(op="placeholder")}
    shapes, has_ranges = torch.export.ShapesCollection(), False
    for name, example in zip(names, tree_leaves(program.example_inputs)):
        sizes = enumerate(map(expression, traced[name].shape)) if isinstance(example, torch.Tensor) else ()
        if varying := {dim: dimension(size) for dim, size in sizes if not isinstance(size, int)}:
            shapes[example], has_ranges = varying, True
    return shapes if has_ranges else None
