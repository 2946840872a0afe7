"""Choose the config for a new key: a winner that was kept, that of a new search, or a guess."""

from __future__ import annotations

import sys
import tempfile
import time
import warnings
from collections.abc import Iterable
from contextlib import closing, suppress
from math import inf
from pathlib import Path
from typing import Any

import torch
import triton

from torch_autosched.autotuning.bench import NoRoom
from torch_autosched.autotuning.call import Call, target_of
from torch_autosched.autotuning.identity import digest, jitted_in, whole_source
from torch_autosched.autotuning.nearness import distance, history_for
from torch_autosched.autotuning.offer import FEW, Offer, described
from torch_autosched.autotuning.plan import Plan
from torch_autosched.autotuning.rig import Rig
from torch_autosched.autotuning.settings import Settings, warn
from torch_autosched.autotuning.shelf import Shelf
from torch_autosched.autotuning.telling import HARMFUL, listing, tell_of_rejections, tell_triton, why_missing
from torch_autosched.autotuning.tuning import Limits, Tried, Tuning
from torch_autosched.choices import ConfigChoice
from torch_autosched.exports.serving import MissingKernelError, MissingKernelWarning
from torch_autosched.log import LOGGER
from torch_autosched.lowering.backends.triton.gpus import gpu_of
from torch_autosched.lowering.errors import AutoschedError
from torch_autosched.lowering.versions import versions_for
from torch_autosched.process_choices import PROCESS_CHOICES
from torch_autosched.reporting.configs import config_text
from torch_autosched.search.measure.failures import is_out_of_memory
from torch_autosched.search.store.configs import ConfigTrial, ConfigWinner, KernelCase

DEFAULT_TRIALS = 48
_PATIENCE = 8  # trials without a gain, for a key that has a neighbour
_NEIGHBOURING = 3.0  # doublings of a size
_SHORTLIST = 16


class Chooser:
    def __init__(self, autotuner: Any, settings: Settings) -> None:
        self._autotuner, self._settings, self._options = autotuner, settings, settings.options
        self._target = target_of(autotuner.fn)
        self._shelf = Shelf(autotuner.base_fn.__name__, settings.options)

    def choose(self, call: Call, offer: Offer, key: tuple[Any, ...]) -> tuple[Any, bool]:
        """The config, and whether later launches should keep to it."""
        if offer.size == 1:
            return offer.first, True
        case, started = call.case(self._target), time.monotonic()
        self._autotuner.configs_timings = {}
        if winner := self._kept(case, offer):
            choice = ConfigChoice.stored(winner, "database" if self._options.kernels is None else "file")
        elif self._options.kernels is not None:
            choice = self._missed(call, case, offer)
        elif 0 in (self._options.trials, self._options.budget_s):
            choice = self._guess(call, case, offer, "there were no trials to spend")
        elif not self._target.is_emulated and torch.cuda.is_current_stream_capturing():
            warn(f"{case.label} runs untuned in this CUDA graph; launch it once before the capture")
            return offer.find(self._guess(call, case, offer, "").config), False
        else:
            choice = self._searched_if_there_is_room(call, case, offer)
        config = offer.find(choice.config)
        PROCESS_CHOICES.add_config(choice)
        said = f"{case.label} runs with {config_text(choice.config)} ({choice.source}, {choice.trials} trials)"
        LOGGER.info("%s", said)
        if self._options.verbose or (choice.trials and triton.knobs.autotuning.print):
            print(said, file=sys.stderr if self._options.verbose else sys.stdout)
        tell_triton(self._autotuner, key, config, choice, time.monotonic() - started)
        return config, True

    def shortlist(self, offer: Offer, in_use: list[Any]) -> list[Any]:
        """For a compiler that would time them all, and check none."""
        source = digest(whole_source(jitted_in(self._autotuner.fn)))

        def offered(records: Iterable[ConfigWinner | ConfigTrial]) -> list[Any]:
            here = (r for r in records if (r.case.source, r.case.target) == (source, self._target.key))
            return [config for record in here if (config := offer.find(record.config)) is not None]

        winners = [*in_use, *offered(self._shelf.winners)]
        is_pruned = self._autotuner.early_config_prune or self._autotuner.perf_model
        if self._options.kernels is not None and winners and not is_pruned:
            return list(dict.fromkeys(winners))
        harmful = offered(t for t in self._shelf.trials() if (t.error or "").startswith(HARMFUL))
        others = self._autotuner.listed or [*winners, *offer.some(_SHORTLIST)]
        kept = [config for config in [*others, *in_use] if config not in harmful or config in winners]
        return list(dict.fromkeys(kept or others))

    def _digest(self, offer: Offer) -> str:
        """A winner that was chosen without a reference has not met one."""
        settings = self._settings
        return digest(f"{offer.digest} {bool(settings.reference)} {sorted(settings.unchecked)} {settings.tolerance}")

    def _kept(self, case: KernelCase, offer: Offer) -> ConfigWinner | None:
        usable = [w for w in self._shelf.winners if w.case == case and offer.find(w.config) is not None]
        wanted = self._digest(offer)
        if self._options.kernels is not None:
            return min(usable, key=lambda winner: winner.offer != wanted, default=None)
        enough = min(self._options.trials or 0, offer.size)
        return next((winner for winner in usable if winner.offer == wanted and winner.trials >= enough), None)

    def _missed(self, call: Call, case: KernelCase, offer: Offer) -> ConfigChoice:
        reason = why_missing(case, self._shelf.winners)
        message = f"{self._options.kernels} has no config for {case.label}: {reason}"
        has_moved = any(w.case._replace(target=case.target) == case != w.case for w in self._shelf.winners)
        if self._options.strict and not has_moved:
            raise MissingKernelError(message)
        warnings.warn(
            f"{message}. It runs unmeasured, with the nearest winner if there is one",
            MissingKernelWarning,
            stacklevel=1,
        )
        return self._guess(call, case, offer, f"it is missing from the exported file: {reason}")

    def _guess(self, call: Call, case: KernelCase, offer: Offer, reason: str) -> ConfigChoice:
        """The nearest winner that fits this GPU, or else the first config that does."""
        near = [winner for winner in self._shelf.winners if distance(case, winner.case) < inf]
        found = (offer.find(winner.config) for winner in sorted(near, key=lambda winner: distance(case, winner.case)))
        configs = dict.fromkeys([*(config for config in found if config is not None), *offer.some(FEW)])
        config = next((config for config in configs if self._fits(call, config)), offer.first)
        return ConfigChoice(case, described(config), "guess", note=f"unmeasured, as {reason}")

    def _fits(self, call: Call, config: Any) -> bool:
        if self._target.is_emulated or config.pre_hook:  # it would write to the caller's tensors
            return True
        with suppress(triton.TritonError):
            launch = call.launch(config)
            compiled = call.kernel.run(*launch.args, grid=launch.grid, warmup=True, **launch.kwargs)
            return bool(compiled.metadata.shared <= gpu_of(self._target).shared_bytes)
        return False

    def _searched_if_there_is_room(self, call: Call, case: KernelCase, offer: Offer) -> ConfigChoice:
        try:
            with (
                tempfile.TemporaryDirectory(prefix="torch-autosched-") as folder,
                closing(Rig(call, self._settings, self._target, Path(folder))) as rig,
            ):
                return self._searched(rig, case, offer)
        except Exception as error:
            if not isinstance(error, NoRoom) and not is_out_of_memory(error):
                raise
        warn(f"{case.label} runs untuned, as the GPU has no room for copies of its tensors")
        return self._guess(call, case, offer, "the GPU had no room for copies of its tensors")

    def _searched(self, rig: Rig, case: KernelCase, offer: Offer) -> ConfigChoice:
        if rig.note:
            warn(f"{case.name} is tuned in this process, where a bad config could crash or hang it: {rig.note}")
        options, limits = self._options, self._limits(case, offer)
        history = history_for(case, self._shelf.trials(), options.seed)
        # The first config is the one that its author is likeliest to have tested.
        first = list(map(described, offer.every() if offer.size <= min(FEW, limits.trials) else [offer.first]))
        tuning = Tuning(rig, offer, Plan(offer.space(options.seed), history, options.seed, first), limits, self._target)
        stored: dict[int, ConfigTrial] = {}

        def keep(tried: Tried) -> None:
            failure = tuning.failure(tried)
            trial = ConfigTrial(case, described(tried.config), None if failure else tuning.time_us(tried), failure)
            if stored.get(id(tried)) != trial:
                stored[id(tried)] = trial
                self._shelf.add_trial(trial)

        tuning.search(keep)
        best = tuning.winner()
        for tried in tuning.tried:
            keep(tried)
        rejected = tuple((described(t.config), failure) for t in tuning.tried if (failure := tuning.failure(t)))
        if best is None:
            raise AutoschedError(f"no config that was tried for {case.label} works:{listing(rejected)}")
        tell_of_rejections(case, rejected, tuning.jury.is_tied, best.outcome.overrun)
        self._autotuner.configs_timings = {tried.config: [tuning.time_us(tried) / 1e3] * 3 for tried in tuning.tried}
        allowed = max(len(tuning.tried), options.trials or 0)
        config, versions = described(best.config), versions_for(self._target)
        winner = ConfigWinner(case, self._digest(offer), config, tuning.time_us(best), allowed, versions)
        self._shelf.set_winner(winner)
        edited = any(w.case._replace(source=case.source) == case != w.case for w in self._shelf.winners)
        note = rig.note and f"tuned in the process, as {rig.note}"
        note = note or ("tuned anew, as the kernel has been edited" if edited else None)
        return ConfigChoice(case, config, "search", winner, len(tuning.tried), rejected, note)

    def _limits(self, case: KernelCase, offer: Offer) -> Limits:
        options = self._options
        trials = options.trials or (DEFAULT_TRIALS if options.budget_s is None else inf)
        is_short = offer.size <= min(FEW, trials)
        others = (winner.case for winner in self._shelf.winners if winner.case.target == case.target)
        distances = [distance(case, other) for other in others]
        # With a winner for this very case, it is here because the user has asked for more.
        has_a_neighbour = 0 < min(distances, default=inf) <= _NEIGHBOURING
        patience = _PATIENCE if has_a_neighbour and not is_short else inf
        return Limits(trials, time.monotonic() + (options.budget_s or inf), patience, screens_spills=not is_short)
