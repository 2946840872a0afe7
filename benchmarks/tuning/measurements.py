"""The measurements that the priors learn from: one compressed JSON file for each target.

It holds the `target`'s key and its `programs`. Each of those, as text, has a time in microseconds for each trace that
was tried, or null if that failed.
"""

import json
import lzma
import re
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

from torch_autosched.lowering.ir.target import is_simulated

FOLDER = Path(__file__).with_name("measured")
_TRIALS = (
    "SELECT target, program, trace, time_us FROM measurements JOIN tasks ON task = key "
    "WHERE trace IS NOT NULL AND target NOT LIKE 'interpreter/%'"
)


def in_database(path):
    """By target, its programs."""
    found = defaultdict(lambda: defaultdict(dict))
    with closing(sqlite3.connect(path)) as connection:
        for target, program, trace, time_us in connection.execute(_TRIALS):
            if not is_simulated(target):
                found[target][program][trace] = time_us and float(f"{time_us:.4g}")
    return found


def as_from(processor, by_target):
    """A virtual machine may give several generations of processor one name, which ends a target's key."""
    return {f"{target.rpartition('/')[0]}/{processor}": programs for target, programs in by_target.items()}


def kept(folder):
    files = (json.loads(lzma.decompress(path.read_bytes())) for path in sorted(folder.glob("*.json.xz")))
    return {file["target"]: file["programs"] for file in files}


def keep(new, folder):
    """Times from two runs have no common scale, so a program's new ones take the place of its old ones."""
    earlier = kept(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for target, programs in new.items():
        text = json.dumps({"target": target, "programs": earlier.get(target, {}) | programs})
        name = re.sub(r"[^a-z0-9]+", "-", target.lower()).strip("-")
        (folder / f"{name}.json.xz").write_bytes(lzma.compress(text.encode(), preset=9))
