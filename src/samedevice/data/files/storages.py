"""How a `torch.save` pickle refers to a storage, and the format from before torch 1.6."""

from typing import Any, NamedTuple

import torch
from torch import UntypedStorage

from samedevice.compat.serialization import typed
from samedevice.data.files.arrays import to_native_order
from samedevice.data.files.errors import LoadError
from samedevice.data.files.reading import REFUSED, Reading
from samedevice.data.files.recipes import KNOWN, are_sizes, expect
from samedevice.data.files.source import Source
from samedevice.data.files.unpickler import unpickle

_LEGACY_VERSION = 1001


class Reference(NamedTuple):
    key: str
    dtype: torch.dtype
    is_typed: bool
    device: str
    nbytes: int

    @classmethod
    def of(cls, saved: Any) -> "Reference":
        expect(type(saved) is tuple and len(saved) >= 5 and saved[0] == "storage", "a storage")
        kind, key, device, count = saved[1:5]
        dtype = torch.uint8 if kind is UntypedStorage else kind
        expect(isinstance(dtype, torch.dtype) and are_sizes([count]), "a storage")
        expect(type(key) in (str, int) and type(device) is str, "a storage")
        return cls(str(key), dtype, dtype is kind, device, count * dtype.itemsize)

    def wrap(self, storage: UntypedStorage) -> Any:
        return typed(storage, self.dtype) if self.is_typed else storage


class _Skimming(Reading):
    """Builds nothing, and passes over classes."""

    def find(self, module: str, name: str) -> Any:
        return KNOWN.get(f"{module}.{name}", REFUSED)

    def call(self, function: Any, args: Any) -> Any:
        return REFUSED

    def new(self, cls: Any, args: Any, kwargs: Any) -> Any:
        return REFUSED


def read_legacy(source: Source, reading: Reading) -> Any:
    """Five pickles, and then the storages. These are read first, so that tensors can be checked."""
    skimming = _Skimming(lambda *_: None, reading.device, reading.allowance)
    _, version, _ = (unpickle(source, skimming) for _ in range(3))
    expect(version == _LEGACY_VERSION, "its version")
    references: dict[str, Reference] = {}

    def note(saved: Any) -> Any:
        if saved[0] != "module":
            reference = Reference.of(saved)
            references.setdefault(reference.key, reference)
        return REFUSED

    start = source.stream.tell()
    unpickle(source, skimming, note)
    keys = unpickle(source, skimming)
    expect(type(keys) is list and all(type(key) in (str, int) for key in keys), "its storages")
    expect(sorted(map(str, keys)) == sorted(references), "its list of storages")
    source.require(sum(8 + reference.nbytes for reference in references.values()), "its data")
    storages = {str(key): _storage(source, reading, references[str(key)]) for key in keys}

    def resolve(saved: Any) -> Any:
        if saved[0] == "module":  # a class, with the source code that it had
            return saved[1]
        reference = Reference.of(saved)
        storage = storages[reference.key]
        if len(saved) > 5 and saved[5] is not None:  # before torch 0.4, a storage could be a view
            _, first, count = saved[5]
            width = reference.dtype.itemsize
            storage = storage[first * width : (first + count) * width]
        return reference.wrap(storage)

    end = source.stream.tell()
    source.stream.seek(start)
    content = unpickle(source, reading, resolve)
    source.stream.seek(end)
    return content


def _storage(source: Source, reading: Reading, reference: Reference) -> UntypedStorage:
    count = int.from_bytes(source.read(8, "a storage"), "little")
    if count * reference.dtype.itemsize != reference.nbytes:
        raise LoadError(f"it is damaged: storage {reference.key!r} has two different sizes")
    end = source.stream.tell() + reference.nbytes

    def fill(buffer: Any) -> None:
        source.fill(buffer, "a storage")
        to_native_order(buffer, reference.dtype, "little")

    storage = reading.storage(reference.nbytes, fill, reference.device)
    source.stream.seek(end)
    return storage
