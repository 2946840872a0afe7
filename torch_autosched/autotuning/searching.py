"""Set up one key's search from what is on the shelf, and put its trials and its winner there."""

from __future__ import annotations

import tempfile
import time
from contextlib import closing
from dataclasses import dataclass
from math import inf
from pathlib import Path

from torch_autosched.autotuning.call import Call
from torch_autosched.autotuning.nearness import distance, history_for
from torch_autosched.autotuning.offer import FEW, Offer, described
from torch_autosched.autotuning.plan import Plan
from torch_autosched.autotuning.rig import Rig
from torch_autosched.autotuning.settings import Settings, warn
from torch_autosched.autotuning.shelf import Shelf
from torch_autosched.autotuning.telling import (
    HARMFUL,
    Rejections,
    listing,
    tell_of_rejections,
)
from torch_autosched.autotuning.tuning import Limits, Tried, Tuning
from torch_autosched.choices import ConfigChoice
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.ir.target import Target
from torch_autosched.lowering.versions import versions_for
from torch_autosched.search.store.configs import ConfigTrial, ConfigWinner, KernelCase

_DEFAULT_TRIALS = 48
_PATIENCE = 8  # trials without a gain, for a key that has a neighbour
_NEIGHBOURING = 3.0  # doublings of a size


@dataclass
class Search:
    call: Call
    case: KernelCase
    offer: Offer
    offer_digest: str
    settings: Settings
    shelf: Shelf
    target: Target

    def run(self) -> ConfigChoice:
        with (
            tempfile.TemporaryDirectory(prefix="torch-autosched-") as folder,
            closing(Rig(self.call, self.settings, self.target, Path(folder))) as rig,
        ):
            if rig.note:
                warn(f"{self.case.name} is tuned in this process, which a bad config could crash or hang: {rig.note}")
            limits = self._limits()
            tuning = Tuning(rig, self.offer, self._plan(limits), limits, self.target)
            best = self._best_of(tuning)
        rejected = tuple((described(t.config), failure) for t in tuning.tried if (failure := tuning.failure(t)))
        if best is None:
            raise self._failure(rejected) from self._compilers_error(tuning.tried[0])
        tell_of_rejections(self.case, rejected, tuning.jury.is_tied, best.outcome.overrun)
        self.call.autotuner.configs_timings = {t.config: [tuning.time_us(t) / 1e3] * 3 for t in tuning.tried}
        if not (best.outcome.written or self.settings.unchecked or rig.note or self.settings.in_process):
            first = min((t for t in tuning.tried if not tuning.failure(t)), key=lambda t: t.config != self.offer.first)
            note = "not kept, as its first launch changed no tensor and so could not be checked"
            return ConfigChoice(self.case, described(first.config), "guess", None, len(tuning.tried), rejected, note)
        winner = ConfigWinner(
            self.case,
            self.offer_digest,
            described(best.config),
            tuning.time_us(best),
            trials=max(len(tuning.tried), self.settings.options.trials or 0),
            budget_s=self.settings.options.budget_s if tuning.ran_out_of_time else None,
            harmful=[config for config, reason in rejected if reason.startswith(HARMFUL)],
            versions=versions_for(self.target),
        )
        self.shelf.set_winner(winner)
        return ConfigChoice(self.case, winner.config, "search", winner, len(tuning.tried), rejected, self._note(rig))

    def _limits(self) -> Limits:
        options = self.settings.options
        trials = options.trials or (_DEFAULT_TRIALS if options.budget_s is None else inf)
        is_short = self.offer.size <= min(FEW, trials)
        others = (winner.case for winner in self.shelf.winners if winner.case.target == self.case.target)
        distances = [distance(self.case, other) for other in others]
        # With a winner for this very case, the user has asked for more.
        has_a_neighbour = 0 < min(distances, default=inf) <= _NEIGHBOURING
        patience = _PATIENCE if has_a_neighbour and not is_short else inf
        return Limits(trials, time.monotonic() + (options.budget_s or inf), patience, screens_spills=not is_short)

    def _plan(self, limits: Limits) -> Plan:
        """The first config is always tried, as its author is likeliest to have tested that."""
        offer, seed = self.offer, self.settings.options.seed
        first = offer.every() if offer.size <= min(FEW, limits.trials) else [offer.first]
        history = history_for(self.case, self.shelf.trials(), seed)
        return Plan(offer.space(seed), history, seed, list(map(described, first)))

    def _best_of(self, tuning: Tuning) -> Tried | None:
        stored: dict[int, ConfigTrial] = {}

        def keep(tried: Tried) -> None:
            failure = tuning.failure(tried)
            trial = ConfigTrial(self.case, described(tried.config), None if failure else tuning.time_us(tried), failure)
            if stored.get(id(tried)) != trial:
                stored[id(tried)] = trial
                self.shelf.add_trial(trial)

        tuning.search(keep)
        best = tuning.winner()
        for tried in tuning.tried:  # the vote and the finals may have changed it
            keep(tried)
        return best

    def _failure(self, rejected: Rejections) -> AutoschedError:
        hint = "\nIf they differ from it only by rounding, raise the option tolerance"
        blames_reference = any("reference" in reason for _, reason in rejected)
        causes = listing(rejected) + hint * blames_reference
        return AutoschedError(f"no config that was tried for {self.case.label} works:{causes}")

    def _compilers_error(self, tried: Tried) -> Exception | None:
        """Triton's own, which points into the source."""
        try:
            if (tried.outcome.error or "").startswith("build failed") and "Error: " in str(tried.outcome.error):
                self.call.compiled(tried.config)
        except Exception as error:
            return error
        return None

    def _note(self, rig: Rig) -> str | None:
        if rig.note:
            return f"tuned in the process, as {rig.note}"
        earlier = (winner.case for winner in self.shelf.winners)
        is_edited = any(case._replace(source=self.case.source) == self.case != case for case in earlier)
        return "tuned anew, as the kernel has been edited" if is_edited else None
