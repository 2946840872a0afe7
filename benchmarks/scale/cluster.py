"""MiniLM tuned through a two-node Ray cluster that loses a node, and the driver's time for each trial."""

import argparse
import os
import tempfile
import threading
import time
import zlib

from benchmarks.scale.local_cluster import enter_own_network, local_cluster

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def minilm():
    import torch
    from transformers import AutoModel

    torch.set_num_threads(1)
    torch.set_grad_enabled(False)
    ids = torch.randint(1000, 20000, (1, 128), generator=torch.Generator().manual_seed(0))
    return AutoModel.from_pretrained(MODEL).eval(), {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def with_a_node_lost(budget_s):
    if "HF_HUB_OFFLINE" not in os.environ:  # the cluster's network reaches no hub
        minilm()
        os.environ["HF_HUB_OFFLINE"] = "1"
    enter_own_network()
    import torch_autosched as tas
    from benchmarks.side_by_side import median_ms

    model, inputs = minilm()
    tasks, before = tas.extract_tasks(model, (), inputs), []

    def records():
        return [record for task in tasks for record in tas.SqliteDatabase().records(task) if record.trace_json]

    def lose(node):
        before.append(len(records()))
        node.kill()

    with local_cluster() as cluster:
        cluster.add_node()
        threading.Timer(budget_s / 2, lose, [cluster.add_node()]).start()
        fast = tas.optimize(model, (), inputs, budget_s=budget_s, early_stop=False, ray_address=cluster.address)
    failed = sum(bool(record.measurement.error) for record in records())
    print(f"{len(records())} trials, {before[0]} of them before the node was killed; {failed} failed")
    error = (fast(**inputs).last_hidden_state - model(**inputs).last_hidden_state).abs().max()
    ms = median_ms({"eager": lambda: model(**inputs), "fast": lambda: fast(**inputs)}, 31)
    print(f"{ms['eager'] / ms['fast']:.2f}x eager on one thread, and at most {error:.1e} from it")


def driver_time(trials):
    """Builders and runners that answer at once, with made-up times, leave what no cluster can speed up."""
    import torch_autosched as tas

    class Instant:
        def __init__(self, runners):
            self.width = lambda task: runners

        def build(self, kernels):
            return [tas.BuildResult(0.0) for _ in kernels]

        def run(self, task, kernels):
            times = (task.work * (1 + zlib.crc32(kernel.source.encode()) / 2**32) / 1e6 for kernel in kernels)
            return [tas.Measurement(time_us, 0.0) for time_us in times]

    model, inputs = minilm()
    tasks = tas.extract_tasks(model, (), inputs)
    for runners in (1, 4, 8, 16, 32):
        options = {"builder": Instant(runners), "runner": Instant(runners), "library": False, "early_stop": False}
        database, start = f"{os.environ['TORCH_AUTOSCHED_CACHE']}/{runners}.sqlite", time.perf_counter()
        done = sum(r.trials for r in tas.tune(tasks, trials=trials, database=database, verbose=False, **options))
        print(f"{runners:2} runners: {(time.perf_counter() - start) / done * 1e3:.0f} ms of the driver for each trial")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("subject", choices=("lost-node", "driver"))
    parser.add_argument("--budget", type=float, default=120, help="seconds, for lost-node")
    parser.add_argument("--trials", type=int, default=512, help="for driver")
    settings = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TORCH_AUTOSCHED_CACHE"] = folder
        with_a_node_lost(settings.budget) if settings.subject == "lost-node" else driver_time(settings.trials)


if __name__ == "__main__":
    main()
