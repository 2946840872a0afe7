"""The processor that this process runs on."""

from __future__ import annotations

import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True)
class Processor:
    name: str
    features: str


@cache
def processor() -> Processor:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    fields = {key.strip(): value.strip() for key, _, value in lines}
    return Processor(fields.get("model name", platform.machine()), fields.get("flags") or fields.get("Features", ""))
