"""The Python that an autotuner adds to a launch whose key it knows: ours against Triton's. It needs no GPU."""

import timeit
from functools import partial
from types import SimpleNamespace

import torch
import triton

import torch_autosched as tas


def launch(autotune, tensors, numbers, by_name):
    """Of a kernel that does nothing."""
    arguments = {f"t{n}": torch.empty(1) for n in range(tensors)} | {f"n{n}": n for n in range(numbers)}
    kernel = SimpleNamespace(fn=lambda: None, arg_names=[*arguments, "BLOCK"], run=lambda *args, **kwargs: None)
    tuned = autotune([triton.Config({"BLOCK": block}) for block in (1, 2)], ["n0"])(kernel)
    tuned.cache[0, *["torch.float32"] * tensors] = triton.Config({"BLOCK": 1})
    return partial(tuned[(1,)], **arguments) if by_name else partial(tuned[(1,)], *arguments.values())


def main():
    print("| Tensors, numbers | Triton's, us | Ours | Ratio |\n|---|---|---|---|")
    for *counts, by_name in [(2, 1, False), (3, 9, False), (8, 24, True)]:
        calls = [launch(autotune, *counts, by_name) for autotune in (triton.autotune, tas.autotune)]
        turns = [[timeit.timeit(call, number=2000) / 2000 * 1e6 for call in calls] for _ in range(30)]
        theirs, ours = map(min, zip(*turns))
        print(f"| {counts[0]}, {counts[1]}{', by name' * by_name} | {theirs:.2f} | {ours:.2f} | {ours / theirs:.2f} |")


if __name__ == "__main__":
    main()
