"""Write a tuned model's package: for each of its graphs and ranges, which calls it serves and what it does."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import sympy
import torch

from torch_autosched.capture.wrapper import Wrapper
from torch_autosched.exports.entry import Entry
from torch_autosched.exports.file import is_export
from torch_autosched.graph.nodes import value_of
from torch_autosched.graph.passes.pipeline import PASSES
from torch_autosched.graph.runtime.substitution import Substituted, substitute
from torch_autosched.graph.sizes import Symbols, expression
from torch_autosched.graph.writes import written_inputs
from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.files import AnyPath
from torch_autosched.lowering.versions import own_version
from torch_autosched.packages import file
from torch_autosched.packages.kernels import Json
from torch_autosched.packages.structure import described, leaves_by_path
from torch_autosched.packages.values import to_json
from torch_autosched.packaging.contents import Contents
from torch_autosched.packaging.steps import Reference, steps_of
from torch_autosched.packaging.watching import Parameters, Seen, place_of, refusal, watch_calls
from torch_autosched.search.store.schema import is_database
from torch_autosched.session.graphs import Compiled
from torch_autosched.session.sources import Source
from torch_autosched.torch_internals import as_python


def write_package(wrapper: Wrapper, model: Any, path: AnyPath) -> None:
    session, contents, graphs = wrapper.session, Contents(), list[tuple[int, Json]]()
    if wrapper.keeps_original and session.has_differed:
        raise refusal("its graph does not match eager; its report says how")
    if (existing := Path(path).expanduser()).is_file() and (is_database(existing) or is_export(existing)):
        raise file.PackageError(f"cannot write a package to {path}: it holds tuned kernels, and was left untouched")
    session.background.wait()
    calls = watch_calls(wrapper, model)
    with session.lock:
        largest = 0, ""
        for seen in {seen.visit.frame: seen for seen in calls}.values():
            key = next(key for key in session.router.graphs if key.graph is seen.visit.frame.graphs[0])
            source, inputs = session.router.sources[key.graph], _Inputs(seen)
            for compiled in session.router.ranges_of(key, source):
                substituted = _with_kernels(wrapper, compiled, contents)
                graphs.append((compiled.sizes.volume, _graph(inputs, source, compiled, substituted, contents)))
                largest = max(largest, (compiled.sizes.volume, inputs.described(compiled)))
    target, parameters = session.extractor.main_target, Parameters.of(model)
    assert target is not None
    manifest = {
        "versions": {"torch-autosched": own_version(), "torch": str(torch.__version__)},
        **{"target": target.kind, "device_index": target.device_index, "hardware": target.hardware},
        "needs": backend_of(target).needs(target),
        "positional": parameters.positional,
        "defaults": {name: _constant(value) for name, value in parameters.defaults.items()},
        "ranges": largest[1],
        "graphs": [graph for _, graph in sorted(graphs, key=lambda pair: pair[0])],
    }
    file.write(path, manifest | contents.to_json(), contents.files)


def _with_kernels(wrapper: Wrapper, compiled: Compiled, contents: Contents) -> Substituted:
    """Where the original was faster and is kept, the package runs PyTorch's operators too."""
    session = wrapper.session
    if wrapper.keeps_original or compiled.substituted is None:
        extraction, _ = session.extractor.without(compiled, PASSES)
        return substitute(extraction, {}, Symbols(extraction.module.graph))
    for result in session.kernels.generated_in(compiled.extraction).values():
        if result.kernel:
            contents.add_kernel(result.kernel.lowered, Entry.of(result))
    return compiled.substituted


class _Inputs:
    """A call's tensors, and the symbols that their shapes give. Any other symbol keeps the value it was traced with."""

    def __init__(self, seen: Seen) -> None:
        assert seen.visit.frame.guards is not None
        self.seen, self.guards = seen, seen.visit.frame.guards
        self._fakes = [seen.traced.get(id(tensor)) for tensor in seen.tensors.values()]
        self.symbols: dict[sympy.Symbol, list[int]] = {}
        for position, fake in enumerate(self._fakes):
            for dim, size in enumerate(() if fake is None else map(expression, fake.shape)):
                if isinstance(size, sympy.Symbol):
                    self.symbols.setdefault(size, [position, dim])
        self._others = {symbol: value for symbol, value in self.guards.examples.items() if symbol not in self.symbols}

    def known(self, found: Any) -> Any:
        return sympy.sympify(sympy.sympify(found).xreplace(self._others))

    def python(self, found: Any) -> str:
        return as_python(self.known(found))

    def to_json(self) -> list[Json]:
        def layout(path: Any, fake: Any) -> Json:
            if fake is None:  # the model never looks at it
                return {"shape": None, "strides": None}
            shape, strides = ([expression(number) for number in numbers] for numbers in (fake.shape, fake.stride()))
            has_gaps = any(sympy.sympify(stride).free_symbols - self.symbols.keys() for stride in strides)
            if has_gaps and not all(isinstance(size, int) for size in shape):
                raise refusal(f"its example's {described(path)} is a slice of a larger tensor; tune it with a copy")
            return {"shape": list(map(self.python, shape)), "strides": list(map(self.python, strides))}

        return [
            {"path": path, "dtype": str(t.dtype).removeprefix("torch."), "device": str(t.device), **layout(path, fake)}
            for (path, t), fake in zip(self.seen.tensors.items(), self._fakes)
        ]

    def described(self, compiled: Compiled) -> str:
        def shape(fake: torch.Tensor) -> list[Any]:
            return [self.known(expression(size)).xreplace(compiled.sizes.tops) for size in fake.shape]

        used = ((path, fake) for path, fake in zip(self.seen.tensors, self._fakes) if fake is not None)
        return ", ".join(f"{described(path)} {shape(fake)}" for path, fake in used)

    def of_the_graph(self, source: Source) -> list[Any]:
        """For each input of the graph, where a call has it; or itself, if it is a weight or a constant."""
        positions = {id(tensor): position for position, tensor in enumerate(self.seen.tensors.values())}
        written = written_inputs(source.module.graph)
        found: list[Any] = []
        for number, (node, value) in enumerate(
            zip(source.module.graph.find_nodes(op="placeholder"), self.seen.visit.args)
        ):
            if isinstance(value, torch.Tensor) and id(value) in positions:
                if number in written:
                    raise refusal(f"it changes its input {described(list(self.seen.tensors)[positions[id(value)]])}")
                found.append(Reference({"input": positions[id(value)]}))
            elif isinstance(size := value_of(node), torch.SymInt) and self.known(expression(size)).free_symbols:
                found.append(Reference({"size": self.python(expression(size))}))
            else:
                found.append(value)
        return found


def _graph(inputs: _Inputs, source: Source, compiled: Compiled, graph: Substituted, contents: Contents) -> Json:
    steps, outputs = steps_of(graph, inputs.of_the_graph(source), contents)
    within_limits = (sympy.And(size > 0, size <= most) for size, most in graph.limits.items())
    tests = map(inputs.known, (*inputs.guards.tests, *source.conditions(compiled.sizes), *within_limits))
    arguments = inputs.seen.arguments.items()
    return {
        "inputs": inputs.to_json(),
        "depends_on_strides": inputs.seen.visit.frame.depends_on_strides,
        "constants": [[path, _constant(value)] for path, value in arguments if not isinstance(value, torch.Tensor)],
        "symbols": {str(symbol): place for symbol, place in inputs.symbols.items()},
        "conditions": list(dict.fromkeys(as_python(test) for test in tests if test is not sympy.true)),
        "sizes": list(map(inputs.python, graph.limits)),
        "steps": steps,
        "result": _result(inputs.seen, outputs, contents, has_symbols=bool(inputs.symbols)),
    }


def _result(seen: Seen, outputs: list[Any], contents: Contents, has_symbols: bool) -> Any:
    computed = [(value, output) for value, output in zip(seen.outputs, outputs) if isinstance(value, torch.Tensor)]
    by_place = {place_of(value): output for value, output in computed}
    by_id = {id(tensor): {"input": position} for position, tensor in enumerate(seen.tensors.values())}
    by_id |= {id(value): output for value, output in computed}

    def tensor(value: torch.Tensor) -> Any:
        return by_id.get(id(value)) or by_place.get(place_of(value)) or contents.weight(value)

    leaves = leaves_by_path({"its result": seen.result})
    if has_symbols and (numbers := [path for path, leaf in leaves.items() if isinstance(leaf, int | float)]):
        raise refusal(f"{described(numbers[0])} is a Python number, which may depend on its sizes")
    return to_json(seen.result, tensor)


def _constant(value: Any) -> Any:
    return to_json(value, repr)
