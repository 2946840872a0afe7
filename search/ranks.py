"""Whether this process is one of several ranks of a distributed job."""

from __future__ import annotations

import torch.distributed as dist


def has_peers() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
