"""Compares the numbers that two runs print."""

import re
from decimal import Decimal
from typing import NamedTuple

_TOLERANCE = Decimal("1e-3")  # relative; a cast made earlier rounds a little differently
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?"
_VALUE = re.compile(rf"(?<![\w.])(?:{_NUMBER}|[-+]?inf|nan)(?![\w.])", re.IGNORECASE)
# An edit may well change where a tensor lies, and the time and memory that a run takes.
_NO_VALUES = re.compile(
    rf"""cuda:\d+ | \d+(?::\d\d)+(?:[.,]\d+)?
    | {_NUMBER}\s*(?:[mµun]?s|secs?|seconds|min|minutes|\w+/s(?:ec)?|[kmg]i?b|bytes)\b
    | (?:time|elapsed|took|duration|mem|memory|allocated|throughput|speed|eta)\b\W*{_NUMBER}""",
    re.IGNORECASE | re.VERBOSE,
)
_LONGEST_QUOTE = 70


class Printed(NamedTuple):
    value: Decimal
    line: str


def numbers_in(output: str) -> list[Printed]:
    return [
        Printed(Decimal(word), line.strip())
        for line in output.splitlines()
        for word in _VALUE.findall(_NO_VALUES.sub(" ", line))
    ]


def difference(old: str, new: str, *, whole: bool, again: str | None = None) -> str | None:
    """How `new` first differs from `old`, in words.

    Args:
        whole: Both runs reached their end, so they must print as many numbers.
        again: The output of a repeat of the old run. Numbers that differ in it are noise.
    """
    before, after = numbers_in(old), numbers_in(new)
    repeat = before if again is None else numbers_in(again)
    if whole and len(repeat) != len(before):
        return None
    for first, second, patched in zip(before, repeat, after, strict=False):
        is_steady = str(first.value) == str(second.value)
        if is_steady and not _agree(first.value, patched.value):
            quotes = (printed.line[:_LONGEST_QUOTE] for printed in (first, patched))
            return "`{}` becomes `{}`".format(*quotes)
    if whole and len(before) != len(after):
        return f"{len(before):,} numbers become {len(after):,}"
    return None


def _agree(first: Decimal, second: Decimal) -> bool:
    if not (first.is_finite() and second.is_finite()):
        return str(first) == str(second)
    exponent = max(int(value.as_tuple().exponent) for value in (first, second))
    last_digit = Decimal(1).scaleb(exponent) if exponent < 0 else 0
    is_whole = all(value.as_tuple().exponent == 0 for value in (first, second))
    slack = 0 if is_whole else max(last_digit, _TOLERANCE * abs(first))
    return abs(first - second) <= slack
