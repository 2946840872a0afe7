"""Which of a cluster's workers are ready."""

from __future__ import annotations

from typing import NamedTuple

from torch_autosched.lowering.ir.target import Target


class Member(NamedTuple):
    host: str
    worker: int


class Roster(NamedTuple):
    runners: dict[Member, Target]
    builders: list[Member]
    is_growing: bool  # more have been asked for
    news: list[str]  # all that has gone wrong so far
