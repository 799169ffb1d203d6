"""One report for a run of several ranks, however they end. Nothing here needs torch.

`torchrun` starts our command once for each rank. Each such process only supervises: it runs the
command again as a child, which may block in C++ or be killed, and whose findings go to a file that
the ranks of this machine share. When all have ended, one supervisor reports.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from samedevice.findings.ledger import Ledger
from samedevice.runtime.relay import Relay, forwarded

_SUPERVISOR = "SAMEDEVICE_SUPERVISOR"
_FAILED = 1
# In seconds. `torchrun` allows 30 between asking a rank to end and killing it.
_POLL = 0.05
_TO_END_ALONE = 5
_TO_END_WHEN_ASKED = 15
_TO_CATCH_UP = 60
_FOR_RANK_0_TO_REPORT = 2

launched: list[subprocess.Popen[Any]] = []
"""The ranks that the program has started beside itself."""


def oversee(ledger: Ledger, run: Callable[[], int], conclude: Callable[[int], int]) -> int:
    """Do `conclude(run())`, with `conclude` called in only one of this machine's ranks.

    Args:
        ledger: Holds the findings of all those ranks by the time of `conclude`.
        run: Runs the program, filling the ledger, and returns its exit status.
        conclude: Given that status, reports, and returns the status of the command.
    """
    folder = shared_folder()
    if folder is None:
        return conclude(_run_with_last_words(run, conclude))
    supervisor = os.environ.get(_SUPERVISOR)
    if supervisor is None:
        status = _Supervisor(folder, ledger).supervise()
        return 0 if status is None else conclude(status)
    if not supervisor:  # a command that a rank's program has started
        return conclude(run())
    os.environ[_SUPERVISOR] = ""
    threading.Thread(target=_end_with_parent, args=(os.getppid(),), daemon=True).start()
    forwarded[ledger] = folder / "findings"
    status = run()
    Relay(ledger).add_totals(ledger.report)
    return status


def await_ranks(status: int) -> int:
    """The status of a program that ended with `status`, once the ranks that it started have too."""
    deadline = time.monotonic() + (_TO_END_ALONE if status else _TO_CATCH_UP)
    while launched:
        rank = launched.pop()
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()  # it waits for this process, which will not come
        status = status or (_FAILED if rank.wait() else 0)
    return status


def shared_folder() -> Path | None:
    """In the private folder that `torchrun` makes for each attempt of a run."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE")
    if not error_file or os.environ.get("LOCAL_WORLD_SIZE", "1") == "1":
        return None
    return Path(error_file).parents[1] / "samedevice"


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(_FAILED)


def _run_with_last_words(run: Callable[[], int], conclude: Callable[[int], int]) -> int:
    """A launcher that is itself rank 0 may kill its own process when another rank has died."""
    kill, process, ending = os.kill, os.getpid(), threading.Lock()

    def report_first(pid: int, number: int, /) -> None:
        is_fatal = number in (signal.SIGTERM, getattr(signal, "SIGKILL", None))
        if not (is_fatal and launched and pid == process == os.getpid()):
            kill(pid, number)
        elif ending.acquire(blocking=False):
            for relay in list(Relay.open):
                relay.close()
            os._exit(conclude(_FAILED))

    os.kill = report_first
    status = run()
    if os.getpid() == process:
        ending.acquire()
    return status


class _Supervisor:
    def __init__(self, folder: Path, ledger: Ledger) -> None:
        folder.mkdir(exist_ok=True)
        (folder / "findings").touch()
        self._folder, self._relay = folder, Relay(ledger, folder / "findings")
        self._rank = int(os.environ["LOCAL_RANK"])
        self._size = int(os.environ["LOCAL_WORLD_SIZE"])
        self._trouble_since: float | None = None

    def supervise(self) -> int | None:
        """The status of the whole run, or None if another rank reports it."""
        # `torchrun` signals the whole process group, so the child hears of these by itself.
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), lambda *_: self._note_trouble())
        command = [sys.executable, *sys.orig_argv[1:]]
        child = subprocess.Popen(command, env={**os.environ, _SUPERVISOR: "1"})
        if not self._wait(lambda: child.poll() is not None, _TO_END_ALONE):
            child.terminate()
            if not self._wait(lambda: child.poll() is not None, _TO_END_WHEN_ASKED):
                child.kill()
        (self._folder / f"ended.{self._rank}.{child.wait()}").touch()
        self._wait(lambda: len(self._statuses()) == self._size, _TO_END_WHEN_ASKED + 1)
        if not self._claim_report():
            return None
        self._relay.close()
        statuses = self._statuses()
        is_whole = statuses == [0] * self._size
        return 0 if is_whole else max(_FAILED, *statuses)

    def _note_trouble(self) -> None:
        self._trouble_since = self._trouble_since or time.monotonic()

    def _statuses(self) -> list[int]:
        return [int(path.suffix[1:]) for path in self._folder.glob("ended.*")]

    def _wait(self, is_done: Callable[[], bool], patience: float) -> bool:
        """Without limit while all goes well, and else up to `patience` after the first trouble."""
        while not is_done():
            if self._rank == 0:
                self._relay.collect()
            if any(self._statuses()):
                self._note_trouble()
            if self._trouble_since and time.monotonic() > self._trouble_since + patience:
                return False
            time.sleep(_POLL)
        return True

    def _claim_report(self) -> bool:
        claim = self._folder / "reported"
        deadline = time.monotonic() + (_FOR_RANK_0_TO_REPORT if self._rank else 0)
        while time.monotonic() < deadline and not claim.exists():
            time.sleep(_POLL)
        with suppress(FileExistsError):
            claim.touch(exist_ok=False)
            return True
        return False
