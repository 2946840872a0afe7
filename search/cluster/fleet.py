"""The actors of one search, kept in step with the nodes as those come and go."""

from __future__ import annotations

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import uuid4

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from torch_autosched.lowering.errors import AutoschedError, MachineError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.cluster.host import RUNNER, Host
from torch_autosched.search.cluster.plan import Machine, Planner, Seat, suits
from torch_autosched.search.cluster.roster import Member, Roster
from torch_autosched.search.measure.workers.pool import StationLost

_LISTING_S = 1.0  # between looks at the cluster's nodes
_MOST_RESTARTS = 20


class _Node(NamedTuple):
    id: str
    name: str
    cpus: int
    gpus: int

    @property
    def only_here(self) -> NodeAffinitySchedulingStrategy:
        return NodeAffinitySchedulingStrategy(self.id, soft=False)


@dataclass
class _Actor:
    node: _Node
    seat: Seat
    restarts: int = 0
    runs: Target | None = None
    handle: Any = field(init=False)
    greeting: Any = field(init=False)  # None once it has answered

    def __post_init__(self) -> None:
        resources = {"num_cpus": self.seat.cpus, "num_gpus": int(self.seat.has_gpu)}
        options = {"max_concurrency": self.seat.cpus + 2, "scheduling_strategy": self.node.only_here}
        self.handle = _HOST.options(**resources, **options).remote(self.seat)
        self.greeting = self.handle.greet.remote()


_HOST: Any = ray.remote(Host)
_DESCRIBE: Any = ray.remote(num_cpus=0, max_retries=0)(Machine.here)


class Fleet:
    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets, self._planner = targets, Planner(targets)
        self._nodes: dict[str, _Node] = {}
        self._descriptions: dict[_Node, Any] = {}  # that have been asked for
        self._actors: dict[str, _Actor] = {}
        self._news: list[str] = []
        self._listed_at = -_LISTING_S
        self._lock = threading.Lock()

    def roster(self) -> Roster:
        with self._lock:
            self._list_nodes()
            self._seat_described_nodes()
            self._hear_greetings()
            ready = [(name, actor) for name, actor in self._actors.items() if actor.greeting is None]
            runners = {Member(name, RUNNER): actor.runs for name, actor in ready if actor.runs}
            builders = [Member(name, RUNNER + 1 + n) for name, actor in ready for n in range(actor.seat.cpus)]
            is_growing = bool(self._descriptions) or len(ready) < len(self._actors)
            return Roster(runners, builders, is_growing, list(self._news))

    def exchange(self, member: Member, request: bytes) -> bytes:
        reply = self._ask(member, "exchange", request)
        if isinstance(reply, MachineError):
            with self._lock:
                self._dismiss(member.host, str(reply))
            raise StationLost
        if isinstance(reply, AutoschedError):
            raise reply
        return reply

    def stop(self, member: Member) -> None:
        self._ask(member, "stop")

    def _ask(self, member: Member, method: str, *args: object) -> Any:
        if (actor := self._actors.get(member.host)) is None:
            raise StationLost
        try:
            return ray.get(getattr(actor.handle, method).remote(member.worker, *args))
        except RayError as error:
            with self._lock:
                self._replace(member.host, error)
            raise StationLost from None

    def _list_nodes(self) -> None:
        if time.monotonic() - self._listed_at < _LISTING_S:
            return
        self._listed_at, alive = time.monotonic(), {}
        for found in (found for found in ray.nodes() if found["Alive"]):
            counts = (int(found["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
            alive[found["NodeID"]] = _Node(found["NodeID"], f"{found['NodeName']} ({found['NodeID'][:8]})", *counts)
        for node in (node for key, node in alive.items() if key not in self._nodes and (node.cpus or node.gpus)):
            self._descriptions[node] = _DESCRIBE.options(scheduling_strategy=node.only_here).remote(self._targets)
        for node in (node for key, node in self._nodes.items() if key not in alive):
            self._news.append(f"node {node.name} was lost")
        self._actors = {name: actor for name, actor in self._actors.items() if actor.node.id in alive}
        self._nodes = alive

    def _seat_described_nodes(self) -> None:
        for node in [node for node, answer in self._descriptions.items() if _is_there(answer)]:
            try:
                obstacle = self._planner.obstacle(machine := ray.get(self._descriptions.pop(node)))
            except RayError as error:
                is_own = isinstance(error, RayTaskError)
                obstacle = f"it cannot run torch-autosched ({_cause(error)})" if is_own else "it does not answer"
            if obstacle:
                self._news.append(f"node {node.name} is not used: {obstacle}")
            for seat in () if obstacle else self._planner.seats(machine, node.cpus, node.gpus):
                self._actors[uuid4().hex] = _Actor(node, seat)

    def _hear_greetings(self) -> None:
        for name, actor in [item for item in self._actors.items() if item[1].greeting and _is_there(item[1].greeting)]:
            try:
                actor.runs, actor.greeting = ray.get(actor.greeting), None
            except RayError as error:
                self._replace(name, error)
            if actor.runs and not any(suits(actor.runs, target) for target in self._targets):
                self._dismiss(name, f"its GPU is {actor.runs.key}")
                if actor.seat.cpus:
                    self._actors[uuid4().hex] = _Actor(actor.node, Seat(actor.seat.cpus))

    def _replace(self, name: str, error: RayError) -> None:
        if (actor := self._actors.get(name)) and actor.restarts >= _MOST_RESTARTS:
            self._dismiss(name, _cause(error))
        elif actor:
            self._news.append(f"a worker on node {actor.node.name} was lost, and its trial is repeated")
            ray.kill(self._actors.pop(name).handle)
            self._actors[uuid4().hex] = _Actor(actor.node, actor.seat, actor.restarts + 1)

    def _dismiss(self, name: str, reason: str) -> None:
        if actor := self._actors.pop(name, None):
            ray.kill(actor.handle)
            self._news.append(f"a worker on node {actor.node.name} is not used: {reason}")


def _is_there(answer: Any) -> bool:
    return bool(ray.wait([answer], timeout=0)[0])


def _cause(error: RayError) -> str:
    return str(error).strip().splitlines()[-1]
