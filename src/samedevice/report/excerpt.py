"""Source lines with labelled spans under them, in plain ASCII that survives a paste."""

import linecache
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samedevice.findings.records import Edit, Label

LONGEST_LINE = 160


class Piece(NamedTuple):
    text: str
    style: str = ""


Line = list[Piece]


def printable(text: str) -> str:
    """The user's text, without anything that a terminal would obey."""
    text = text.replace("\t", "    ")
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _width(text: str) -> int:
    shown = (c for c in printable(text) if not unicodedata.combining(c))
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in shown)


def _source(path: str, number: int) -> str:
    return linecache.getline(path, number).rstrip()


def excerpt(labels: Sequence[Label], gutter: int, style: str) -> Iterator[Line]:
    """The first line of each label's span. Nothing if the source cannot be read."""
    for number in sorted({label.location.line for label in labels}):
        here = [label for label in labels if label.location.line == number]
        if text := _source(here[0].location.path, number):
            start = min(label.location.column for label in here) - 1
            skipped = max(0, start - 20) if len(text) > LONGEST_LINE else 0
            shown = text[skipped : skipped + LONGEST_LINE]
            yield [Piece(f"{number:>{gutter}} | ", "blue"), Piece(printable(shown))]
            for row in _marks(shown, skipped, here, style):
                yield [Piece(f"{'':>{gutter}} | ", "blue"), *row]


def _marks(text: str, skipped: int, labels: list[Label], style: str) -> Iterator[Line]:
    """One row of underlines. The last label is spelled out beside it, and the others below."""
    underlines: Line = []
    captions, position = [], 0
    for label in sorted(labels, key=lambda label: label.location.column):
        span = label.location
        end = span.end_column - 1 - skipped if span.end_line == span.line else len(text)
        start, stop = _width(text[: span.column - 1 - skipped]), _width(text[:end])
        colour = style if label.primary else "blue"
        if start >= position:
            mark = ("^" if label.primary else "-") * max(1, stop - start)
            underlines += [Piece(" " * (start - position)), Piece(mark, colour)]
            position = start + len(mark)
            captions.append((start, Piece(printable(label.text), colour)))
    last = captions.pop()[1]
    yield [*underlines, Piece(" "), last] if last.text else underlines
    for start, caption in reversed(captions):
        yield [Piece(" " * start), caption]


def diff(edit: Edit, gutter: int) -> Iterator[Line]:
    span = edit.location
    old = [_source(span.path, number) for number in range(span.line, span.end_line + 1)]
    new = old[0][: span.column - 1] + edit.replacement + old[-1][span.end_column - 1 :]
    for sign, colour, lines in (("-", "red", old), ("+", "green", new.splitlines())):
        for number, text in enumerate(lines, span.line):
            yield [
                Piece(f"{number:>{gutter}} ", "blue"),
                Piece(f"{sign} {printable(text)}", colour),
            ]
