"""Choose the config for a new key: a winner that was kept, that of a new search, or a guess."""

from __future__ import annotations

import sys
import time
import warnings
from typing import Any

import torch
import triton

from torch_autosched.autotuning.bench import NoRoom
from torch_autosched.autotuning.call import Call, target_of
from torch_autosched.autotuning.guessing import guess
from torch_autosched.autotuning.identity import digest
from torch_autosched.autotuning.offer import Offer, described
from torch_autosched.autotuning.searching import Search
from torch_autosched.autotuning.settings import Settings, warn
from torch_autosched.autotuning.shelf import Shelf
from torch_autosched.autotuning.telling import tell_triton, why_missing
from torch_autosched.choices import ConfigChoice
from torch_autosched.exports.serving import MissingKernelError, MissingKernelWarning
from torch_autosched.log import LOGGER
from torch_autosched.process_choices import PROCESS_CHOICES
from torch_autosched.reporting.configs import config_text
from torch_autosched.search.measure.failures import is_out_of_memory
from torch_autosched.search.store.configs import ConfigWinner


class Chooser:
    def __init__(self, call: Call, offer: Offer, declared: Offer, settings: Settings) -> None:
        """The `offer` is what pruning and `torch.compile` have left of the `declared` configs."""
        self._call, self._offer, self._settings, self._options = call, offer, settings, settings.options
        self._target = target_of(call.kernel)
        self._case = call.case(self._target)
        self._shelf = Shelf(self._case.name, settings.options)
        # A winner that was chosen without a reference has not met one.
        unchecked = sorted(set(settings.unchecked).intersection(call.arguments))
        self._digest = digest(f"{declared.digest} {bool(settings.reference)} {unchecked} {settings.tolerance}")

    def choose(self, key: tuple[Any, ...]) -> tuple[Any, bool]:
        """The config, and whether later launches should keep to it."""
        case, started = self._case, time.monotonic()
        self._call.autotuner.configs_timings = {}
        if winner := self._kept():
            choice = ConfigChoice.stored(winner, "database" if self._options.kernels is None else "file")
        elif self._options.kernels is not None:
            choice = self._missed()
        elif 0 in (self._options.trials, self._options.budget_s):
            choice = self._guessed("there were no trials to spend")
        elif not self._target.is_emulated and torch.cuda.is_current_stream_capturing():
            warn(f"{case.label} runs untuned in this CUDA graph; launch it once before the capture")
            return self._guess(), False
        else:
            choice = self._searched()
        config = self._offer.find(choice.config)
        PROCESS_CHOICES.add_config(choice)
        said = f"{case.label} runs with {config_text(choice.config)} ({choice.source}, {choice.trials} trials)"
        LOGGER.info("%s", said)
        if self._options.verbose or (choice.trials and triton.knobs.autotuning.print):
            print(said, file=sys.stderr if self._options.verbose else sys.stdout)
        tell_triton(self._call.autotuner, key, config, choice, time.monotonic() - started)
        return config, True

    def _kept(self) -> ConfigWinner | None:
        usable = [w for w in self._shelf.winners if w.case == self._case and self._offer.find(w.config) is not None]
        if self._options.kernels is not None:
            return min(usable, key=lambda winner: winner.offer != self._digest, default=None)
        return next((winner for winner in usable if winner.offer == self._digest and self._is_enough(winner)), None)

    def _is_enough(self, winner: ConfigWinner) -> bool:
        """Unless the user asks for more than its search had."""
        has_had_time = winner.budget_s is None or winner.budget_s >= (self._options.budget_s or 0)
        return has_had_time and winner.trials >= min(self._options.trials or 0, self._offer.size)

    def _missed(self) -> ConfigChoice:
        case, reason = self._case, why_missing(self._case, self._shelf.winners)
        message = f"{self._options.kernels} has no config for {case.label}: {reason}"
        has_moved = any(w.case._replace(target=case.target) == case != w.case for w in self._shelf.winners)
        if self._options.strict and not has_moved:
            raise MissingKernelError(message)
        outcome = "It runs unmeasured and unchecked, with the nearest winner if there is one"
        warnings.warn(f"{message}. {outcome}", MissingKernelWarning, stacklevel=1)
        return self._guessed(f"it is missing from the exported file: {reason}")

    def _guess(self) -> Any:
        return guess(self._call, self._case, self._offer, self._shelf.winners, self._target)

    def _guessed(self, reason: str) -> ConfigChoice:
        return ConfigChoice(self._case, described(self._guess()), "guess", note=f"unmeasured, as {reason}")

    def _searched(self) -> ConfigChoice:
        search = Search(self._call, self._case, self._offer, self._digest, self._settings, self._shelf, self._target)
        try:
            return search.run()
        except Exception as error:
            if not isinstance(error, NoRoom) and not is_out_of_memory(error):
                raise
        warn(f"{self._case.label} runs untuned, as the GPU has no room for copies of its tensors")
        return self._guessed("the GPU had no room for copies of its tensors")
