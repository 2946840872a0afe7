"""Post-processors: last steps on a replayed schedule, and cheap reasons not to compile it."""

from __future__ import annotations

from torch_autosched.lowering.schedule.schedule import Schedule
from torch_autosched.search.rules.protocols import Postproc
from torch_autosched.search.targets.registry import tuner_for


class _TargetsPostprocs:
    """Stands for those that the task's target has."""

    def apply(self, sch: Schedule) -> bool:
        return all(postproc.apply(sch) for postproc in tuner_for(sch.state.target).postprocs)


def default_postprocs() -> list[Postproc]:
    return [_TargetsPostprocs()]
