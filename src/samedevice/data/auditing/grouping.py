"""Tells which files of a folder are meant to be alike: images with images, masks with masks.

Names come first: files whose paths differ only in numbers and rare words are one group. Then
content: groups that agree are joined, and a few strays join the group that they resemble.
"""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

from samedevice.data.auditing.tally import OTHER_SIZE, Tallies, Tally
from samedevice.data.auditing.traits import Family
from samedevice.data.batching.fields import FieldPath
from samedevice.data.files.listing import natural_key

_NUMBER = re.compile(r"[0-9]+")
_PART_OF_HASH = re.compile(r"[a-f]{1,3}")
_WORD = re.compile(r"[^\W\d_]+")
_MASKED_RUN = re.compile(r"[*#](?:[-_ ]?[*#])+")
_SMALL_VOCABULARY = 32
_COMMON_SHARE = 0.05
_MOST_WORDS = 10_000
_MOST_PATTERNS = 200
_STRAY_SHARE = 1 / 5


class Patterns:
    """Gives each path below `folder` its pattern, in which # is a number and * a rare word."""

    def __init__(self, folder: str, paths: Iterable[str]) -> None:
        self._start = len(folder)
        self.count = 0
        words: Counter[str] = Counter()
        first: list[str] = []
        paths = iter(paths)
        while some := list(itertools.islice(paths, 4096)):
            self.count += len(some)
            names = Counter(self._without_numbers(some))
            first += list(names)[: _MOST_WORDS - len(first)]
            for name, count in names.items():
                for word in set(_WORD.findall(name)):
                    words[word] += count
            if len(words) > _MOST_WORDS:
                words = Counter(dict(words.most_common(_MOST_WORDS // 2)))
        self._words = frozenset(
            word
            for word, count in words.items()
            if len(words) <= _SMALL_VOCABULARY
            or (count >= _COMMON_SHARE * self.count and not _PART_OF_HASH.fullmatch(word))
        )
        # Random names can make any number of patterns.
        self._are_random = len({_masked(name, self._words) for name in first}) > _MOST_PATTERNS

    def of(self, paths: list[str]) -> list[str]:
        if self._are_random:
            return [_top_folder(name) for name in self._without_numbers(paths)]
        return [_masked(name, self._words) for name in self._without_numbers(paths)]

    def _without_numbers(self, paths: list[str]) -> list[str]:
        joined = "\0".join([path[self._start :] for path in paths])  # one pass is far quicker
        return _NUMBER.sub("#", joined).split("\0")


@functools.lru_cache(maxsize=1024)
def _masked(name: str, kept: frozenset[str]) -> str:
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    stem = _WORD.sub(lambda word: word[0] if word[0] in kept else "*", stem)
    return _MASKED_RUN.sub(lambda run: "*" if "*" in run[0] else "#", stem) + suffix.lower()


def _top_folder(name: str) -> str:
    top, separator, _ = name.partition(os.sep)
    return f"{top}{separator}*" if separator else "*"


class _Look(NamedTuple):
    """What a field is usually like. `shape` is None if it has no usual one."""

    family: Family
    dtype: Any
    ndim: int | None
    shape: Any


class _Cluster(NamedTuple):
    patterns: list[str]
    tally: Tally
    looks: dict[FieldPath, _Look]
    first_count: int
    """How many files its first pattern has."""


def joined(tallies: Tallies) -> list[tuple[list[str], Tally]]:
    """The groups that remain, each with the patterns that it covers, commonest first."""
    clusters: list[_Cluster] = []
    for pattern in sorted(tallies, key=lambda name: (-tallies[name].count, natural_key(name))):
        tally = tallies[pattern]
        group = _Cluster([pattern], tally, _looks(tally), tally.count)
        _join(group, clusters, [other for other in clusters if other.looks == group.looks])
    remaining: list[_Cluster] = []
    for group in sorted(clusters, key=lambda cluster: -cluster.tally.count):
        _join(group, remaining, [other for other in remaining if _is_stray(group, other)])
    return [(cluster.patterns, cluster.tally) for cluster in remaining]


def _join(group: _Cluster, clusters: list[_Cluster], homes: list[_Cluster]) -> None:
    if homes:
        homes[0].patterns.extend(group.patterns)
        homes[0].tally.merge(group.tally)
    else:
        clusters.append(group)


def _looks(tally: Tally) -> dict[FieldPath, _Look]:
    looks = {}
    for path, field in tally.fields.items():
        if 2 * (count := field.count) > tally.count - tally.unreadable.count:
            shapes = field.by(lambda traits: traits.shape)
            shape = next(iter(shapes), None)
            is_usual = shape is not None and OTHER_SIZE not in shape
            looks[path] = _Look(
                next(iter(field.by(lambda traits: traits.family))),
                next(iter(field.by(lambda traits: traits.dtype)), None),
                None if shape is None else len(shape),
                shape
                if is_usual and shape is not None and 2 * shapes[shape].count > count
                else None,
            )
    return looks


def _is_stray(group: _Cluster, home: _Cluster) -> bool:
    count, others = group.tally.count, home.tally.count
    is_paired = 1 < count == home.first_count  # as a mask is with each of many bands
    if is_paired or not (count == 1 < others or count <= _STRAY_SHARE * others):
        return False
    is_apart = count == 1 and "#" not in group.patterns[0] and "#" in home.patterns[0]
    if is_apart and group.looks:  # as mean.npy is among numbered samples
        return False
    resembling = sum(
        path in home.looks and _resembles(look, home.looks[path])
        for path, look in group.looks.items()
    )
    return not group.looks or 2 * resembling > len(group.looks)


def _resembles(one: _Look, other: _Look) -> bool:
    same_shape = one.shape is not None and one.shape == other.shape
    return one.family is other.family and (
        same_shape or (one.dtype, one.ndim) == (other.dtype, other.ndim)
    )
