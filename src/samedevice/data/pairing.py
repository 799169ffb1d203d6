"""Tells which files of several fields belong to one sample, from their names."""

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence

# The words and numbers of a path that tell it from the others of its field.
Key = tuple[str | int, ...]

_PART = re.compile(r"([0-9]+)|([^\W0-9_]+)")
_SUFFIX = re.compile(r"\.[a-z]\w*(\.(gz|bz2|xz))?$")
_HELP = "help: to pair files in an order of your own, give each field a list of paths"


def pair_up(fields: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The files of each field, in the order of their partners in the first."""
    (lead, leaders), *others = fields.items()
    paired = {lead: leaders}
    lead_keys = _keys(leaders) if others else []
    for field, paths in others:
        keys = _keys(paths)
        if (order := _order(lead_keys, keys)) is None:
            raise ValueError(_complaint({lead: leaders, field: paths}, lead_keys, keys))
        paired[field] = [paths[position] for position in order]
    return paired


def _order(first: list[Key], second: list[Key]) -> Sequence[int] | None:
    if len(first) != len(second):
        return None
    if first == second:
        return range(len(first))
    if (order := _matching(first, second)) is not None or _words(first) & _words(second):
        return order
    left, right = _numbers(first, second)
    # Names with no word in common can only go by their numbers, or else by their order.
    return range(len(first)) if left == right else _matching(left, right)


def _matching(first: list[Key], second: list[Key]) -> list[int] | None:
    positions = {key: position for position, key in enumerate(second)}
    is_one_to_one = len(positions) == len(second) and positions.keys() == set(first)
    return [positions[key] for key in first] if is_one_to_one else None


def _words(keys: list[Key]) -> set[str]:
    return {part for key in keys for part in key if isinstance(part, str)}


def _keys(paths: list[str]) -> list[Key]:
    """Among their likes, image_t1_07.npy and 7_mask.npy both come to (7,)."""
    start = len(os.path.commonpath([min(paths), max(paths)]))
    stems = (_SUFFIX.sub("", path[start:].casefold()) for path in paths)
    keys = [tuple(word or int(number) for number, word in _PART.findall(stem)) for stem in stems]
    head = _shared_length(keys)
    keys = [key[head:] for key in keys]
    tail = _shared_length([key[::-1] for key in keys])
    return _varying([key[: len(key) - tail] for key in keys])


def _shared_length(keys: list[Key]) -> int:
    columns = zip(*keys, strict=False)
    return next((n for n, parts in enumerate(columns) if len({*parts}) > 1), min(map(len, keys)))


def _varying(keys: list[Key]) -> list[Key]:
    if len(set(map(len, keys))) > 1:
        return keys
    columns = [column for column in zip(*keys, strict=True) if len(set(column)) > 1]
    return [*zip(*columns, strict=True)] or [()] * len(keys)


def _numbers(first: list[Key], second: list[Key]) -> tuple[list[Key], list[Key]]:
    """The numbers alone. Those that only one field has at the end, such as a date, are left out."""
    left, right = (
        _varying([tuple(part for part in key if type(part) is int) for key in keys])
        for keys in (first, second)
    )
    depth = min(max(map(len, left)), max(map(len, right)))
    cut = [key[:depth] for key in left], [key[:depth] for key in right]
    return cut if not depth or len(set(cut[0])) == len(left) else (left, right)


def _complaint(fields: Mapping[str, list[str]], first: list[Key], second: list[Key]) -> str:
    counts = " and ".join(f"{field!r} has {len(paths):,}" for field, paths in fields.items())
    lines = [f"the files do not pair up: {counts}"]
    both = (first, second) if _words(first) & _words(second) else _numbers(first, second)
    for paths, keys, others in zip(fields.values(), both, both[::-1], strict=True):
        partners, alone = Counter(others), []
        for path, key in zip(paths, keys, strict=True):
            partners[key] -= 1
            if partners[key] < 0:
                alone.append(path)
        if alone:
            more = f" and {len(alone) - 3:,} more" * (len(alone) > 3)
            lines.append(f"without a partner: {', '.join(alone[:3])}{more}")
    return "\n".join([*lines, _HELP])
