"""Brings what other processes find to the ledger of the process that reports."""

import os
import pickle
import struct
import tempfile
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar
from weakref import WeakKeyDictionary, WeakSet

from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding, Report

_LENGTH = struct.Struct("<I")
_NO_PROCESS = -1

# For a ledger that nobody will read: the file of the process that reports in its place.
forwarded: WeakKeyDictionary[Ledger, Path] = WeakKeyDictionary()


class Relay:
    """Children append to one file as they go, so nothing is lost when a worker is killed."""

    rank: ClassVar[int | None] = None
    """This process's, once it has joined a group of several."""
    open: ClassVar[WeakSet["Relay"]] = WeakSet()

    def __init__(self, ledger: Ledger, path: Path | None = None) -> None:
        self._ledger = ledger
        if ledger in forwarded:
            self._setup(forwarded[ledger], _NO_PROCESS)
            return
        if path is None:
            descriptor, name = tempfile.mkstemp(prefix="samedevice-")
            os.close(descriptor)
            path = Path(name)
        self._setup(path, os.getpid())
        self.open.add(self)

    def _setup(self, path: Path, home: int) -> None:
        self._path, self._home = path, home
        self._lock = threading.Lock()
        self._position = 0
        self._sent: dict[Any, int] = {}
        self._received: dict[tuple[int, int], Finding] = {}

    def __getstate__(self) -> tuple[Path, int]:
        return self._path, self._home

    def __setstate__(self, state: tuple[Path, int]) -> None:
        self._setup(*state)

    @property
    def _is_home(self) -> bool:
        return os.getpid() == self._home

    def add(self, finding: Finding) -> None:
        if (rank := _own_rank()) is not None:
            finding = replace(finding, ranks=(rank,))
        if self._is_home:
            self._ledger.add(finding)
            return
        # A repeat is sent as a number, which keeps the file small over a long run.
        cause = (finding.rule, finding.severity, finding.origin, finding.site, finding.caveat)
        key = (os.getpid(), rank, *cause)
        is_new = key not in self._sent
        number = self._sent.setdefault(key, len(self._sent))
        self._send("finding", (os.getpid(), number), finding if is_new else None)

    def add_unchecked(self, what: str) -> None:
        self._add_text("add_unchecked", what)

    def add_failure(self, traceback: str) -> None:
        self._add_text("add_failure", traceback)

    def add_totals(self, part: Report) -> None:
        """Take in what one process says of its run, apart from its findings."""
        if self._is_home:
            _merge(self._ledger.report, part)
        else:
            self._send("totals", part, None)

    def _add_text(self, method: str, text: str) -> None:
        if self._is_home:
            getattr(self._ledger, method)(text)
        elif text not in self._sent:
            self._sent[text] = len(self._sent)
            self._send(method, text, None)

    def _send(self, *record: Any) -> None:
        data = pickle.dumps(record)
        with suppress(FileNotFoundError):  # the report has been written
            descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
            try:
                os.write(descriptor, _LENGTH.pack(len(data)) + data)
            finally:
                os.close(descriptor)

    def collect(self) -> None:
        if not self._is_home:
            return
        with self._lock, suppress(FileNotFoundError):
            if self._path.stat().st_size > self._position:
                with self._path.open("rb") as file:
                    file.seek(self._position)
                    self._read(file.read())

    def _read(self, data: bytes) -> None:
        start = 0
        while start + _LENGTH.size <= len(data):
            end = start + _LENGTH.size + _LENGTH.unpack_from(data, start)[0]
            if end > len(data):
                break  # still being written
            kind, key, finding = pickle.loads(data[start + _LENGTH.size : end])
            if kind == "finding":
                self._received[key] = finding or self._received[key]
                self._ledger.add(self._received[key])
            elif kind == "totals":
                self.add_totals(key)
            else:
                self._add_text(kind, key)
            start = end
        self._position += start

    def close(self) -> None:
        self.collect()
        if self._is_home:
            self._path.unlink(missing_ok=True)


def _own_rank() -> int | None:
    """Before a process joins its group, only a launcher can have told it."""
    told, size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "1")
    return int(told) if Relay.rank is None and told.isdecimal() and size != "1" else Relay.rank


def _merge(report: Report, part: Report) -> None:
    report.checked = dict(Counter(report.checked) + Counter(part.checked))
    peaks = Counter(report.peak_memory) | Counter(part.peak_memory)
    report.peak_memory = dict(sorted(peaks.items()))
    report.virtual_gpus = report.virtual_gpus or part.virtual_gpus
    report.cut = report.cut or part.cut
    for name in ("redirected", "unchecked", "failures"):
        known = getattr(report, name)
        known += [item for item in getattr(part, name) if item not in known]
