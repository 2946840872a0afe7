"""Whether a tuned model or graph is faster than its original: by a race, or as an earlier race found."""

from __future__ import annotations

import hashlib
import json
import time
import warnings
from collections.abc import Callable, Sequence
from functools import partial

from torch_autosched.choices import ON_CUDA_GRAPHS, Choices
from torch_autosched.comparing.race import Entrant, race
from torch_autosched.faults import brief
from torch_autosched.log import LOGGER
from torch_autosched.lowering.errors import AutoschedError, surviving
from torch_autosched.options import Options
from torch_autosched.search.measure.workers.turns import timing_turn_within
from torch_autosched.search.ranks import has_peers
from torch_autosched.search.store.records import Verdict
from torch_autosched.search.tuning.scheduler import Budget
from torch_autosched.session.graphs import Compiled, Extractor
from torch_autosched.session.kernels import Kernels
from torch_autosched.session.routing import Router

_LONGEST_WAIT_S = 60.0  # for other processes to stop timing

Entrants = tuple[Entrant, Entrant] | str  # the original and the tuned one, or the reason why they cannot race


class Referee:
    def __init__(
        self, options: Options, router: Router, extractor: Extractor, kernels: Kernels, choices: Choices
    ) -> None:
        self._options, self._router, self._extractor = options, router, extractor
        self._kernels, self._choices = kernels, choices

    @property
    def may_keep_original(self) -> bool:
        target = self._extractor.main_target
        must_run = any(result.is_pinned for result in self._kernels.results.values())
        return self._options.library and not must_run and not (target and target.is_emulated)

    @property
    def may_race(self) -> bool:
        """Ranks would call the model different numbers of times, and any collective in it would wait for ever."""
        return self.may_keep_original and not has_peers()

    def wants_a_race(self, graphs: Sequence[Compiled]) -> bool:
        may_replay = self._options.cuda_graphs is None and any(not g.setting.target.is_on_host for g in graphs)
        return self.may_race or (may_replay and not has_peers())

    def verdict(self, graphs: Sequence[Compiled], entrants: Entrants | None, budget: Budget) -> Verdict | None:
        """From a race if there are `entrants`, which the `budget` pays for. Failing that, the stored one."""
        self._decide_on_replays(graphs, entrants, budget)
        if not self.may_keep_original or not graphs:
            return None
        if entrants and (not self.may_race or isinstance(entrants, str)):
            self._note_untimed(str(entrants) if self.may_race else "other ranks would wait for ever in a collective")
            entrants = None
        return self._settled(self.key(graphs), entrants if isinstance(entrants, tuple) else None, budget)

    def _decide_on_replays(self, graphs: Sequence[Compiled], entrants: Entrants | None, budget: Budget) -> None:
        """Unless the user has said, CUDA graphs are used if the tuned model is faster with them than without."""
        replayers = [graph.replayer for graph in graphs if graph.replayer]
        if self._options.cuda_graphs is not None or not replayers:
            return

        def switched(tuned: Entrant, is_on: bool) -> Callable[[], object]:
            for replayer in replayers:
                replayer.switch(is_on)
            return tuned()

        rivals = None
        if isinstance(entrants, tuple) and not has_peers():
            rivals = partial(switched, entrants[1], False), partial(switched, entrants[1], True)
        verdict = self._settled(ON_CUDA_GRAPHS + self.key(graphs), rivals, budget)
        for replayer in replayers:
            replayer.release()  # the race's were for copies of the caches
            replayer.switch(verdict is not None and not verdict.keeps_original)

    def _settled(self, key: str, entrants: tuple[Entrant, Entrant] | None, budget: Budget) -> Verdict | None:
        server, verdict = self._kernels.server, None
        with surviving("the comparison with the original is not stored"):
            if entrants and (verdict := self._race(entrants, budget)):
                self._kernels.database.set_verdict(key, verdict)
            else:
                verdict = server.export.verdicts.get(key) if server else self._kernels.database.verdict(key)
        if verdict:
            self._choices.verdicts.append((key, verdict))
            rivals = ("without CUDA graphs", "with them") if key.startswith(ON_CUDA_GRAPHS) else ("original", "tuned")
            winner = rivals[not verdict.keeps_original]
            LOGGER.info(
                "%s %.0f us, %s %.0f us: %s", rivals[0], verdict.original_us, rivals[1], verdict.tuned_us, winner
            )
        return verdict

    def key(self, graphs: Sequence[Compiled], with_calls: bool = True) -> str:
        """Equal for models with the same work, in the same graphs. Files store it."""
        work = [
            (
                graph.calls if with_calls else None,
                [site.task.identity for site in graph.extraction.sites],
                [fallback.op for fallback in graph.extraction.fallbacks],
            )
            for graph in graphs
        ]
        return hashlib.sha256(json.dumps([work, bool(self._options.cuda_graphs)]).encode()).hexdigest()[:32]

    def _race(self, entrants: tuple[Entrant, Entrant], budget: Budget) -> Verdict | None:
        start, known, (original, tuned) = time.monotonic(), len(self._router.graphs), entrants

        def unchanged() -> Callable[[], object]:
            if len(self._router.graphs) > known:
                raise AutoschedError("each call of it compiles anew")
            return tuned()

        try:
            with timing_turn_within(_LONGEST_WAIT_S, self._extractor.gpus):
                return race(original, unchanged, budget.seconds)
        except Exception as error:
            warnings.warn(f"the tuned model could not be timed against the original: {error}", stacklevel=1)
            self._note_untimed(f"that raised {brief(error)}")
            return None
        finally:
            budget.spend(time.monotonic() - start, 0)

    def _note_untimed(self, reason: str) -> None:
        self._choices.note(f"The tuned code was not timed against the original, as {reason}")
