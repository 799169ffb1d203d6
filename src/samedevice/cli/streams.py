"""Where a report goes, whatever the program does to `sys.stderr` and the working directory."""

import os
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path

from samedevice.cli.usage import UsageError
from samedevice.report.excerpt import Line
from samedevice.report.text import write


class Terminal:
    """Our own handle on standard error."""

    def __init__(self, colour: str = "auto") -> None:
        self._process, self._colour = os.getpid(), colour
        encoding = sys.stderr.encoding
        self._stream = os.fdopen(os.dup(2), "w", encoding=encoding, errors="backslashreplace")

    @property
    def is_ours(self) -> bool:
        """False in a child of `os.fork`, which runs on into our code when the program ends."""
        return os.getpid() == self._process

    @property
    def is_interactive(self) -> bool:
        return self._stream.isatty()

    def show(self, lines: Iterable[Line]) -> None:
        write(lines, self._stream, self._colour)

    def show_text(self, text: str) -> None:
        self._stream.write(text)
        self._stream.flush()

    def close(self) -> None:
        self._stream.close()


class OutputFile:
    """Tried before the run and left as it is until the run has ended."""

    def __init__(self, name: str, program: str) -> None:
        self._name, self._path = name, Path(name).absolute()
        try:
            existed = self._path.exists()
            if existed and Path(program).exists() and self._path.samefile(program):
                raise UsageError(f"--output {name} would overwrite the script")
            if not existed:  # under another name, as several ranks may be trying at once
                tempfile.TemporaryFile(dir=self._path.resolve().parent).close()
            elif not self._path.is_fifo():
                self._path.open("a").close()
        except OSError as error:
            raise self._unwritable(error) from None

    def write(self, text: str) -> None:
        try:
            self._path.write_text(text, encoding="utf-8", errors="backslashreplace")
        except OSError as error:
            raise self._unwritable(error) from None

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(f"cannot write {self._name}: {error.strerror}")
