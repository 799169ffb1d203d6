"""Finds the partner of each file by name."""

import warnings
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from samedevice.data.pairing.names import Column, Names, rows

# For each file of two fields, what its partner must have too.
Marks = tuple[Sequence[Hashable], Sequence[Hashable]]

_HELP = "help: to pair files in an order of your own, give each field a list of paths"


def pair_up(fields: Mapping[str, list[str]]) -> dict[str, list[str]]:
    """The files of each field, in the order of their partners in the first."""
    if len(fields) < 2:
        return dict(fields)
    (lead, leaders), *others = fields.items()
    first, paired = Names(leaders), {lead: leaders}
    for field, paths in others:
        ways = _ways(first, Names(paths))
        orders = [*dict.fromkeys(filter(None, map(_order, ways)))]
        if not orders:
            raise ValueError(_complaint({lead: leaders, field: paths}, ways[0]))
        if len(orders) > 1:
            n = next(n for n in range(len(paths)) if orders[0][n] != orders[1][n])
            raise ValueError(
                f"the files pair up in more than one way: {leaders[n]} may go with "
                f"{paths[orders[0][n]]} or with {paths[orders[1][n]]}\n{_HELP}"
            )
        if not any(_are_distinct(marks) for marks, _ in ways):
            warnings.warn(
                f"the names of {lead!r} and {field!r} do not tell which files belong together, so "
                f"they are paired in order: {leaders[-1]} with {paths[-1]}\n{_HELP}",
                stacklevel=3,
            )
        paired[field] = [paths[position] for position in orders[0]]
    return paired


def check_order(fields: Mapping[str, list[str]], given: Sequence[str]) -> None:
    """Warns if a list that was `given` is not in the order of its names, as after `glob.glob`."""
    (lead, leaders), *others = fields.items()
    for field, paths in others:
        # A field that holds the first one's files again has been reordered on purpose.
        if (lead in given or field in given) and set(paths).isdisjoint(leaders) and paths:
            orders = [*filter(None, map(_order, _ways(Names(leaders), Names(paths))))]
            if orders and tuple(range(len(paths))) not in orders:
                n = next(n for n, position in enumerate(orders[0]) if n != position)
                warnings.warn(
                    f"lists are paired as they stand, so {leaders[n]} goes with {paths[n]} and "
                    f"not with {paths[orders[0][n]]}\n"
                    "help: to pair files by name, give each field a folder or a pattern",
                    stacklevel=3,
                )


def _ways(first: Names, second: Names) -> list[Marks]:
    """What to pair by: the strongest kind of evidence that the names give."""
    if _order(texts := (first.texts, second.texts)):
        return [texts]
    # One field may say more than the other, as ann/ann_scan.npy does beside ann_mask.npy.
    levels: list[Marks] = [(first.texts, level) for level in second.levels]
    levels += [(level, second.texts) for level in first.levels]
    if by_level := [marks for marks in levels if _order(marks) and _are_distinct(marks[0])]:
        return by_level
    if first.words & second.words:
        return [(first.keys, second.keys)]
    if len(first.columns) >= len(second.columns):
        by_numbers = _by_numbers(first, second)
    else:
        by_numbers = [(left, right) for right, left in _by_numbers(second, first)]
    if any(_are_distinct(left) and _are_distinct(right) for left, right in by_numbers):
        return by_numbers
    # Order alone is the last resort: names that agree in part were meant to agree in full.
    in_part = [(left, right) for left, right in [texts, *levels] if {*left} & {*right}]
    return in_part[:1] or by_numbers


def _by_numbers(richer: Names, poorer: Names) -> list[Marks]:
    """Numbers that only one field has, such as a date, are left out."""

    def marks(columns: list[Column], names: Names) -> list[tuple[int | None, ...]]:
        return rows([column.numbers for column in columns], len(names.paths))

    wanted, columns = marks(poorer.columns, poorer), richer.columns
    labels = [column.label for column in poorer.columns]
    found = [[column for column in columns if column.label == label] for label in labels]
    if not (labels and _are_distinct(wanted)):
        choices = [columns]
    elif all(labels) and _are_distinct(labels) and all(len(same) == 1 for same in found):
        choices = [[column for (column,) in found]]
    else:
        choices = [columns[n : n + len(labels)] for n in range(len(columns) - len(labels) + 1)]
    return [(marks(choice, richer), wanted) for choice in choices]


def _are_distinct(marks: Sequence[Hashable]) -> bool:
    return len(set(marks)) == len(marks)


def _order(marks: Marks) -> tuple[int, ...] | None:
    """Where in the second field each file of the first has its partner, if all have one."""
    first, second = marks
    if first == second:
        return tuple(range(len(first)))
    positions = {mark: position for position, mark in enumerate(second)}
    is_one_to_one = len(first) == len(second) == len(positions) and positions.keys() == set(first)
    return tuple(positions[mark] for mark in first) if is_one_to_one else None


def _complaint(fields: Mapping[str, list[str]], both: Marks) -> str:
    counts = " and ".join(f"{field!r} has {len(paths):,}" for field, paths in fields.items())
    lines = [f"the files do not pair up: {counts}"]
    for paths, marks, others in zip(fields.values(), both, both[::-1], strict=True):
        partners, alone = Counter(others), []
        for path, mark in zip(paths, marks, strict=True):
            partners[mark] -= 1
            if partners[mark] < 0:
                alone.append(path)
        if alone:
            more = f" and {len(alone) - 3:,} more" * (len(alone) > 3)
            lines.append(f"without a partner: {', '.join(alone[:3])}{more}")
    return "\n".join([*lines, _HELP])
