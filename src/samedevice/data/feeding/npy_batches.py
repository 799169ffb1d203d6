"""Reads the .npy files of a `FileDataset` straight into their rows of a batch."""

import io
import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from samedevice.data.batching.errors import Misfit
from samedevice.data.batching.joiner import Joiner
from samedevice.data.batching.memory import Allocate, as_bytes, torch_dtype
from samedevice.data.batching.provenance import Source, describe_sample, innermost
from samedevice.data.file_dataset import FileDataset
from samedevice.data.files import npy
from samedevice.data.files.errors import LoadError


class Unread(NamedTuple):
    """The samples of one batch, still in their files."""

    source: Source
    dataset: FileDataset
    files: list[dict[str, str]]

    @classmethod
    def of(cls, source: Source) -> Self | None:
        try:
            dataset, _ = innermost(source.dataset, source.indices[0])
            if getattr(type(dataset), "__getitem__", None) is not FileDataset.__getitem__:
                return None
            places = [innermost(source.dataset, index) for index in source.indices]
            if any(holder is not dataset for holder, _ in places):
                return None
            return cls(source, dataset, [dataset.files(index) for _, index in places])
        except (LookupError, TypeError):  # the usual way says which index is wrong
            return None

    def join(self, joiner: Joiner, allocate: Allocate) -> tuple[Any, list[Misfit]]:
        fields = [*self.files[0]]
        stacked = {}
        for field in fields:
            if field not in self.dataset._transforms:
                paths = [files[field] for files in self.files]
                if (rows := _read_rows(paths, allocate, joiner.dtype.of((field,)))) is not None:
                    stacked[field] = rows
        if joiner.skip_bad and len(stacked) < len(fields):
            stacked = {}  # a sample may yet be left out
        rest = [field for field in fields if field not in stacked]
        samples = [self._sample(n, rest) for n in range(len(self.files))] if rest else [{}]
        batch, misfits = joiner.join(samples, allocate, beside=[(field,) for field in stacked])
        if stacked:
            batch = {field: (stacked if field in stacked else batch)[field] for field in fields}
        return batch, misfits

    def _sample(self, position: int, fields: list[str]) -> dict[str, Any]:
        files = self.files[position]
        try:
            return {field: self.dataset._read(field, files[field]) for field in fields}
        except Exception as error:
            sample = describe_sample(self.source.dataset, self.source.indices[position])
            error.add_note(f"while reading {sample}")
            raise


def _read_rows(
    paths: Sequence[str], allocate: Allocate, wanted: torch.dtype | None
) -> Tensor | None:
    """None unless the files are sound, alike, and laid out as the batch is."""
    try:
        with io.FileIO(paths[0]) as file:
            start = file.read(npy.PREFIX)
            header = npy.parse_header(start)
            header.check_size(os.fstat(file.fileno()).st_size)
        dtype = torch_dtype(header.dtype)
        is_plain = header.nbytes and header.dtype.isnative and not header.fortran_order
        if dtype is None or wanted not in (None, dtype) or not is_plain:
            return None
        start = start[: header.offset]
        batch = allocate((len(paths), *header.shape), dtype)
        for path, row in zip(paths, as_bytes(batch).reshape(len(paths), -1), strict=True):
            with io.FileIO(path) as file:
                if file.read(len(start)) != start or file.readinto(row) != len(row):
                    return None
    except (OSError, LoadError):  # `load` will say what is wrong
        return None
    return batch
