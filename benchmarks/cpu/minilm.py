"""all-MiniLM-L6-v2 on the CPU: eager against `optimize`, and against its default schedules."""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModel

import torch_autosched as tas
from benchmarks.side_by_side import median_ms

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def retime_winners(tasks: list[tas.Task], searched: Path, empty: Path) -> None:
    """The times that picked a winner flatter it, so each meets its default schedule again."""
    runner = tas.LocalRunner()
    winners, defaults = (tas.tune(tasks, trials=0, library=False, database=path) for path in (searched, empty))
    for winner, default in zip(winners, defaults):
        if winner.source == "search":
            runs = [runner.run(winner.task, [default.kernel.lowered, winner.kernel.lowered]) for _ in range(9)]
            ratios = sorted(slow.time_us / fast.time_us for slow, fast in runs)
            print(f"{winner.task.name:26} {ratios[4]:.3f}x its default (9 runs: {ratios[0]:.3f} to {ratios[-1]:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--turns", type=int, default=100)
    parser.add_argument("--no-library", action="store_true", help="force generated kernels")
    settings = parser.parse_args()

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = AutoModel.from_pretrained(MODEL).eval()
    ids = torch.randint(1000, 20000, (settings.batch, settings.tokens))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    with tempfile.TemporaryDirectory() as folder:
        options = {"library": not settings.no_library}
        searched, empty = Path(folder, "searched.sqlite"), Path(folder, "empty.sqlite")
        start = time.perf_counter()
        tuned = tas.optimize(model, (), inputs, database=searched, **options)
        print(f"optimize took {time.perf_counter() - start:.0f} s on {torch.get_num_threads()} threads")
        untuned = tas.optimize(model, (), inputs, database=empty, trials=0, **options)

        rivals = {"eager": model, "default schedules": untuned, "tuned": tuned}
        errors = {
            name: (rival(**inputs).last_hidden_state - model(**inputs).last_hidden_state).abs().max()
            for name, rival in rivals.items()
        }
        times = median_ms({name: lambda f=f: f(**inputs) for name, f in rivals.items()}, settings.turns)
        for name, ms in times.items():
            print(f"{name:18} {ms:7.2f} ms  {times['eager'] / ms:5.2f}x  largest error {errors[name]:.1e}")
        retime_winners(tas.extract_tasks(model, (), inputs), searched, empty)


if __name__ == "__main__":
    main()
