"""Tune one fused operator, then share its schedule as JSON."""

import json

import torch
import torch.nn.functional as F

import torch_autosched as tas


def projection(x, weight):
    return F.silu(x @ weight)


device = "cuda" if torch.cuda.is_available() else "cpu"
args = torch.randn(197, 256, device=device), torch.randn(256, 320, device=device) / 16

(task,) = tas.extract_tasks(projection, args)
(result,) = tas.tune([task], trials=8)
print(f"{result.source} wins with {result.time_us:.1f} us; the best generated kernel is\n\n{result.schedule.mod}")

text = json.dumps(result.schedule.trace.as_json())
kernel = tas.build(tas.Trace.from_json(text).apply(tas.Schedule(task)))
torch.testing.assert_close(kernel(*args), projection(*args), rtol=1e-4, atol=1e-4)
