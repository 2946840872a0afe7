"""Kernels as jitted functions in a Python module, which Triton compiles at their first call."""

from __future__ import annotations

from torch_autosched.lowering.backends.interface import Standalone
from torch_autosched.lowering.backends.triton.functions import preamble
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.backends.triton.options import compiler_options
from torch_autosched.lowering.codegen.lowered import Launch, Lowered
from torch_autosched.lowering.codegen.writer import PythonWriter
from torch_autosched.lowering.ir.expr import Buffer
from torch_autosched.lowering.ir.index import Size

_DESCRIPTORS = "from triton.tools.tensor_descriptor import TensorDescriptor\n"


class TritonStandalone(Standalone):
    def heading(self) -> str:
        imports = "from collections.abc import Sequence\n\nimport torch\n"
        if any(launch.descriptors for launch in self._launches()):
            imports += _DESCRIPTORS
        return imports + preamble(self._launches())

    def kernels(self) -> dict[str, str]:
        decorator = "@triton.jit"
        if sizes := [size.name for size in self.lowered.sizes]:  # Triton would make a constant of one that is 1
            decorator += f"(do_not_specialize={sizes})"
        return {launch.name: launch.source.replace("@triton.jit", decorator, 1) for launch in self._launches()}

    def device(self, first_input: str) -> str:
        return f"{first_input}.device"

    def launch(self, part: Lowered, out: PythonWriter) -> None:
        values: tuple[Buffer | Size, ...] = (*part.buffers, *part.sizes)
        with out.indented(f"with torch.cuda.device_of({out.listed(part.buffers[:1])}):"):
            for launch in part.launches:
                arguments = [out.listed(values[position] for position in launch.arguments)]
                for position, descriptor in launch.descriptors:
                    view = f"{out.listed([values[position]])}, {out.layout(descriptor.view)}, {[*descriptor.block]}"
                    arguments.append(f"TensorDescriptor({view})")
                arguments += [
                    f"{name}={value}" for name, value in compiler_options(launch, gpu_of(part.target)).items()
                ]
                out.line(f"{launch.name}[{launch.grid}]({', '.join(arguments)})")

    def _launches(self) -> list[Launch]:
        return [launch for part in self.lowered.parts for launch in part.launches]
