"""MiniLM tuned in one folder, and served from its exported file in others, all from an installed wheel."""

import argparse
import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODEL, KERNELS = "sentence-transformers/all-MiniLM-L6-v2", "minilm.kernels.json"
ROOT = Path(__file__).absolute().parents[2]


def step(name):
    """In a fresh process. The clock starts once the model has run eagerly, and before this package is imported."""
    import torch
    from side_by_side import median_ms
    from transformers import AutoModel

    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model, ids = AutoModel.from_pretrained(MODEL).eval(), torch.randint(1000, 20000, (1, 128))
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    model(**inputs)
    start = time.perf_counter()
    if name in ("eager", "aot_eager"):
        fast = torch.compile(model, backend=name)
    elif name == "backend":
        fast = torch.compile(model, backend="autosched", options={"kernels": KERNELS, "strict": True})
    else:
        import torch_autosched as tas

        fast = tas.optimize(model, (), inputs, **({} if name == "tune" else {"kernels": KERNELS, "strict": True}))
    output = fast(**inputs).last_hidden_state
    found = {"ready_s": time.perf_counter() - start, "hash": hashlib.sha256(output.numpy().tobytes()).hexdigest()[:12]}
    if name in ("tune", "serve"):
        rounds = [median_ms({"eager": lambda: model(**inputs), "fast": lambda: fast(**inputs)}, 15) for _ in range(7)]
        found |= {"ms": sorted(r["fast"] for r in rounds), "speed": sorted(r["eager"] / r["fast"] for r in rounds)}
        found |= {"lightgbm": "lightgbm" in sys.modules, "package": tas.__file__}
    if name == "tune":
        fast.export(KERNELS)
    print(json.dumps(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=9, help="fresh processes for each start-up time")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    settings = parser.parse_args()
    if settings.step:
        return step(settings.step)

    with tempfile.TemporaryDirectory() as temporary:
        source, site, tuning, serving = (Path(temporary, name) for name in ("source", "site", "tuning", "serving"))
        shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "*.egg-info", "build"))
        install = ["-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site, source]
        subprocess.run([sys.executable, *install], check=True)

        def run(name, folder):
            folder.mkdir(exist_ok=True)
            path = (
                f"{site}{os.pathsep}{ROOT / 'benchmarks'}"  # not the root, whose package would hide the installed one
            )
            environment = os.environ | {"PYTHONPATH": path, "TORCH_AUTOSCHED_CACHE": str(folder / "cache")}
            command = [sys.executable, Path(__file__).absolute(), "--step", name]
            return json.loads(subprocess.check_output(command, cwd=folder, env=environment, stderr=subprocess.DEVNULL))

        tuned = run("tune", tuning)
        serving.mkdir()
        print(f"the file has {Path(shutil.copy(tuning / KERNELS, serving)).stat().st_size:,} bytes")
        for name, found in (("tuned", tuned), ("served, empty cache", run("serve", serving))):
            assert found["package"].startswith(str(site))
            ms, speed = found["ms"], found["speed"]
            print(
                f"{name:20} ready in {found['ready_s']:.1f} s, {ms[3]:.2f} ms ({ms[0]:.2f} to {ms[-1]:.2f}), "
                f"{speed[3]:.2f}x eager ({speed[0]:.2f} to {speed[-1]:.2f}), hash {found['hash']}, "
                f"LightGBM imported: {found['lightgbm']}"
            )
        names = ("eager", "aot_eager", "backend", "optimize")
        starts = [[run(name, serving)["ready_s"] for name in names] for _ in range(settings.starts)]
        for name, column in zip(names, zip(*starts)):
            added = statistics.median(seconds - row[0] for seconds, row in zip(column, starts))
            print(
                f"{name:10} ready in {statistics.median(column):.2f} s ({min(column):.2f} to {max(column):.2f}), "
                f"{added:+.2f} s"
            )


if __name__ == "__main__":
    main()
