"""Source lines with labelled spans under them, in plain ASCII that survives a paste."""

import linecache
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from samedevice.findings.records import Edit, Label

LONGEST_LINE = 160
# Runners obey `##[error]`, `##vso[...]` and the like anywhere in a line.
RUNNER_COMMAND = re.compile(r"(##\w*)\[")


class Piece(NamedTuple):
    text: str
    style: str = ""


Line = list[Piece]


def printable(text: str) -> str:
    """The user's text, without anything that a terminal or a CI runner would obey."""
    text = RUNNER_COMMAND.sub(r"\1\\[", text.replace("\t", "    "))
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


def diff(edits: Sequence[Edit], gutter: int) -> Iterator[Line]:
    """Edits of one file, which do not overlap."""
    hunks: list[list[Edit]] = []
    for edit in sorted(edits, key=lambda edit: (edit.location.line, edit.location.column)):
        if hunks and edit.location.line <= hunks[-1][-1].location.end_line:
            hunks[-1].append(edit)
        else:
            hunks.append([edit])
    for hunk in hunks:
        yield from _hunk(hunk, gutter)


def _hunk(edits: list[Edit], gutter: int) -> Iterator[Line]:
    path, first = edits[0].location.path, edits[0].location.line
    numbers = range(first, edits[-1].location.end_line + 1)
    old = [linecache.getline(path, number).rstrip("\r\n") for number in numbers]
    new = list(old)
    for edit in reversed(edits):
        span = edit.location
        start, end = span.line - first, span.end_line - first
        head, tail = new[start][: span.column - 1], new[end][span.end_column - 1 :]
        new[start : end + 1] = [head + edit.replacement + tail]
    new = "\n".join(new).split("\n")
    while old and new and old[-1] == new[-1]:
        del old[-1], new[-1]
    while old and new and old[0] == new[0]:
        del old[0], new[0]
        first += 1
    for sign, colour, lines in (("-", "red", old), ("+", "green", new)):
        for number, text in enumerate(lines, first):
            shown = printable(f"{sign} {text}".rstrip())
            yield [Piece(f"{number:>{gutter}} ", "blue"), Piece(shown, colour)]
