"""`samedevice run`: run a program, unedited, to the answer of the fixed one."""

import argparse
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from samedevice.cli.imports import import_runtime
from samedevice.cli.launcher import Program
from samedevice.cli.streams import Terminal
from samedevice.cli.usage import (
    USAGE_ERROR,
    add_color_argument,
    add_program_arguments,
    gpu_count,
    require_real_gpu,
)
from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding, Report
from samedevice.report.text import TextReport
from samedevice.runtime.ranks import await_ranks, oversee

INEXACT = 1


def register(add_parser: Callable[..., argparse.ArgumentParser]) -> None:
    parser = add_parser(
        "run",
        help="heal faults as the program runs",
        description="Run PROGRAM on the machine's GPUs, and repair each fault as it happens.",
        epilog="Exit status: the program's own, or 1 if healing could not give the fixed"
        " program's values, or 2 for usage or our own failure.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--virtual-gpus", type=gpu_count, metavar="N", help="compute on the CPU, as N GPUs"
    )
    parser.add_argument(
        "--adopt", action="store_true", help="register hidden layers when their model moves"
    )
    add_color_argument(parser)
    add_program_arguments(parser)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    program = Program.parse(options.program, options.is_module)
    text = TextReport(Path.cwd(), options.verbose)

    def announce(finding: Finding) -> None:
        terminal.show([*text.full(finding), *text.outcome(finding), []])

    def run_program() -> int:
        import_runtime()
        if options.virtual_gpus is None:
            require_real_gpu()
        from samedevice.runtime.blocks import repairing

        with repairing(options.virtual_gpus, ledger, follow_results=False, adopts=options.adopt):
            return await_ranks(program.run())

    def conclude(status: int) -> int:
        if not terminal.is_ours:
            return status
        report = ledger.report
        report.finished = status == 0
        if report.findings or report.failures:
            terminal.show([*text.caveats(report), *text.summary(report, program.name)])
        is_inexact = report.inexact or Report(ledger.overflow).inexact
        return status or (USAGE_ERROR if report.failures else INEXACT if is_inexact else 0)

    ledger = Ledger(announce)
    with closing(Terminal(options.color)) as terminal:
        return oversee(ledger, run_program, conclude)
