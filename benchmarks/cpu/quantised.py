"""Models that torchao has quantised, frozen, beside our own float32 and other compilers. Each part prints a table.

encoders: int8 weights and activations, against ONNX Runtime's dynamic int8 and Inductor on the same torchao model
decoding: a step of SmolLM2-135M with weights of 32, 16, 8 and 4 bits, and the memory that freezing takes
"""

import argparse
from contextlib import ExitStack
from statistics import median

import numpy as np
import torch

from benchmarks.cpu import rivals
from benchmarks.cpu.rivals import OURS, Rival
from benchmarks.cpu.workloads import GROUPS
from benchmarks.tuning.minute import print_row
from torch_autosched.comparing.race import seconds_of
from torch_autosched.lowering.backends.cpu.peaks import reader
from torch_autosched.lowering.backends.registry import make_target

_PEERS = (rivals.ONNX_RUNTIME_INT8, rivals.INDUCTOR_INT8, OURS)
_DECODERS = (rivals.IN_32_BITS, OURS, rivals.INT8_WEIGHTS, rivals.INT4_WEIGHTS)


def in_turns(group, model, names, settings):
    """Each rival's facts, its error against eager's float32, and its seconds in each turn."""
    with ExitStack() as processes:
        options = {"budget_s": settings.budget_s, "packaged": settings.packaged}
        running = {name: processes.enter_context(Rival(name, group, model, options)) for name in ("eager", *names)}
        rounds = [{name: running[name].turn() for name in names} for _ in range(settings.turns)]
    exact = running["eager"].facts["result"]
    errors = {name: np.linalg.norm(running[name].facts["result"] - exact) / np.linalg.norm(exact) for name in names}
    return {name: rival.facts for name, rival in running.items()}, errors, rounds


def encoders(settings):
    print_row("Model", "Way", "ms", "Ours in int8 over it", "Error against float32")
    print_row(*["---"] * 5)
    for model in (name for name in GROUPS["quantised"] if settings.only in name):
        _, errors, rounds = in_turns("quantised", model, (rivals.INT8_DYNAMIC, *_PEERS), settings)
        for name, error in errors.items():
            lead = median(seconds[name] / seconds[rivals.INT8_DYNAMIC] for seconds in rounds)
            print_row(model, name, f"{median(r[name] for r in rounds) * 1e3:.3g}", f"{lead:.2f}×", f"{error:.1e}")


def decoding(settings):
    facts, errors, rounds = in_turns("decoding", "SmolLM2-135M", _DECODERS, settings)
    memory = torch.ones(1 << 28)
    read = reader(make_target("cpu").cpu, [memory])
    bandwidth = memory.nbytes / min(seconds_of(read) for _ in range(5))
    print(f"\nMemory gives {bandwidth / 1e9:.0f} GB/s\n")
    print_row("Way", "ms", "Over 32 bits", "MB of weights", "Share of the bandwidth", "MB that freezing keeps", "Error")
    print_row(*["---"] * 7)
    for name, error in errors.items():
        seconds, lead = median(r[name] for r in rounds), median(r[rivals.IN_32_BITS] / r[name] for r in rounds)
        read_bytes = facts[name]["linear_bytes"] // (2 if name == OURS else 1)  # its checkpoint has 16 bits
        share, kept = read_bytes / seconds / bandwidth, facts[name]["frozen_bytes"]
        cells = f"{seconds * 1e3:.3g}", f"{lead:.2f}×", f"{read_bytes / 1e6:.0f}", f"{share:.0%}", f"{kept / 1e6:.0f}"
        print_row(name, *cells, f"{error:.1e}")


PARTS = {part.__name__: part for part in (encoders, decoding)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=f"of {', '.join(PARTS)}")
    parser.add_argument("--only", default="", help="run only the encoders whose names contain this")
    parser.add_argument("--budget-s", type=float, default=20)
    parser.add_argument("--packaged", action="store_true", help="run ours from packages, and so without Dynamo")
    parser.add_argument("--turns", type=int, default=15)
    settings = parser.parse_args()
    if unknown := set(settings.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(sorted(unknown))}")
    for part in settings.parts:
        PARTS[part](settings)


if __name__ == "__main__":
    main()
