"""`samedevice check`: run a program past its faults, and report them all."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

from samedevice.cli.checked_run import add_run_arguments, checked_run
from samedevice.cli.launcher import Program
from samedevice.cli.streams import OutputFile, Terminal
from samedevice.cli.usage import (
    USAGE_ERROR,
    UsageError,
    add_program_arguments,
    require_real_gpu,
)
from samedevice.findings.records import Report
from samedevice.report.as_json import as_json
from samedevice.report.excerpt import Line
from samedevice.report.text import TextReport, plain

ERRORS_FOUND, DID_NOT_FINISH = 1, 3


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "check",
        help="find every device and dtype fault in one run",
        description="Run PROGRAM for real on a virtual GPU, past each fault, and report them all.",
        epilog="Exit status: 0 clean, 1 errors found, 2 usage or our own failure,"
        " 3 the program did not finish.",
        allow_abbrev=False,
    )
    add_run_arguments(parser)
    parser.add_argument("--real", action="store_true", help="use the machine's own GPUs")
    parser.add_argument("--format", choices=["full", "concise", "json"], default="full")
    parser.add_argument("--output", metavar="FILE", help="write the report here, not to stderr")
    add_program_arguments(parser)
    parser.set_defaults(command=check)


def check(options: argparse.Namespace) -> int:
    program = Program.parse(options.program, options.is_module)
    output = None if options.output is None else OutputFile(options.output, program.name)
    text = TextReport(Path.cwd(), options.verbose)
    if options.real:
        require_real_gpu()

    with closing(Terminal()) as terminal:
        report = checked_run(program, options)
        summary = list(text.summary(report, program.name))
        lines = [*_findings(report, text, options.format), *summary]
        if output is not None:
            try:
                output.write(as_json(report) if options.format == "json" else plain(lines))
            except UsageError:
                terminal.show(lines)
                raise
            terminal.show(summary)
        elif options.format == "json":
            terminal.show_text(as_json(report))
        else:
            terminal.show(lines)
    if report.failures:
        return USAGE_ERROR
    return DID_NOT_FINISH if not report.finished else ERRORS_FOUND if report.errors else 0


def _findings(report: Report, text: TextReport, form: str) -> Iterator[Line]:
    for finding in report.findings:
        yield from text.concise(finding) if form == "concise" else (*text.full(finding), [])
