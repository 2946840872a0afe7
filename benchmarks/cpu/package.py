"""A package of MiniLM, in fresh processes with no compiler: the time to its first result, and a call's Python."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path
from statistics import median

import torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def inputs(texts: int, tokens: int) -> dict[str, torch.Tensor]:
    ids = torch.randint(1000, 20000, (texts, tokens), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def write(folder: Path, budget_s: float) -> None:
    from transformers import AutoModel

    import torch_autosched as tas

    sizes = {0: torch.export.Dim("texts", max=32), 1: torch.export.Dim("tokens", max=256)}
    ranges = {"input_ids": sizes, "attention_mask": sizes}
    options = {"freeze": True, "budget_s": budget_s, "database": folder / "empty.sqlite"}
    fast = tas.optimize(AutoModel.from_pretrained(MODEL).eval(), (), inputs(2, 16), dynamic_shapes=ranges, **options)
    tas.package(fast, folder / "minilm.package")
    with torch.no_grad():
        torch.save(fast(**inputs(1, 16)).last_hidden_state, folder / "result.pt")


def serve(folder: Path) -> None:
    """The clock starts before this package is imported."""
    request, start = inputs(1, 16), time.perf_counter()
    import torch_autosched as tas

    run = tas.load(folder / "minilm.package")
    result = run(**request)["last_hidden_state"]
    first_s = time.perf_counter() - start
    assert torch.equal(result, torch.load(folder / "result.pt"))

    from torch_autosched.lowering.backends.cpu import launch

    # With native code that returns at once, all that is left of a call is its Python and its allocations.
    launch._run_function = lambda content: lambda *arguments: None
    hollow = tas.load(folder / "minilm.package")
    found = {"seconds to the first result": first_s}
    for texts in (1, 4):
        seconds = median(timeit.repeat(partial(hollow, **inputs(texts, 16)), number=200, repeat=15)) / 200
        found[f"microseconds of Python in a call with {texts} x 16 tokens"] = seconds * 1e6
    print(json.dumps(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--budget-s", type=float, default=30)
    parser.add_argument("--starts", type=int, default=7)
    parser.add_argument("--serve", type=Path, help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.serve:
        return serve(settings.serve)
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), settings.budget_s)
        command = [sys.executable, "-m", __spec__.name, "--serve", folder]
        empty = {"PATH": folder, "TORCH_AUTOSCHED_CACHE": folder}
        starts = [json.loads(subprocess.check_output(command, env=empty)) for _ in range(settings.starts)]
        print(f"the package has {Path(folder, 'minilm.package').stat().st_size / 2**20:.0f} MiB")
    for name in starts[0]:
        values = [start[name] for start in starts]
        print(f"{median(values):6.2f} {name} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
