"""Brings what child processes find to the ledger of the process that started them."""

import os
import pickle
import struct
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding

_LENGTH = struct.Struct("<I")


class Relay:
    """Children append to one file as they go, so nothing is lost when a worker is killed."""

    def __init__(self, ledger: Ledger) -> None:
        descriptor, name = tempfile.mkstemp(prefix="samedevice-")
        os.close(descriptor)
        self._setup(Path(name), os.getpid())
        self._ledger = ledger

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
        if self._is_home:
            self._ledger.add(finding)
            return
        # A repeat is sent as a number, which keeps the file small over a long run.
        key = (os.getpid(), finding.rule, finding.severity, finding.origin, finding.site)
        is_new = key not in self._sent
        number = self._sent.setdefault(key, len(self._sent))
        self._send("finding", (os.getpid(), number), finding if is_new else None)

    def add_unchecked(self, what: str) -> None:
        self._add_text("add_unchecked", what)

    def add_failure(self, traceback: str) -> None:
        self._add_text("add_failure", traceback)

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
            else:
                self._add_text(kind, key)
            start = end
        self._position += start

    def close(self) -> None:
        self.collect()
        if self._is_home:
            self._path.unlink(missing_ok=True)
