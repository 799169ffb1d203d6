"""Finds the model or optimizer that holds a stray tensor, or the one that it was made from."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from samedevice.compat.tensors import holder_of
from samedevice.objects.hidden import Hidden, hidden_members
from samedevice.objects.walk import is_a, walk
from samedevice.watch.history import history_of
from samedevice.watch.registry import Registry


@dataclass(frozen=True)
class InHidden:
    model: nn.Module
    hidden: Hidden
    tensor: Tensor


@dataclass(frozen=True)
class InLayer:
    lineage: list[nn.Module]
    """From the model down to the layer that has registered the tensor."""
    tensor: Tensor


@dataclass(frozen=True)
class InOptimizer:
    optimizer: Optimizer
    parameter: Tensor


def tensors_of(value: nn.Module | Tensor) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else [*value.parameters(), *value.buffers()]


def lineages(model: nn.Module) -> Iterator[list[nn.Module]]:
    pending, seen = [[model]], {id(model)}
    while pending:
        yield (lineage := pending.pop())
        fresh = [child for child in lineage[-1].children() if id(child) not in seen]
        seen.update(map(id, fresh))
        pending += ([*lineage, child] for child in reversed(fresh))


def find_owner(culprit: Tensor, registry: Registry) -> InHidden | InLayer | InOptimizer | None:
    history = history_of(culprit)
    events = (history.placed, history.placed.root) if history else ()

    def is_itself(tensor: Tensor) -> bool:
        return holder_of(tensor) is holder_of(culprit)

    def is_ancestor(tensor: Tensor) -> bool:
        own = history_of(tensor)
        return own is not None and own.placed in events and tensor.device == culprit.device

    models = registry.models
    hidden = [(model, member) for model in models for member in hidden_members(model)]
    for matches in (is_itself, is_ancestor):
        owners = chain(
            (InHidden(m, h, t) for m, h in hidden for t in tensors_of(h.value) if matches(t)),
            _in_layers(models, matches),
            _in_optimizers(registry.optimizers, matches),
        )
        if (owner := next(owners, None)) is not None:
            return owner  # type: ignore[return-value]
    return None


def _in_layers(models: list[nn.Module], matches: Callable[[Tensor], bool]) -> Iterator[InLayer]:
    for lineage in chain.from_iterable(map(lineages, models)):
        own = chain(lineage[-1].parameters(recurse=False), lineage[-1].buffers(recurse=False))
        yield from (InLayer(lineage, tensor) for tensor in own if matches(tensor))


def _in_optimizers(
    optimizers: list[Optimizer], matches: Callable[[Any], bool]
) -> Iterator[InOptimizer]:
    for optimizer in optimizers:
        for parameter, state in getattr(optimizer, "state", {}).items():
            values = (node.value for node in walk(state) if is_a(node.value, Tensor))
            if isinstance(parameter, Tensor) and any(map(matches, values)):
                yield InOptimizer(optimizer, parameter)
