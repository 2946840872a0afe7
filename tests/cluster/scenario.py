"""One life of a two-node cluster, in a network of its own. It prints what each search saw, as JSON."""

import json
import os
import sys
import time
import warnings
from pathlib import Path

from benchmarks.scale.local_cluster import enter_own_network, local_cluster

enter_own_network()

import torch  # noqa: E402
from helpers import assert_matches, matmul_task  # noqa: E402

import torch_autosched as tas  # noqa: E402

folder, seen = Path(sys.argv[1]), {}
(compiler := folder / "cc").write_text(
    "#!/bin/sh\nsource=$(cat)\n"
    f'case "$source" in *"void entry("*) echo "${{AUTOSCHED_NODE:-driver}}" >> {folder}/built;; esac\n'
    'printf "%s" "$source" | gcc "$@"\n'
)
compiler.chmod(0o755)
os.environ.update(CC=str(compiler), TORCH_AUTOSCHED_CACHE=str(folder / "driver"))
torch.set_num_threads(1)


def search(name, task, trials, events=()):
    """Each event happens after the round of its number."""
    rounds = iter(range(1000))
    options = {"trials": trials, "library": False, "early_stop": False, "verbose": False}
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            callbacks = [lambda *_: dict(events).get(next(rounds), lambda: None)()]
            (result,) = tas.tune(task, ray_address=cluster.address, callbacks=callbacks, **options)
        except tas.AutoschedError as error:
            seen[name] = {"error": str(error)}
            return None
    seen[name] = {"trials": result.trials, "time_us": result.time_us, "warnings": [str(w.message) for w in caught]}
    seen[name]["errors"] = [record.measurement.error for record in tas.SqliteDatabase().records(task)]
    return result


def note_runners():
    runners = [node.processes("measure.runner_process") for node in cluster.nodes]
    seen["cores"] = [[sorted(os.sched_getaffinity(pid)) for pid in pids] for pids in runners]


def lose_second_node():
    seen["binaries"] = [len(list(node.cache.glob("cpu/*.so"))) for node in cluster.nodes]
    seen["killed"].append(second.kill())


with local_cluster() as cluster:
    head, second = cluster.add_node(), cluster.add_node(gpus=1)  # it claims a GPU, and has none of the target's
    cuda = tas.extract_tasks(torch.mm, (torch.randn(64, 64),) * 2, target="cuda")
    if not torch.cuda.is_available():
        search("no such GPU", cuda[0], 4)
    torch.set_num_threads(2)
    search("too few cores", matmul_task(), 4)
    torch.set_num_threads(1)

    seen["killed"] = []
    events = {2: note_runners, 3: lambda: seen["killed"].append(head.kill("ray::Host")), 6: lose_second_node}
    result = search("losses", matmul_task(48, 64, 80), 40, events)
    seen["built by"] = sorted(Path(line).name for line in set((folder / "built").read_text().split()))
    a, b = torch.randn(48, 80), torch.randn(80, 64)
    assert_matches(result.kernel(a, b), torch.mm, a, b)
    seen["databases on nodes"] = [str(path) for node in cluster.nodes for path in node.folder.rglob("*.sqlite")]
    deadline = time.monotonic() + 60
    while (left := head.processes("ray::Host") + head.processes("measure.child")) and time.monotonic() < deadline:
        time.sleep(0.1)
    seen["left over"] = left

    search("head lost", matmul_task(40, 64, 80), 400, {1: head.kill})
    search("no cluster", matmul_task(), 4)
print(json.dumps(seen))
