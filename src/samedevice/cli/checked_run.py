"""One run of the user's program under `check` or `fix`: cut short, and sparing saved weights."""

import argparse
import functools
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from samedevice.cli.deadline import Deadline
from samedevice.cli.imports import import_runtime
from samedevice.cli.launcher import Program
from samedevice.cli.usage import as_usage_errors, gpu_count, seconds, step_count
from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Report
from samedevice.report.config import Config
from samedevice.runtime.ranks import await_ranks, shared_folder

DID_NOT_FINISH = 3


def add_run_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--virtual-gpus", type=gpu_count, metavar="N", help="how many (default: 1)")
    parser.add_argument(
        "--steps", type=step_count, metavar="N", help="end each DataLoader pass after N batches"
    )
    parser.add_argument(
        "--timeout", type=seconds, metavar="SECONDS", help="stop the program then, and report"
    )


def configuration(program: Program, options: argparse.Namespace) -> Config:
    """The nearest `[tool.samedevice]`, under the flags that were given."""
    here = Path.cwd()
    with as_usage_errors():
        config = Config.nearest(here / program.first_path, here)
    flags = {name: getattr(options, name, None) for name in ("virtual_gpus", "steps", "timeout")}
    return replace(config, **{name: value for name, value in flags.items() if value is not None})


def _shared_scratch() -> Path | None:
    """What one rank of `torchrun` saves, another must read back."""
    if (folder := shared_folder()) is None:
        return None
    (folder / "scratch").mkdir(parents=True, exist_ok=True)
    return folder / "scratch"


def discard_shared_scratch() -> None:
    """For when every rank has ended."""
    if folder := _shared_scratch():
        shutil.rmtree(folder, ignore_errors=True)


def checked_run(
    program: Program,
    options: argparse.Namespace,
    ledger: Ledger,
    *,
    stuck: Callable[[Report], int],
) -> Report:
    """Run `program` in this process, past its faults.

    Args:
        ledger: Takes the findings.
        stuck: Is given the report, in another thread, if the program cannot be stopped at its
            timeout. The process then ends with the status that it returns.
    """
    config = configuration(program, options)
    import_runtime()
    from samedevice.runtime.blocks import repairing
    from samedevice.runtime.children import here_and_in_children
    from samedevice.runtime.cuts import short_passes
    from samedevice.runtime.saves import protected_saves
    from samedevice.runtime.scratch import Scratch

    gpus = None if getattr(options, "real", False) else config.virtual_gpus or 1
    report, process, shared = ledger.report, os.getpid(), _shared_scratch()
    scratch = Scratch.at(shared or Path(tempfile.mkdtemp(prefix="samedevice-")))
    witness = scratch.folder / "cut"

    def conclude() -> None:
        cuts = []
        if config.steps is not None and witness.exists():
            batches = "1 batch" if config.steps == 1 else f"{config.steps:,} batches"
            cuts.append(f"passes over a DataLoader ended after {batches}")
        if deadline.has_passed:
            cuts.append(f"the program was stopped after {config.timeout:g} s")
        report.cut, report.redirected = "; ".join(cuts) or None, scratch.spared()
        if shared is None:
            shutil.rmtree(scratch.folder, ignore_errors=True)

    def give_up() -> None:
        status = DID_NOT_FINISH
        try:
            conclude()
            status = stuck(report)
        finally:
            os._exit(status)

    deadline, status = Deadline(config.timeout, give_up), 1
    try:
        with repairing(gpus, ledger), ExitStack() as scopes:
            scopes.enter_context(here_and_in_children(functools.partial(protected_saves, scratch)))
            if config.steps is not None:
                cut = functools.partial(short_passes, config.steps, witness)
                scopes.enter_context(here_and_in_children(cut))
            with deadline.enforced():
                status = program.run()
            status = await_ranks(status)
    finally:
        if os.getpid() == process:
            conclude()
    if os.getpid() != process:  # a child of `os.fork` runs on into our code
        raise SystemExit(status)
    report.finished = status == 0 and not deadline.has_passed
    return report
