"""An audit as tables and findings, in plain ASCII that survives a paste."""

from collections.abc import Iterator
from itertools import zip_longest

from rich.cells import cell_len

from samedevice.data.auditing.records import AuditFinding, AuditReport, Field, Group, Sample

# Pieces of text, each with its style.
Line = list[tuple[str, str]]

_MOST_ROWS = 20
_MOST_SAMPLES = 10
_MOST_FINDINGS = 20  # for each group


def as_lines(report: AuditReport) -> list[Line]:
    lines: list[Line] = []
    for group in report.groups:
        findings = [finding for finding in report.findings if finding.group == group.name]
        lines += [*_group(group, findings), []]
    lines += [_remark("note", note) for note in report.notes]
    totals: dict[str, int] = {}
    for group in report.groups:
        totals[group.noun] = totals.get(group.noun, 0) + group.count
    read = " and ".join(_counted(count, noun) for noun, count in totals.items())
    verdict = _counted(len(report.findings), "finding") if report.findings else "no findings"
    return [*lines, _line(f"{verdict} in {read}", "bold")]


def printable(text: str) -> str:
    """The user's text, without anything that a terminal would obey."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _group(group: Group, findings: list[AuditFinding]) -> Iterator[Line]:
    yield [*_line(group.name, "bold"), *_line(f": {_counted(group.count, group.noun)}")]
    named = {finding.field for finding in findings}
    shown = sorted(group.fields, key=lambda field: field.name not in named)[:_MOST_ROWS]
    yield from _table([field for field in group.fields if field in shown])
    if hidden := len(group.fields) - len(shown):
        yield _line(f"  and {_counted(hidden, 'more field')}, which the JSON report has")
    said: set[str] = set()
    for finding in findings[:_MOST_FINDINGS]:
        yield []
        yield from _finding(finding, said)
    if len(findings) > _MOST_FINDINGS:
        hidden = len(findings) - _MOST_FINDINGS
        yield []
        yield _line(f"and {_counted(hidden, 'more finding')}, which the JSON report has")
    if group.collate is not None and findings:
        yield []
        yield _remark("for even batches", f"collate_fn=samedevice.{group.collate!r}", "bold green")
    yield from (_remark("note", note) for note in group.notes)


def _table(fields: list[Field]) -> Iterator[Line]:
    rows: list[tuple[str, ...]] = [("field", "type", "dtype", "shape", "device", "values")]
    for field in fields:
        traits = (field.types, field.dtypes, field.shapes, field.devices)
        values = [] if field.min is None else [f"{_number(field.min)} to {_number(field.max)}"]
        cells = [[str(field.name)], *(_cell(counts) for counts in traits), values]
        rows += zip_longest(*([printable(text) for text in cell] for cell in cells), fillvalue="")
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    widths = [max(map(cell_len, column)) for column in columns]
    for number, row in enumerate(zip(*columns, strict=True)):
        padded = (
            text + " " * (width - cell_len(text)) for text, width in zip(row, widths, strict=True)
        )
        yield _line(f"  {'  '.join(padded)}".rstrip(), "" if number else "blue")


def _cell(counts: dict[str, int]) -> list[str]:
    if len(counts) == 1:
        return [*counts]
    return [f"{name}: {count:,}" for name, count in counts.items()]


def _finding(finding: AuditFinding, said: set[str]) -> Iterator[Line]:
    subject = "" if finding.field == "" else f"field {finding.field!r}: "
    yield [(finding.kind, "bold red"), *_line(f": {subject}{finding.message}", "bold")]
    shown = finding.samples[:_MOST_SAMPLES]
    details = {sample.detail for sample in finding.samples}
    shared = details.pop() if len(details) == 1 else ""
    if shared and shared not in finding.message and len(shown) > 1:
        yield _line(f"  each: {shared}")
    for sample in shown:
        is_said = sample.detail == shared and (len(shown) > 1 or shared in finding.message)
        yield _line(f"  {_name(sample)}" + ("" if is_said else f": {sample.detail}"))
    if shown and finding.count > len(shown):
        yield _line(f"  and {finding.count - len(shown):,} more")
    for label, text in (("collation", finding.collation), ("help", finding.help)):
        if text and text not in said:
            said.add(text)
            yield _remark(label, text)


def _name(sample: Sample) -> str:
    if sample.index is None:
        return sample.files[0]
    files = ", ".join(file for file in sample.files if file not in sample.detail)
    return f"sample {sample.index}" + (f" ({files})" if files else "")


def _remark(label: str, text: str, style: str = "bold cyan") -> Line:
    return [(label, style), *_line(f": {text}")]


def _line(text: str, style: str = "") -> Line:
    return [(printable(text), style)]


def _number(value: float | None) -> str:
    return str(value) if isinstance(value, int) else f"{value:.6g}"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
