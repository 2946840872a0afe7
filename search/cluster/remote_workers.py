"""The builder and the runner that use a cluster's workers."""

from __future__ import annotations

import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch_autosched.lowering.backends.interface import backend_of
from torch_autosched.lowering.build import binaries, compile_to_cache, for_any_builder, install, is_cached
from torch_autosched.lowering.codegen.lowered import Lowered, Resources
from torch_autosched.lowering.errors import CompileError, MachineError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.search.cluster.gateway import Gateway
from torch_autosched.search.cluster.plan import suits
from torch_autosched.search.cluster.roster import Member, Roster
from torch_autosched.search.cluster.shipping import compile_and_return, install_and_call
from torch_autosched.search.measure import builder, runner
from torch_autosched.search.measure.results import Workers
from torch_autosched.search.measure.workers.pool import Station, StationLost, call
from torch_autosched.search.measure.workers.waiting import TICK_S, require_time
from torch_autosched.search.task import Task

_LONGEST_WAIT_S = 120  # for actors that Ray has not placed yet


class _RemoteWorker:
    def __init__(self, gateway: Gateway, member: Member) -> None:
        self._gateway, self._member = gateway, member
        self.in_use = threading.Lock()

    def exchange(self, request: bytes) -> bytes:
        return self._gateway.ask("exchange", self._member, request)

    def stop(self) -> None:
        with suppress(StationLost):
            self._gateway.ask("stop", self._member)


class Cluster:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._workers: dict[Member, _RemoteWorker] = {}
        self._told: set[str] = set()

    def builders(self) -> list[Station]:
        return self._stations(self._waiting_for("builder", lambda roster: roster.builders))

    def runners(self, target: Target) -> list[Station]:
        return self._stations(member for member, _ in self.offers(target))

    def offers(self, target: Target) -> list[tuple[Member, Target]]:
        threads = backend_of(target).host_threads(target)
        cores = f", which needs a node with that processor and {threads} CPUs" if target.is_on_host else ""
        return self._waiting_for(
            f"runner for {target.key}{cores}", lambda roster: [o for o in roster.runners.items() if suits(o[1], target)]
        )

    def _stations(self, members: Iterable[Member]) -> list[Station]:
        return [self._workers.setdefault(member, _RemoteWorker(self._gateway, member)) for member in members]

    def _waiting_for(self, wanted: str, pick: Callable[[Roster], list[Any]]) -> list[Any]:
        deadline = time.monotonic() + _LONGEST_WAIT_S
        while True:
            roster = Roster({}, [], True, [])
            with suppress(StationLost):
                roster = self._gateway.ask("roster")
            if found := pick(roster):
                for news in (news for news in roster.news if news not in self._told):
                    self._told.add(news)
                    warnings.warn(f"Ray: {news}", stacklevel=1)
                return found
            if not roster.is_growing or time.monotonic() > deadline:
                busy = [f"none became free in {_LONGEST_WAIT_S} s"] * roster.is_growing
                lack = f"the Ray cluster at {self._gateway.address} has no {wanted}"
                raise MachineError("; ".join([lack, *busy, *list(dict.fromkeys(roster.news))[-3:]]))
            require_time()
            time.sleep(TICK_S)


class RayBuilder(builder.PooledBuilder):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(builder.TIMEOUT_S)
        self._cluster = cluster

    def _width(self) -> int:
        return len(self._cluster.builders())

    def _compile(self, kernel: Lowered) -> list[Resources]:
        with suppress(CompileError):  # a builder will report it
            if is_cached(kernel):
                return compile_to_cache(kernel)
        resources, contents = call(self._cluster.builders, compile_and_return, for_any_builder(kernel), self.timeout_s)
        install(kernel, contents)
        return resources


class RayRunner(runner.PooledRunner):
    def __init__(self, cluster: Cluster) -> None:
        super().__init__(runner.TIMEOUT_S)
        self._cluster = cluster

    def on_its_hardware(self, task: Task) -> Task:
        """A task for a GPU that the driver lacks becomes one for the cluster's."""
        offered = self._cluster.offers(task.target)[0][1]
        return task if offered.key == task.target.key else replace(task, target=offered)

    def _stations(self, target: Target) -> Sequence[Station]:
        return self._cluster.runners(target)

    def _with_binaries(self, function: Callable[..., Any], kernels: runner.Kernels) -> Callable[..., Any]:
        shipment = [(kernel, binaries(kernel)) for kernel in kernels if kernel and is_cached(kernel)]
        return partial(install_and_call, shipment, function)


@contextmanager
def ray_workers(address: str, targets: Iterable[Target]) -> Iterator[Workers]:
    """Raises at once if the cluster cannot measure for one of the targets."""
    distinct = list({target.key: target for target in targets}.values())
    with closing(Gateway(address, distinct)) as gateway:
        cluster = Cluster(gateway)
        for target in distinct:
            cluster.offers(target)
        yield Workers(RayBuilder(cluster), RayRunner(cluster))
