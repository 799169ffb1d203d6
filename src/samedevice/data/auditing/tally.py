"""Counts what samples are like, in memory that does not grow with their number."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from samedevice.data.auditing.extents import Extent
from samedevice.data.auditing.traits import DeviceOf, Shape, Traits, examine
from samedevice.data.batching.fields import FieldPath

MOST_LISTED = 1000
MOST_FIELDS = 5000
DEEPEST = 16
_MOST_VARIANTS = 200
# Stand in for the sizes and the keys of a field that has had too many different ones.
OTHER_SIZE = -1
OTHER_KEYS = frozenset(["..."])

T = TypeVar("T", bound=Hashable)


class Place(NamedTuple):
    """A sample of a dataset."""

    position: int
    opened: tuple[str, ...] = ()


# A sample or a file, and what there is to say about this one.
Entry = tuple[Place | str, str]


@dataclass(slots=True)
class Cases:
    """How many samples have something in common, and the first of them."""

    count: int = 0
    listed: list[Entry] = field(default_factory=list)

    def add(self, samples: Sequence[Place | str], detail: str = "") -> None:
        self.count += len(samples)
        self.listed += [(sample, detail) for sample in samples[: MOST_LISTED - len(self.listed)]]

    def merge(self, other: "Cases") -> None:
        self.count += other.count
        self.listed += other.listed[: MOST_LISTED - len(self.listed)]


class FieldTally:
    def __init__(self) -> None:
        self.variants: dict[Traits, Cases] = {}
        self.extents: dict[torch.dtype, Extent] = defaultdict(Extent)
        self.nan, self.inf = Cases(), Cases()
        # By the number of dimensions, the least and the greatest of the sizes that were let go.
        self._bounds: dict[int, list[Shape]] = {}

    @property
    def count(self) -> int:
        return sum(cases.count for cases in self.variants.values())

    def cases(self, traits: Traits) -> Cases:
        if traits not in self.variants and len(self.variants) >= _MOST_VARIANTS:
            if traits.shape and OTHER_SIZE not in traits.shape:
                self._bound([traits.shape])
            shape = traits.shape and (OTHER_SIZE,) * len(traits.shape)
            traits = traits._replace(shape=shape, keys=traits.keys and OTHER_KEYS)
        return self.variants.get(traits) or self.variants.setdefault(traits, Cases())

    def by(self, trait: Callable[[Traits], T | None]) -> dict[T, Cases]:
        """The samples by one of their traits, commonest first, without those that lack it."""
        found: dict[T, Cases] = defaultdict(Cases)
        for traits, cases in self.variants.items():
            if (value := trait(traits)) is not None:
                found[value].merge(cases)
        return dict(sorted(found.items(), key=lambda item: (-item[1].count, str(item[0]))))

    def bounds(self, ndim: int) -> list[Shape]:
        """The least and the greatest size of each dimension."""
        shapes = [t.shape for t in self.variants if t.shape is not None and len(t.shape) == ndim]
        return _bounds([s for s in shapes if OTHER_SIZE not in s] + self._bounds.get(ndim, []))

    def merge(self, other: "FieldTally") -> None:
        for traits, cases in other.variants.items():
            self.cases(traits).merge(cases)
        for dtype, extent in other.extents.items():
            self.extents[dtype].merge(extent)
        for shapes in other._bounds.values():
            self._bound(shapes)
        self.nan.merge(other.nan)
        self.inf.merge(other.inf)

    def _bound(self, shapes: list[Shape]) -> None:
        ndim = len(shapes[0])
        self._bounds[ndim] = _bounds(shapes + self._bounds.get(ndim, []))


class Tally:
    def __init__(self) -> None:
        self.count = 0
        self.fields: dict[FieldPath, FieldTally] = {}
        self.unreadable = Cases()
        self.has_more_fields = False

    def add(
        self,
        value: Any,
        samples: Sequence[Place | str],
        device_of: DeviceOf,
        has_values: bool = True,
    ) -> None:
        """Count one value for each of `samples`."""
        self.count += len(samples)
        waiting: list[tuple[FieldPath, Any]] = [((), value)]
        while waiting:
            path, value = waiting.pop()
            if (tally := self._field(path)) is None:
                continue
            traits, values, parts = examine(value, device_of, not path)
            tally.cases(traits).add(samples)
            if has_values and values is not None and traits.dtype is not None:
                nans, infinities = tally.extents[traits.dtype].take(values)
                if nans:
                    tally.nan.add(samples, f"{nans:,} NaN")
                if infinities:
                    tally.inf.add(samples, f"{infinities:,} inf")
            if parts:
                waiting += reversed([((*path, _plain(key)), part) for key, part in parts])

    def add_unreadable(self, sample: Place | str, reason: str) -> None:
        self.count += 1
        self.unreadable.add([sample], reason)

    def merge(self, other: "Tally") -> None:
        self.count += other.count
        self.unreadable.merge(other.unreadable)
        self.has_more_fields |= other.has_more_fields
        for path, theirs in other.fields.items():
            if (ours := self._field(path)) is not None:
                ours.merge(theirs)

    def _field(self, path: FieldPath) -> FieldTally | None:
        if path not in self.fields:
            if len(self.fields) >= MOST_FIELDS or len(path) > DEEPEST:
                self.has_more_fields = True
                return None
            self.fields[path] = FieldTally()
        return self.fields[path]


# By the name of their group.
Tallies = dict[str, Tally]


def merged(parts: Iterable[Tallies]) -> Tallies:
    whole: Tallies = defaultdict(Tally)
    for part in parts:
        for group, tally in part.items():
            whole[group].merge(tally)
    return whole


def _plain(key: Hashable) -> Hashable:
    """A key that any process can unpickle, under the name that `Collate` knows it by."""
    return key if type(key) in (str, int) else str(key)


def _bounds(shapes: list[Shape]) -> list[Shape]:
    return [tuple(map(pick, zip(*shapes, strict=True))) for pick in (min, max)]
