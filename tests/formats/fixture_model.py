"""The model that every fixture was tuned for, whose mask puts an infinity into a computation."""

import json
import zipfile

import torch
from torch import nn


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear, self.norm = nn.Embedding(50, 32), nn.Linear(32, 48), nn.LayerNorm(48)

    def forward(self, ids):
        hidden = self.norm(nn.functional.gelu(self.linear(self.embedding(ids))))
        return hidden.masked_fill(hidden < -0.5, -torch.inf).softmax(-1)


def build(tokens=24):
    torch.manual_seed(0)
    return Tagger().eval(), (torch.randint(50, (tokens,)),)


def edit(path, change):
    """Apply `change` to the exported file's matmul task."""
    data = json.loads(path.read_text())
    change(next(task for task in data["tasks"] if task["name"].startswith("addmm")))
    path.write_text(json.dumps(data))


def edited_package(package, path, edit):
    with zipfile.ZipFile(package) as old, zipfile.ZipFile(path, "w") as new:
        edit(manifest := json.loads(old.read("manifest.json")))
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return path


def choices(report):
    return sorted((task["name"], task["source"], task["trace"]) for task in report.to_dict()["tasks"])
