"""What ptxas makes of the default schedules of some telling kernels, for an H100. It needs no GPU.

A loop's count is of the instructions that one warp issues in one step. It is no measure of time.
"""

import argparse
import re
import subprocess
import tempfile
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch._subclasses import FakeTensorMode

import torch_autosched as tas
from benchmarks.gpu.kernels import on
from torch_autosched.lowering.backends.triton.compile import compile_launch, resources
from torch_autosched.lowering.build import lower
from torch_autosched.search.space.default import default_schedule

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+ )?(.*?) ?;")
_SHORTEST_LOOP = 8  # instructions; a shorter one only waits for a barrier


def _x(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def _image(*shape):
    return _x(*shape).contiguous(memory_format=torch.channels_last)


def _heads(count):
    return _x(1, 2048, count, 128).transpose(1, 2)


def _rotated(x, cos, sin):
    return x * cos + torch.cat([-x[..., 64:], x[..., :64]], -1) * sin


def _attention(**settings):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, enable_gqa=True, **settings)


def _bytes(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def _scaled(is_fast):
    def product(a, b, of_a, of_b):
        return torch._scaled_mm(a, b.T, of_a, of_b, out_dtype=torch.bfloat16, use_fast_accum=is_fast)

    factors = (_bytes(torch.float8_e4m3fn, 4096, 4096) for _ in "ab")
    return product, *factors, torch.empty(4096, 1), torch.empty(1, 4096)


def _with_4_bits(rows):
    def product(x, codes, scales):
        unpacked = torch.stack([codes & 15, codes >> 4], -1).view(*scales.shape[:2], -1)
        return F.linear(x, ((unpacked.to(x.dtype) - 8) * scales).flatten(1))

    return product, _x(rows, 4096), _bytes(torch.uint8, 14336, 2048), _x(14336, 32, 1)


# Each gives a function, and then its arguments.
KERNELS = {
    "causal_attention": lambda: (_attention(is_causal=True), _heads(32), _heads(8), _heads(8)),
    "grouped_decoding": lambda: (
        _attention(),
        _x(32, 32, 1, 128),
        *(_x(32, 8, 4096, 128) for _ in "kv"),
        _x(1, 1, 1, 4096),
    ),
    "group_norm": lambda: (lambda x, w, b: F.silu(F.group_norm(x, 32, w, b)), _image(8, 320, 64, 64), _x(320), _x(320)),
    "batch_norm": lambda: (
        lambda x, w, b: F.batch_norm(x, None, None, w, b, True).relu(),
        _image(32, 256, 56, 56),
        _x(256),
        _x(256),
    ),
    "max_pool": lambda: (lambda x: F.max_pool2d(x, 3, 2, 1), _image(32, 64, 112, 112)),
    "long_softmax": lambda: (lambda x: x.float().softmax(-1), _x(1, 128256)),
    "matmul_silu": lambda: (
        lambda x, w, up: F.silu(F.linear(x, w)) * up,
        _x(2048, 4096),
        _x(14336, 4096),
        _x(2048, 14336),
    ),
    "odd_depth": lambda: (torch.matmul, _x(8192, 50257), _x(50257, 768)),
    "skinny_matmul": lambda: (F.linear, _x(32, 14336), _x(4096, 14336)),
    "convolution": lambda: (
        lambda x, w: F.conv2d(x, w, padding=1).relu(),
        _image(32, 256, 14, 14),
        _image(256, 256, 3, 3),
    ),
    "int8": lambda: (lambda a, b: torch._int_mm(a, b.T), *(_bytes(torch.int8, 4096, 4096) for _ in "ab")),
    "float8": lambda: _scaled(is_fast=False),
    "fast_float8": lambda: _scaled(is_fast=True),
    "4_bits": lambda: _with_4_bits(2048),
    "4_bits_decoding": lambda: _with_4_bits(1),
    "rope": lambda: (_rotated, _heads(32), _x(2048, 128), _x(2048, 128)),
    "cross_entropy": lambda: (
        lambda x, y: F.cross_entropy(x.float(), y),
        _x(4096, 128256),
        torch.empty(4096, dtype=torch.int64),
    ),
}


class Code(NamedTuple):
    """Instructions by their names, such as `LDG.E.128`."""

    whole: list[str]
    loops: list[list[str]]


def disassembled(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True, stderr=subprocess.DEVNULL
        )
    lines = [(int(address, 16), text.split()) for address, text in _INSTRUCTION.findall(listing)]
    end = max(address for address, words in lines if words[0] == "EXIT")  # slow paths follow it
    lines = [(address, words) for address, words in lines if address <= end]
    jumps = [(int(words[-1], 16), address) for address, words in lines if words[0].startswith("BRA")]
    loops = ([words[0] for address, words in lines if first <= address <= last] for first, last in jumps)
    return Code([words[0] for _, words in lines], [loop for loop in loops if len(loop) >= _SHORTEST_LOOP])


def lowered_kernels(name):
    torch.compiler.reset()
    with FakeTensorMode(allow_non_fake_inputs=True):
        function, *args = KERNELS[name]()
    tasks = tas.extract_tasks(function, tuple(args), target="interpreter")
    return [lower(default_schedule(on("sm_90", task)).mod) for task in tasks]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", nargs="*", default=list(KERNELS), help=f"of {', '.join(KERNELS)}")
    names = parser.parse_args().kernels
    if unknown := set(names) - set(KERNELS):
        parser.error(f"there is no kernel {unknown.pop()}")
    print(
        "| Kernel | Programs | Warps | Registers | Spilt bytes | Instructions | In each loop | Warnings |"
        + "\n|"
        + "---|" * 8
    )
    for name in names:
        for lowered in lowered_kernels(name):
            for launch in lowered.launches:
                code, used = disassembled(kernel := compile_launch(lowered, launch)), resources(kernel)
                numbers = launch.grid[0], launch.num_warps, used.registers, used.spill_bytes, len(code.whole)
                loops = ", ".join(str(len(loop)) for loop in code.loops)
                print(
                    f"| {name} | {' | '.join(map(str, numbers))} | {loops} | {'; '.join(used.warnings)} |", flush=True
                )


if __name__ == "__main__":
    main()
