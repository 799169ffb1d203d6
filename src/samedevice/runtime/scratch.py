"""Keeps what a checked program saves over existing weights in a folder of its own."""

import hashlib
import io
import os
import shutil
import stat
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_LEGACY_TORCH_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def holds_weights(path: str) -> bool:
    """Whether torch or safetensors wrote the file or it pickles tensors, whatever it is called."""
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            return False
        with io.FileIO(path) as file:
            start = file.read(4096)
    except OSError:
        return False
    if start.startswith(b"PK\x03\x04"):
        return b"/data.pkl" in start[:512] or b"/data/" in start[:512]
    header_size = int.from_bytes(start[:8], "little")
    is_safetensors = start[8:9] == b"{" and 0 < header_size < 2**32
    # A pickled tensor holds a legacy save, which a large model's own attributes may push back.
    is_pickle = start.startswith(b"\x80") and (_LEGACY_TORCH_MAGIC in start or b"torch." in start)
    return is_safetensors or is_pickle


@dataclass(frozen=True)
class Scratch:
    """All its state is in `folder`, so that the processes of one run share it."""

    folder: Path
    started: float

    @classmethod
    def at(cls, folder: Path) -> "Scratch":
        return cls(folder, folder.stat().st_mtime)  # the clock of files lags the system's

    def _entry(self, path: str, kind: str) -> Path:
        name = os.fsencode(os.path.normcase(os.path.realpath(path)))
        return self.folder / f"{hashlib.sha256(name).hexdigest()[:32]}.{kind}"

    def holds(self, path: str) -> bool:
        return path.startswith(f"{self.folder}{os.sep}")

    def to_read(self, path: str) -> str:
        """The file with what the program last saved under this name."""
        copy = self._entry(path, "copy")
        return str(copy) if copy.exists() else path

    def to_write(self, path: str, is_weights: bool) -> str:
        """Where a write goes. With `is_weights`, it replaces no file that the run did not make."""
        if self.holds(path):
            return path
        try:
            found = Path(path).stat()
        except OSError:
            found = None
        if found is None or not found.st_size:
            with suppress(FileNotFoundError):  # the report has been written
                self._entry(path, "made").touch()
            return path
        is_protected = self.was_spared(path) or is_weights or holds_weights(path)
        if not is_protected or not stat.S_ISREG(found.st_mode) or self._made(path):
            return path
        self.spare(path)
        return str(self._entry(path, "copy"))

    def to_update(self, path: str) -> str:
        """Where a write goes that keeps what the file holds."""
        target = self.to_write(path, is_weights=False)
        if target != path and not Path(target).exists():
            shutil.copyfile(path, target)
        return target

    def must_stay(self, path: str) -> bool:
        """Whether deleting or renaming it would take away weights from before the run."""
        if self.holds(path) or Path(path).is_symlink():
            return False
        if self.was_spared(path):
            return Path(path).is_file()
        # By its age too, since a temporary file is made in ways that we do not see.
        is_older = holds_weights(path) and Path(path).stat().st_mtime < self.started
        return is_older and not self._made(path)

    def _made(self, path: str) -> bool:
        return self._entry(path, "made").exists()

    def spare(self, path: str) -> None:
        name = os.fsencode(os.path.abspath(path))  # noqa: PTH100  # as the program named it
        with io.FileIO(self._entry(path, "spared"), "w") as file:
            file.write(name)

    def was_spared(self, path: str) -> bool:
        return self._entry(path, "spared").exists()

    def spared(self) -> list[str]:
        return sorted(os.fsdecode(entry.read_bytes()) for entry in self.folder.glob("*.spared"))
