"""Findings as text."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath
from typing import TextIO

from samedevice.findings.location import Location, installed_path
from samedevice.findings.records import Finding, Label, Report
from samedevice.report.excerpt import Line, Piece, diff, excerpt, printable

_COLOURS = {"error": "bold red", "warning": "bold yellow"}
_NOUNS = {
    "gpu_tensors": ("GPU tensor", "GPU tensors"),
    "backward_passes": ("backward pass", "backward passes"),
    "optimizer_steps": ("optimizer step", "optimizer steps"),
    "batches": ("batch", "batches"),
}


class TextReport:
    """Paths are shown relative to `folder`, which the script may leave."""

    def __init__(self, folder: Path, verbose: bool = False) -> None:
        self._folder = folder
        self._verbose = verbose

    def where(self, location: Location) -> str:
        path = location.path
        if inside := installed_path(path):
            path = f"<site-packages>{os.sep}{inside}"
        elif PurePath(path).is_relative_to(self._folder):
            path = str(PurePath(path).relative_to(self._folder))
        return printable(f"{path}:{location.line}:{location.column}")

    def _headline(self, finding: Finding) -> Line:
        tag = Piece(f"{finding.severity}[{finding.rule}]", _COLOURS[finding.severity])
        return [tag, Piece(f": {printable(finding.message)}", "bold")]

    def concise(self, finding: Finding) -> Iterator[Line]:
        origin = f"; origin {self.where(finding.origin)}" if finding.origin else ""
        yield [*self._headline(finding), Piece(f" (at {self.where(finding.site)}{origin})")]

    def full(self, finding: Finding) -> Iterator[Line]:
        site, origin, colour = finding.site, finding.origin, _COLOURS[finding.severity]
        shown = [site, origin or site, *(label.location for label in finding.related)]
        gutter = len(str(max(location.end_line for location in shown)))
        yield self._headline(finding)
        yield self._arrow(site, gutter)
        yield from excerpt(finding.site_labels, gutter, colour)
        if finding.user_site is not None and finding.user_site != site:
            yield _remark("note", f"reached from {self.where(finding.user_site)}")
        if origin is not None and finding.cause:
            yield _remark("origin", finding.cause)
            yield self._arrow(origin, gutter)
            yield from excerpt([Label(origin, finding.origin_label)], gutter, "bold cyan")
        for label in finding.related:
            yield self._arrow(label.location, gutter)
            yield from excerpt([label], gutter, "bold cyan")
        yield from (_remark("note", note) for note in finding.notes)
        if self._verbose and finding.error:
            yield _remark("note", f"PyTorch raised {' '.join(finding.error.split())}")
        for advice in finding.helps:
            yield _remark("help", advice.text)
            for edit in advice.edits:
                yield from diff(edit, gutter)

    def outcome(self, finding: Finding) -> Iterator[Line]:
        """What `run` did about the finding."""
        if finding.repair:
            yield _remark("healed", finding.repair)
        elif finding.severity == "error":
            yield _remark("not healed", "no repair is safe")

    def _arrow(self, location: Location, gutter: int) -> Line:
        return [Piece(f"{'':>{gutter}}--> ", "blue"), Piece(self.where(location))]

    def caveats(self, report: Report) -> Iterator[Line]:
        for finding in report.inexact:
            place = self.where(finding.origin or finding.site)
            reason = finding.caveat if finding.repair else "it could not be repaired"
            text = f": this run may not have the fixed program's values; at {place}, {reason}"
            yield [Piece(f"error[{finding.rule}]", _COLOURS["error"]), Piece(text, "bold")]

    def summary(self, report: Report, program: str) -> Iterator[Line]:
        errors, hits = len(report.errors), sum(finding.count for finding in report.errors)
        tally = []
        if errors:
            repeats = f" (hit {hits:,} times)" if hits > errors else ""
            tally.append(_count(errors, "error", "errors") + repeats)
        if warnings := len(report.findings) - errors:
            tally.append(_count(warnings, "warning", "warnings"))
        gpus = report.virtual_gpus
        device = "real devices" if gpus is None else _count(gpus, "virtual GPU", "virtual GPUs")
        ending = "ran to its end" if report.finished else "did not finish"
        verdict = ", ".join(tally) or ("no faults" if report.finished else "no faults so far")
        yield [Piece(verdict, "bold"), Piece(f"; {printable(program)} {ending} on {device}")]
        counts = [
            _count(report.checked[key], *_NOUNS[key]) for key in _NOUNS if key in report.checked
        ]
        if counts:
            yield _remark("checked", ", ".join(counts))
        if "gpu_tensors" not in report.checked:
            yield _remark(
                "note", "no tensor reached a GPU in this process; does the program ask for one?"
            )
        yield from (_remark("unchecked", what) for what in report.unchecked)
        if report.failures:
            yield _remark(
                "samedevice failed",
                "the findings are incomplete; please report the traceback above",
            )


def _count(number: int, one: str, many: str) -> str:
    return f"{number:,} {one if number == 1 else many}"


def _remark(kind: str, text: str) -> Line:
    return [Piece(kind, "bold cyan"), Piece(f": {printable(text)}")]


def plain(lines: Iterable[Line]) -> str:
    return "".join("".join(piece.text for piece in line) + "\n" for line in lines)


def write(lines: Iterable[Line], stream: TextIO) -> None:
    """In colour on a terminal, subject to `NO_COLOR`, `FORCE_COLOR` and `TERM`."""
    if stream.isatty() or os.environ.get("FORCE_COLOR"):
        from rich.console import Console
        from rich.text import Text

        console = Console(file=stream, soft_wrap=True)
        for line in lines:
            console.print(Text.assemble(*line))
    else:
        stream.write(plain(lines))
    stream.flush()


def as_note(finding: Finding) -> str:
    """For an exception's note or a warning, where the failing line is shown already."""
    lines = [f"samedevice[{finding.rule}]: {finding.message}"]
    if finding.origin is not None and finding.cause:
        lines.append(f"origin: {finding.origin.path}:{finding.origin.line}: {finding.cause}")
    lines += [f"note: {note}" for note in finding.notes]
    lines += [f"help: {advice.text}" for advice in finding.helps[-1:]]
    if finding.caveat and finding.repair:
        lines.append(f"the values may differ from the fixed program's: {finding.caveat}")
    return "\n".join(map(printable, lines))
