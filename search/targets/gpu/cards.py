"""Which of a machine's GPUs a search may use."""

from __future__ import annotations

import os
import re
import subprocess
from contextlib import suppress

import torch

from torch_autosched.lowering.backends.registry import make_target
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.ranks import has_peers

_RANK_COUNTS = ("LOCAL_WORLD_SIZE", "SLURM_NTASKS", "OMPI_COMM_WORLD_LOCAL_SIZE")
_QUERY = ("nvidia-smi", "--query-gpu=uuid,memory.used,utilization.gpu", "--format=csv,noheader,nounits")
_QUERY_S = 20
_MOST_IDLE_MIB = 64  # the driver keeps a little, and any process's context takes hundreds


def gpus_for(target: Target) -> list[int]:
    """The target's own, then the idle ones of the same model. Where there are ranks, the others are theirs."""
    if has_peers() or any(os.environ.get(name, "1") != "1" for name in _RANK_COUNTS):
        return [target.device_index]
    others = [gpu for gpu in range(torch.cuda.device_count()) if gpu != target.device_index]
    others = [gpu for gpu in others if make_target("cuda", None, gpu).key == target.key]
    if others and (busy := _busy_uuids()):
        others = [gpu for gpu in others if str(torch.cuda.get_device_properties(gpu).uuid) not in busy]
    return [target.device_index, *others]


def _busy_uuids() -> set[str]:
    """Asking CUDA itself would put a context, and its memory, on a GPU that another job may need all of."""
    with suppress(OSError, subprocess.SubprocessError):  # AMD's GPUs, and some containers, have no such program
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=_QUERY_S, check=True).stdout
        rows = re.findall(r"^GPU-([^,]+), (\d+), (\S+)", listing, re.MULTILINE)
        return {uuid for uuid, mib, load in rows if int(mib) > _MOST_IDLE_MIB or (load.isdecimal() and int(load))}
    return set()
