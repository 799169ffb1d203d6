"""A dataset under audit, as pieces of work that any process can do."""

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from samedevice.data.auditing.file_source import FileReader
from samedevice.data.auditing.records import Sample
from samedevice.data.auditing.tally import Entry, Place, Tallies, Tally
from samedevice.data.batching.fields import FieldPath
from samedevice.data.batching.provenance import innermost
from samedevice.data.files.errors import LoadError
from samedevice.findings.location import installed_path

_OWN_FOLDER = str(Path(__file__).parents[2])
_NOT_THE_USERS = (_OWN_FOLDER, sysconfig.get_path("stdlib"), "<frozen", "/proc/", "/sys/")
_CUDA_AFTER_FORK = ("CUDA in forked subprocess", "CUDA error: initialization error")
_MOST_OPENED = 8
_opened: dict[str, None] = {}


class NeedsMainProcess(Exception):
    """A sample uses CUDA, which a forked worker cannot."""


class Indexed:
    """A dataset with a length. With a `reader`, the files behind its samples are read instead."""

    def __init__(
        self, dataset: Any, name: str, reader: FileReader | None, limit: int | None
    ) -> None:
        self.dataset, self.name, self._reader = dataset, name, reader
        self.count: int = len(dataset) if limit is None else min(len(dataset), limit)
        self.runs_user_code = reader is None and not isinstance(dataset, list | tuple)

    def items(self, shard: int, shards: int) -> Iterable[int]:
        return range(self.count * shard // shards, self.count * (shard + 1) // shards)

    def tally(self, indices: Iterable[int]) -> Tallies:
        tally, has_values = Tally(), self._reader is None
        for index in indices:
            _opened.clear()
            try:
                sample = self._read(index)
            except Exception as error:
                if get_worker_info() and any(text in str(error) for text in _CUDA_AFTER_FORK):
                    raise NeedsMainProcess from error
                path = error.path if isinstance(error, LoadError) else None
                place = Place(index, (path,) if path else tuple(_opened))
                tally.add_unreadable(place, _described(error))
            else:
                device_of = _device if has_values else lambda tensor: None
                tally.add(sample, [Place(index, tuple(_opened))], device_of, has_values)
                del sample
        return {"": tally}

    def _read(self, index: int) -> Any:
        if self._reader is None or not (files := _files_of(self.dataset, index)):
            return _sample(self.dataset, index)
        return {field: self._reader.read(path) for field, path in files.items()}

    def sample(self, entry: Entry, field: FieldPath) -> Sample:
        place, detail = entry
        assert isinstance(place, Place)
        files = _files_of(self.dataset, place.position)
        if field and field[0] in files:
            return Sample(place.position, [files[field[0]]], detail)
        opened = [path for path in place.opened if not installed_path(path)]
        return Sample(place.position, opened or [*files.values()], detail)


def tally_stream(samples: Iterable[Any]) -> Tally:
    """An iterable dataset has no way past a sample that raises."""
    tally = Tally()
    try:
        for index, sample in enumerate(samples):
            tally.add(sample, [Place(index)], _device)
    except Exception as error:
        tally.add_unreadable(Place(tally.count), f"{_described(error)}; this ended the iteration")
    return tally


def streamed_sample(entry: Entry, field: FieldPath) -> Sample:
    place, detail = entry
    assert isinstance(place, Place)
    return Sample(place.position, [], detail)


def watch_opened_files() -> None:
    """Learn which files each sample comes from. For workers only, as the hook cannot be removed."""

    def hook(event: str, args: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(args[0], str | Path) and len(_opened) < _MOST_OPENED:
            path = str(args[0])
            if not (path.startswith(_NOT_THE_USERS) or path.endswith(".py") or ".pyc" in path):
                _opened[path] = None

    sys.addaudithook(hook)


def _sample(dataset: Any, index: int) -> Any:
    takes_one = getattr(type(dataset), "__getitem__", None) not in (None, Dataset.__getitem__)
    if takes_one or not hasattr(dataset, "__getitems__"):
        return dataset[index]
    return dataset.__getitems__([index])[0]


def _files_of(dataset: Any, index: int) -> dict[Any, str]:
    """By field, the files of a sample, if its dataset tells them as `FileDataset` does."""
    try:
        source, inner = innermost(dataset, index)
        return {name: os.fspath(path) for name, path in source.files(inner).items()}
    except Exception:  # `files` may be missing, or something else of the user's
        return {}


def _device(tensor: Tensor) -> str:
    return str(tensor.device)


def _described(error: Exception) -> str:
    """The error in one line, and the last of the user's lines that it passed."""
    if isinstance(error, LoadError):
        return error.reason
    text = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        path = frame.f_code.co_filename
        if not (path.startswith(_NOT_THE_USERS) or installed_path(path)):
            return f"{text} (at {Path(path).name}:{line})"
    return text
