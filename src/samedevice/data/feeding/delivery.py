"""Takes one batch to the device."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samedevice.data.batching.memory import is_plain
from samedevice.data.feeding.side_stream import SideStream, Upload
from samedevice.objects.move import is_movable, move
from samedevice.objects.nest import Nest
from samedevice.objects.walk import is_a, walk


class Shipment(NamedTuple):
    batch: Any
    upload: Upload | None
    is_independent: bool
    """Whether an upload is under way, and nothing that the loader does next can change it."""


class Delivery:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._is_host = device.type == "cpu"
        self._side = SideStream(device) if device.type == "cuda" else None

    def send(self, batch: Any, is_ours: bool, will_change: bool) -> Shipment:
        """`is_ours` says that nobody else can write to the batch's host memory."""
        if will_change and not (is_ours and self._is_host):
            batch = self._without_aliases(batch)
        if self._side is None:
            is_there = is_ours and self._is_host and _is_on_host(batch)
            return Shipment(batch if is_there else move(batch, self.device), None, False)
        nest = Nest(batch, _is_leaf, is_batch=True)
        plain = [leaf for leaf in nest.leaves if is_plain(leaf)]
        # An object's own `to` may allocate what we cannot see, so it runs on the current stream.
        others = [leaf for leaf in nest.leaves if not is_plain(leaf)]
        moved = move(others, self.device, non_blocking=is_ours or not _holds_pinned(others))
        upload = self._side.start(plain, is_ours) if plain else None
        new = zip(map(id, plain + others), (upload.tensors if upload else []) + moved, strict=True)
        is_independent = upload is not None and (is_ours or not others)
        return Shipment(nest.copy(dict(new)), upload, is_independent)

    def receive(self, shipment: Shipment) -> Any:
        if self._side is not None and shipment.upload is not None:
            self._side.hand_over(shipment.upload)
        return shipment.batch

    def _without_aliases(self, batch: Any) -> Any:
        """Copies what the move will not, since it may be the dataset's own."""
        nest = Nest(batch, lambda part: is_a(part, (Tensor, np.ndarray)), is_batch=True)
        copies = {}
        for leaf in nest.leaves:
            if is_a(leaf, np.ndarray):
                copies[id(leaf)] = leaf.copy("K")
            elif leaf.device.type == self.device.type:
                copies[id(leaf)] = leaf.clone()
        return nest.copy_for_writing(copies)


def _is_on_host(batch: Any) -> bool:
    """Spares `move` for the commonest batches."""
    fields = batch.values() if type(batch) is dict else batch if type(batch) is list else [batch]
    return all(type(field) is Tensor and field.is_cpu for field in fields)


def _holds_pinned(value: Any) -> bool:
    return any(is_a(node.value, Tensor) and node.value.is_pinned() for node in walk(value))


def _is_leaf(value: Any) -> bool:
    return is_movable(value) or is_a(value, np.ndarray)
