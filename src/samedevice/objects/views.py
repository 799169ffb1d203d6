"""Tensors that share memory, and how they go on sharing it elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# Views are compared in pairs, unless there are so many that marking their elements is quicker.
_MANY_VIEWS = 16


@dataclass(frozen=True)
class ViewOf:
    """Where a view lies in a contiguous base, so that it can be taken again from a moved one."""

    base: Tensor
    offset: int

    def retake(self, view: Tensor, base: Tensor) -> Tensor:
        source = base if view.requires_grad else base.detach()
        with torch.enable_grad():
            return source.as_strided(view.shape, view.stride(), _start(base) + self.offset)


def find_bases(views: Iterable[Tensor], others: Iterable[Tensor]) -> dict[int, ViewOf]:
    """By id, those of `views` that lie within one of `others`, or else within one of their own."""
    views = sorted((view for view in views if _memory(view)), key=Tensor.numel, reverse=True)
    bases = _by_memory(base for base in others if _memory(base) and base.is_contiguous())
    found = {}
    for view in views:
        candidates = bases[_memory(view)]
        for base in candidates:
            if _start(base) <= _start(view) and _end(view) <= _end(base):
                found[id(view)] = ViewOf(base, _start(view) - _start(base))
                break
        else:
            if view.is_contiguous():
                candidates.append(view)
    return found


def overlapping_groups(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """The groups of two or more tensors without grad that have elements in common."""
    for memory, views in _by_memory(t for t in tensors if not t.requires_grad).items():
        if memory and len(views) > 1 and not (len(views) > _MANY_VIEWS and _are_disjoint(views)):
            yield from (group for group in _connect(views) if len(group) > 1)


def convert_together(group: list[Tensor], convert: Callable[[Tensor], Tensor]) -> list[Tensor]:
    """Convert the stretch of memory that the group covers, and view it as each member did."""
    start, end = min(map(_start, group)), max(map(_end, group))
    stretch = group[0].as_strided((end - start,), (1,), start)
    converted = convert(stretch)
    if converted is stretch:
        return group
    return [converted.as_strided(t.shape, t.stride(), _start(t) - start) for t in group]


def _memory(tensor: Tensor) -> Hashable:
    """What views of one storage and dtype have in common; None if strides do not tell it all."""
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided:
        return None
    if tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg():
        return None
    try:
        storage = tensor.untyped_storage()
        address = storage.data_ptr()
    except RuntimeError:  # no storage, as under `vmap`
        return None
    if not address or not tensor.numel():
        return None
    return tensor.device, address, storage.nbytes(), tensor.dtype


def _by_memory(tensors: Iterable[Tensor]) -> defaultdict[Hashable, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[_memory(tensor)].append(tensor)
    return groups


def _start(view: Tensor) -> int:
    return int(view.storage_offset())


def _end(view: Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return _start(view) + reach + 1


def _connect(views: list[Tensor]) -> Iterable[list[Tensor]]:
    """Sweep over the storage, and join each view's group with those of the views it meets."""
    group_of = {id(view): [view] for view in views}
    open_views: list[tuple[Tensor, int, Any]] = []
    for view in sorted(views, key=_start):
        start, footprint = _start(view), _footprint(view)
        open_views = [entry for entry in open_views if entry[1] > start]
        for other, _, other_footprint in open_views:
            ours, theirs = group_of[id(view)], group_of[id(other)]
            if ours is not theirs and _intersect(footprint, other_footprint):
                theirs += ours
                group_of.update(dict.fromkeys(map(id, ours), theirs))
        open_views.append((view, _end(view), footprint))
    return {id(group): group for group in group_of.values()}.values()


def _footprint(view: Tensor) -> Any:
    """A byte array at made-up addresses, one per element. NumPy compares it without reading."""
    interface = {
        "data": (_start(view) + 1, True),
        "shape": tuple(view.shape),
        "strides": view.stride(),
        "typestr": "|u1",
        "version": 3,
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def _intersect(one: Any, other: Any) -> bool:
    # Two columns of a matrix cover the same stretch but share nothing. Should the exact answer
    # take too long, NumPy says yes, and sharing is never wrong.
    return bool(np.may_share_memory(one, other, max_work=10_000))  # type: ignore[arg-type]


def _are_disjoint(views: list[Tensor]) -> bool:
    first = min(map(_start, views))
    taken = np.zeros(max(map(_end, views)) - first, dtype=bool)
    for view in views:
        marks = np.lib.stride_tricks.as_strided(
            taken[_start(view) - first :], tuple(view.shape), view.stride()
        )
        if marks.any():
            return False
        marks[...] = True
    return True
