"""The modes that a call was made in, so that another can be made in the same."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from torch_autosched.lowering.ir.target import HOST


@dataclass(frozen=True)
class Modes:
    """What a call depends on besides its arguments."""

    has_grad: bool
    is_training: bool
    autocast: tuple[tuple[str, torch.dtype], ...]  # for each type of device where it is on
    is_inference_mode: bool = False

    @staticmethod
    def now(model: Any) -> Modes:
        devices = dict.fromkeys([HOST, getattr(torch.accelerator.current_accelerator(), "type", HOST)])
        autocast = tuple((name, torch.get_autocast_dtype(name)) for name in devices if torch.is_autocast_enabled(name))
        is_training = isinstance(model, torch.nn.Module) and model.training
        return Modes(torch.is_grad_enabled(), is_training, autocast, torch.is_inference_mode_enabled())

    @contextmanager
    def entered(self, model: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if isinstance(model, torch.nn.Module) and model.training != self.is_training:
                for module in model.modules():
                    stack.callback(setattr, module, "training", module.training)
                    module.training = self.is_training
            stack.enter_context(torch.inference_mode(self.is_inference_mode))
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            yield
