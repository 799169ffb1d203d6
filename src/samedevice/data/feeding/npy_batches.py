"""Reads the .npy files of a `FileDataset` straight into their rows of a batch."""

import io
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from samedevice.data.batching.errors import Misfit
from samedevice.data.batching.joiner import Joiner
from samedevice.data.batching.memory import Allocate, as_bytes, private, torch_dtype
from samedevice.data.batching.provenance import Source, describe_sample, innermost
from samedevice.data.file_dataset import sample_files_of
from samedevice.data.files import npy
from samedevice.data.files.errors import LoadError
from samedevice.data.sample_files import SampleFiles
from samedevice.data.stacking import always_fits


class Unread(NamedTuple):
    """The samples of one batch, still in their files."""

    source: Source
    files: SampleFiles
    paths: dict[str, list[str]]

    @classmethod
    def of(cls, source: Source) -> Self | None:
        try:
            dataset, _ = innermost(source.dataset, source.indices[0])
            if (files := sample_files_of(dataset)) is None:
                return None
            indices = source.indices
            if dataset is not source.dataset:
                places = [innermost(source.dataset, index) for index in indices]
                if any(holder is not dataset for holder, _ in places):
                    return None
                indices = [index for _, index in places]
            paths = {field: [every[i] for i in indices] for field, every in files.paths.items()}
        except (LookupError, TypeError, ValueError):  # the usual way says which index is wrong
            return None
        return cls(source, files, paths)

    def sample(self, position: int, fields: list[str]) -> dict[str, Any]:
        try:
            return {f: self.files.read(f, self.paths[f][position]) for f in fields}
        except Exception as error:
            sample = describe_sample(self.source.dataset, self.source.indices[position])
            error.add_note(f"while reading {sample}")
            raise


class _Model(NamedTuple):
    """A file whose data is laid out as a row of a batch is."""

    header: bytes
    shape: tuple[int, ...]
    dtype: torch.dtype


class NpyBatches:
    def __init__(self) -> None:
        self._models: dict[str, _Model] = {}  # the next batch is mostly like the last

    def join(self, unread: Unread, joiner: Joiner, allocate: Allocate) -> tuple[Any, list[Misfit]]:
        stacked = {}
        for field, paths in unread.paths.items():
            if field not in unread.files.transforms:
                rows = self._stack(field, paths, allocate, joiner.dtype.of((field,)))
                if rows is not None:
                    stacked[field] = rows
        if joiner.skip_bad and len(stacked) < len(unread.paths):
            stacked = {}  # a sample may yet be left out
        rest = [field for field in unread.paths if field not in stacked]
        if not (rest or joiner.dtype.by_name or joiner.pad.by_name):
            return stacked, []
        samples = [unread.sample(n, rest) for n in range(len(unread.source.indices))]
        batch, misfits = joiner.join(samples, allocate, beside=[(field,) for field in stacked])
        if stacked:
            batch = {f: (stacked if f in stacked else batch)[f] for f in unread.paths}
        return batch, misfits

    def _stack(
        self, field: str, paths: Sequence[str], allocate: Allocate, wanted: torch.dtype | None
    ) -> Tensor | None:
        """None unless the files are sound and alike."""
        try:
            model = self._models.pop(field, None) or _as_model(paths[0])
            if model is None or not always_fits(model.dtype, wanted or model.dtype):
                return None
            batch = allocate((len(paths), *model.shape), wanted or model.dtype)
            if not (_fill if batch.dtype is model.dtype else _fill_casting)(batch, paths, model):
                return None
        except (OSError, LoadError):  # `load` will say what is wrong
            return None
        self._models[field] = model
        return batch


def _fill(batch: Tensor, paths: Sequence[str], model: _Model) -> bool:
    """Whether each file is like the model and has filled its row."""
    rows, header = as_bytes(batch).data, bytearray(len(model.header))
    size = len(rows) // len(paths)
    for n, path in enumerate(paths):
        count = _read(path, header, rows[n * size : (n + 1) * size])
        if count != len(header) + size or header != model.header:
            return False
    return True


def _fill_casting(batch: Tensor, paths: Sequence[str], model: _Model) -> bool:
    sample = private(model.shape, model.dtype)
    for row, path in zip(batch, paths, strict=True):
        if not _fill(sample, [path], model):
            return False
        row.copy_(sample)
    return True


def _as_model(path: str) -> _Model | None:
    with io.FileIO(path) as file:
        start = file.read(npy.PREFIX)
        header = npy.parse_header(start)
        header.check_size(os.fstat(file.fileno()).st_size)
    dtype = torch_dtype(header.dtype)
    if dtype is None or not header.nbytes or header.fortran_order or not header.dtype.isnative:
        return None
    return _Model(start[: header.offset], header.shape, dtype)


def _read(path: str, header: bytearray, data: memoryview) -> int:
    if not hasattr(os, "readv"):
        with io.FileIO(path) as file:
            return file.readinto(header) + file.readinto(data)
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.readv(descriptor, (header, data))
    finally:
        os.close(descriptor)
