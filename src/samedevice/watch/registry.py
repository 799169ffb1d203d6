"""The program's live modules and optimizers, held weakly."""

import weakref
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samedevice.watch.history import Event, next_serial
from samedevice.watch.stack import Frame, in_forward


class Move(NamedTuple):
    event: Event
    device: torch.device


@dataclass
class OptimizerNotes:
    reference: "weakref.ref[Optimizer]"
    serial: int
    """When it was built, on the clock of events."""
    steps: int = 0
    state_version: tuple[int, int] | None = None


class Registry:
    def __init__(self) -> None:
        self._births = WeakIdKeyDictionary()
        self._moves = WeakIdKeyDictionary()
        self._resets = WeakIdKeyDictionary()
        self._optimizers: dict[int, OptimizerNotes] = {}
        self.move_count = 0
        self.default_device: Event | None = None
        # Held until the next optimizer step, which shows whether they train. One for each line.
        self.built_in_forward: dict[Frame, nn.Module] = {}

    def add_module(self, module: nn.Module, birth: Event) -> None:
        self._births[module] = birth
        if in_forward(birth.stack) and torch.is_grad_enabled() and self._optimizers:
            self.built_in_forward.setdefault(birth.stack[0], module)

    def add_older(self, model: nn.Module) -> None:
        """A model that may have been built before the watch began."""
        if model not in self._births:
            for module in model.modules():
                self._births.setdefault(module, None)

    def add_move(self, model: nn.Module, move: Move) -> None:
        self.move_count += 1
        self.add_older(model)
        for module in model.modules():
            self._moves[module] = move

    def add_reset(self, model: nn.Module, method: str) -> None:
        """`method` sets the weights of every registered layer."""
        # `apply` calls itself for each submodule.
        for module in [model] if method == "apply" else model.modules():
            self._resets[module] = method

    def reset_of(self, module: nn.Module) -> str | None:
        method: str | None = self._resets.get(module)
        return method

    def add_optimizer(self, optimizer: Optimizer) -> OptimizerNotes:
        key = id(optimizer)  # asked at every step, for which a weak dictionary is too slow
        if key not in self._optimizers:
            reference = weakref.ref(optimizer, partial(self._optimizers.pop, key))
            self._optimizers[key] = OptimizerNotes(reference, next_serial())
        return self._optimizers[key]

    def serial_of(self, optimizer: Optimizer) -> int:
        return self._optimizers[id(optimizer)].serial

    def birth_of(self, module: nn.Module) -> Event | None:
        birth: Event | None = self._births.get(module)
        return birth

    def move_of(self, module: nn.Module) -> Move | None:
        """The latest `.to()`, `.cuda()` or `.cpu()` that reached the module."""
        move: Move | None = self._moves.get(module)
        return move

    @property
    def modules(self) -> list[nn.Module]:
        return [m for ref in self._births.keyrefs() if (m := ref()) is not None]

    @property
    def models(self) -> list[nn.Module]:
        """The modules that are not registered in another, oldest first."""
        modules = self.modules
        children = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in children]

    @property
    def optimizers(self) -> list[Optimizer]:
        return [o for notes in [*self._optimizers.values()] if (o := notes.reference()) is not None]
