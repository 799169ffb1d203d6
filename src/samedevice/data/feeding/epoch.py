"""One pass over a loader."""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch

from samedevice.compat.loaders import is_worker_death
from samedevice.data.feeding.delivery import Delivery, Shipment
from samedevice.data.feeding.drift import DriftWatch
from samedevice.data.feeding.feeds import Feed

Transform = Callable[[Any], Any]


class Epoch:
    """Like torch's iterator, and unlike a generator, it can go on after a bad sample."""

    def __init__(
        self, feed: Feed, delivery: Delivery, transforms: Sequence[Transform], drift: DriftWatch
    ) -> None:
        self._feed = feed
        self._delivery = delivery
        self._transforms = transforms
        self._drift = drift
        self._may_run_ahead = delivery.device.type == "cuda" and not feed.keeps_position
        self._batches: Iterator[Any] = feed.start(delivery.device)
        self._is_ours = feed.makes_own_batches(delivery.device)
        self._count = 0
        self._ahead: Shipment | Exception | None = None
        self._drew_numbers = False
        self._ended_by: str | None = None

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._feed.loader)

    def __next__(self) -> Any:
        try:
            return self._next()
        except Exception:
            raise
        except BaseException as interruption:  # a batch may have been lost on the way
            self._end(interruption, type(interruption).__name__)
            raise

    def _next(self) -> Any:
        shipment = self._take()
        batch = self._delivery.receive(shipment)
        self._drift.see(batch, self._count)
        self._count += 1
        # Drawing the next batch's random numbers before this step's would change a seeded run.
        if self._may_run_ahead and shipment.is_independent and not self._drew_numbers:
            try:
                self._ahead = self._fetch()
            except Exception as error:  # it belongs to the next batch
                self._ahead = error
        return batch if batch is None else self._transformed(batch)

    def _take(self) -> Shipment:
        if isinstance(self._ahead, Exception):
            try:
                raise self._ahead
            finally:
                self._ahead = None
        shipment, self._ahead = self._ahead, None
        return shipment or self._fetch()

    def _fetch(self) -> Shipment:
        if self._ended_by is not None:
            raise RuntimeError(f"this epoch was ended by {self._ended_by}; start another")
        before = _random_state() if self._may_run_ahead else None
        try:
            batch = next(self._batches)
        except StopIteration:
            self._batches = iter(())  # which frees the workers' shared memory
            raise
        except Exception as error:
            if is_worker_death(error):
                self._end(error, "a dead worker")
            self._feed.detach(error)
            raise
        self._drew_numbers = before is not None and before != _random_state()
        return self._delivery.send(batch, self._is_ours, will_change=bool(self._transforms))

    def _end(self, error: BaseException, cause: str) -> None:
        self._ended_by, self._ahead = cause, None
        self._feed.abandon(self._batches, error)
        self._batches = iter(())
        self._feed.detach(error)

    def _transformed(self, batch: Any) -> Any:
        for transform in self._transforms:
            try:
                batch = transform(batch)
            except StopIteration as error:
                raise RuntimeError(
                    f"the transform {_name(transform)} raised StopIteration"
                ) from error
            except Exception as error:
                given = f"a {type(batch).__name__} on {self._delivery.device}"
                error.add_note(f"in the transform {_name(transform)}, which was given {given}")
                raise
            if batch is None:
                raise TypeError(f"the transform {_name(transform)} must return the batch, not None")
        return batch


def _name(transform: Transform) -> str:
    return getattr(transform, "__name__", type(transform).__name__)


def _random_state() -> tuple[Any, ...]:
    numpy_state = np.random.get_state(legacy=False)["state"]
    of_numpy = [np.asarray(part).tolist() for part in numpy_state.values()]
    return random.getstate(), of_numpy, torch.get_rng_state().numpy().tobytes()
