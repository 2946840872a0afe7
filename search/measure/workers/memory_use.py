"""What Linux says of a process and of the memory that is left."""

from __future__ import annotations

import mmap
import re
from contextlib import suppress
from pathlib import Path

# For each version of cgroups: the folder, the file with the limit, and the count that leaves out the page cache.
_CONTAINER = (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss"))


def resident_bytes(pid: int) -> int:
    """Of a process and all that it started."""
    with suppress(OSError):  # it has just ended
        own = int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        children = Path(f"/proc/{pid}/task/{pid}/children")
        return own + sum(resident_bytes(int(n)) for n in (children.read_text().split() if children.exists() else ()))
    return 0


def is_stopped(pid: int) -> bool:
    """As by SIGSTOP."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T"
    return False


def available_bytes() -> int:
    """On the machine, or in the container if that has less."""
    room = [_field(Path("/proc/meminfo"), "MemAvailable:") << 10]
    for folder, limit, used in _CONTAINER:
        with suppress(OSError, ValueError):  # no such version, or no limit
            group = Path("/sys/fs/cgroup", folder)
            room.append(int((group / limit).read_text()) - _field(group / "memory.stat", used))
    return min(room)


def _field(file: Path, name: str) -> int:
    (value,) = re.findall(rf"^{name} +(\d+)", file.read_text(), re.MULTILINE)
    return int(value)
