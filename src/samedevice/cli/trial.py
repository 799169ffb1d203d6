"""One run of a patched program, in a process of its own."""

import argparse
import functools
import importlib
import os
import pickle
import random
import shutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from samedevice.cli.checked_run import checked_run, configuration
from samedevice.cli.launcher import Program
from samedevice.cli.usage import UsageError
from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding, Report
from samedevice.fixes.overlay import overlaid
from samedevice.fixes.proof import Progress, Run, progress
from samedevice.report.suppression import Suppressions

# A fork saves importing torch for each run. Other systems' libraries do not survive one.
FORKS = sys.platform == "linux"
_MOST_OUTPUT = 1 << 20  # bytes that are kept of each stream


@dataclass(frozen=True)
class Trial:
    options: argparse.Namespace
    files: Mapping[str, bytes]
    """What stands in for the real files, by real path."""

    def run(self) -> Run:
        # Not a TemporaryDirectory, which the exit handlers of a forked child would remove.
        folder = Path(tempfile.mkdtemp(prefix="samedevice-"))
        try:
            status = self._fork(folder) if FORKS else self._spawn(folder)
            output, errors = _head(folder / "stdout"), _tail(folder / "stderr")
            if not (folder / "result").exists():
                ending = f"the process ended abruptly, with status {status}"
                return Run(Report(), output, f"{errors}\n{ending}")
            result = pickle.loads((folder / "result").read_bytes())
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        if isinstance(result, UsageError):
            raise result
        return replace(result, output=output, error_output=errors)  # type: ignore[no-any-return]

    def _fork(self, folder: Path) -> int:
        importlib.import_module("samedevice.runtime.blocks")
        sys.stdout.flush()
        sys.stderr.flush()
        if (child := os.fork()) == 0:
            self.become_the_program(folder)
        try:
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except BaseException:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, 9)
                os.waitpid(child, 0)
            raise

    def _spawn(self, folder: Path) -> int:
        (folder / "trial").write_bytes(pickle.dumps(self))
        # Not `-m`, which would let the working directory shadow our own imports.
        start = (
            "import sys; sys.path[:1] = [sys.argv[1]]; import samedevice.cli.trial as t; t.main()"
        )
        words = [sys.executable, "-c", start, str(Path(__file__).parents[2]), str(folder)]
        if sys.flags.safe_path:
            words[1:3] = ["-P", "-c", start.replace("[:1]", "[:0]")]
        return subprocess.run(words, env={"PYTHONHASHSEED": "0", **os.environ}).returncode

    def become_the_program(self, folder: Path) -> NoReturn:
        process, status = os.getpid(), 0
        try:
            _redirect_streams(folder)
            self._check(folder)
        except UsageError as error:
            _deliver(folder, error)
        except SystemExit as request:  # in a process that the program has forked
            status = request.code if isinstance(request.code, int) else 1
        except BaseException:
            if os.getpid() == process:
                _deliver(folder, Run(Report(failures=[traceback.format_exc()])))
        finally:
            os._exit(status)

    def _check(self, folder: Path) -> None:
        from samedevice.runtime.children import here_and_in_children
        from samedevice.runtime.layer_outputs import noting_layer_outputs
        from samedevice.watch.mode import Watch

        program = self._program()
        config, start = configuration(program, self.options), time.monotonic()
        arrivals: list[tuple[Finding, Progress]] = []

        def note_arrival(finding: Finding) -> None:
            if Watch.current is not None:
                arrivals.append((finding, progress(Watch.current.totals())))

        def deliver(report: Report) -> int:
            is_late = config.timeout is not None and time.monotonic() - start >= config.timeout
            run = Run(report, layers=tuple(layers), arrivals=tuple(arrivals))
            _deliver(folder, replace(run, timed_out=is_late and not report.finished))
            return 0

        _seed()
        overlay = functools.partial(overlaid, dict(self.files))
        ledger = Ledger(note_arrival, Suppressions(config).screen)
        with here_and_in_children(overlay), noting_layer_outputs() as layers:
            deliver(checked_run(program, self.options, ledger, stuck=deliver))

    def _program(self) -> Program:
        program = Program.parse(self.options.program, self.options.is_module)
        path = program.code.co_filename if program.code else ""
        if (data := self.files.get(os.path.realpath(path))) is None:
            return program
        return replace(program, code=compile(data, path, "exec", dont_inherit=True))


def main() -> NoReturn:
    folder = Path(sys.argv[2])
    trial: Trial = pickle.loads((folder / "trial").read_bytes())
    trial.become_the_program(folder)


def _seed() -> None:
    """So that a program which sets no seed prints the same numbers in each run."""
    import numpy
    import torch

    random.seed(0)
    numpy.random.seed(0)
    torch.default_generator.manual_seed(0)


def _redirect_streams(folder: Path) -> None:
    writing = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(folder / "stdout", writing), 1)
    os.dup2(os.open(folder / "stderr", writing), 2)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout, sys.stderr = (
        os.fdopen(number, "w", 1, "utf-8", "backslashreplace", closefd=False) for number in (1, 2)
    )


def _deliver(folder: Path, result: Run | UsageError) -> None:
    (folder / "result").write_bytes(pickle.dumps(result))


def _head(path: Path) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        data = file.read(_MOST_OUTPUT)
        whole_lines = data if len(data) < _MOST_OUTPUT else data.rpartition(b"\n")[0]
        return whole_lines.decode(errors="replace")
    return ""


def _tail(path: Path) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _MOST_OUTPUT))
        return file.read().decode(errors="replace")
    return ""
