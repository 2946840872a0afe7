"""Real sizes on a card of limited memory. These are dry runs, which allocate and launch but compute nothing."""

import json

import pytest
from helpers import run_simulated

pytestmark = pytest.mark.gpu

LARGE_MODEL = """
import json, torch, torch_autosched as tas
from simulated_gpu import card

with torch.device("cuda"):
    layers = [torch.nn.Linear(16384, 16384, bias=False, dtype=torch.bfloat16) for _ in range(132)]
    model, x = torch.nn.Sequential(*layers).eval(), torch.empty(16, 16384, dtype=torch.bfloat16)
weights = torch.cuda.memory_allocated()
fast = tas.optimize(model, (x,), trials=2, verbose=False)
is_held, report = card.is_used_by_others(), fast.report.to_dict()
fast.export("kernels.json")
served = tas.optimize(model, (x,), kernels="kernels.json", strict=True, library=False)
with torch.no_grad():
    served(x)
added_mib = (torch.cuda.max_memory_allocated() - weights) >> 20
print(json.dumps([weights >> 30, added_mib, is_held, report["trials"], len(report["verdicts"]), card.launches.value]))
"""


@pytest.mark.slow
def test_a_66_gib_model_is_tuned_and_served_on_an_80_gib_card(tmp_path):
    output = run_simulated("-c", LARGE_MODEL, cwd=tmp_path, SIM_DRY="1")
    gib, added_mib, is_held, trials, races, launches = json.loads(output)
    assert (gib, is_held, trials, races) == (66, False, 2, 1) and added_mib < 64 and launches >= 132


LARGE_TASKS = """
import json, torch, torch.nn.functional as F, torch_autosched as tas
from benchmarks.gpu.memory import empty_the_card, peak_of_measuring
from torch_autosched.search.measure.checking.room import tensor_bytes

def spelt_out(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v

def heaviest(function, *shapes):
    args = tuple(torch.empty(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes)
    return tas.extract_tasks(function, args)[0]

attention = heaviest(spelt_out, *[(1, 2, 4096, 64)] * 3)
capture_mib = torch.cuda.max_memory_allocated() >> 20
product = heaviest(F.linear, (8192, 64), (20000, 64))
peaks = [(peak_of_measuring(task), tensor_bytes(task.program)) for task in (attention, product)]

rows = heaviest(torch.neg, (8192, 4096))
empty_the_card()
free = tensor_bytes(rows.program) + (300 << 20)
held = torch.empty(torch.cuda.mem_get_info()[0] - free, dtype=torch.uint8, device="cuda")
print(json.dumps([capture_mib, peaks, peak_of_measuring(rows) <= free]))
"""


@pytest.mark.slow
def test_capture_stores_no_scores_and_checking_stays_within_its_memory():
    capture_mib, peaks, fits = json.loads(run_simulated("-c", LARGE_TASKS, SIM_DRY="1"))
    assert capture_mib < 16 and fits  # the scores would take 64 MiB
    assert all(tensors < peak <= 2 * tensors + (1 << 30) for peak, tensors in peaks)
