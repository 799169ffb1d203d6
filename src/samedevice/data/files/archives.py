"""Reads zip files: those of `torch.save` and of `numpy.savez`."""

import struct
import zipfile
import zlib
from typing import Any

import torch

from samedevice.data.files import npy
from samedevice.data.files.arrays import read_npy, to_native_order
from samedevice.data.files.errors import LoadError
from samedevice.data.files.reading import Reading
from samedevice.data.files.recipes import expect
from samedevice.data.files.source import Source, require_memory
from samedevice.data.files.storages import Reference
from samedevice.data.files.unpickler import unpickle

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_BEST_DEFLATE_RATIO = 1032


def read_zip(source: Source, reading: Reading) -> Any:
    try:
        archive = zipfile.ZipFile(source.stream)
    except zipfile.BadZipFile as error:
        raise LoadError("it is truncated or damaged: its zip file has no directory") from error
    with archive:
        members = {
            name: member
            for member in archive.infolist()
            if not (name := member.filename.replace("\\", "/")).endswith("/")
            and not name.startswith("__MACOSX/")
            and not name.endswith(".DS_Store")
        }
        _check_sizes(list(members.values()), source, reading)
        pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
        if pickles:
            folder = min(pickles, key=len).removesuffix("data.pkl")
            records = {name.removeprefix(folder): member for name, member in members.items()}
            content = _Checkpoint(archive, records, source, reading).read()
        else:
            content = {
                name[:-4] if name.lower().endswith(".npy") else name: _array(
                    archive, member, reading
                )
                for name, member in members.items()
            }
    source.stream.seek(source.end)
    return content


def _check_sizes(members: list[zipfile.ZipInfo], source: Source, reading: Reading) -> None:
    expect(sum(member.compress_size for member in members) <= source.end, "its zip directory")
    unpacked = 0
    for member in members:
        what = f"the size of {member.filename!r}"
        if member.compress_type == zipfile.ZIP_STORED:
            expect(member.file_size == member.compress_size, what)
            continue
        if member.compress_type == zipfile.ZIP_DEFLATED:
            expect(member.file_size <= _BEST_DEFLATE_RATIO * member.compress_size, what)
        unpacked += member.file_size
    require_memory(unpacked)
    reading.earn(unpacked)


def _array(archive: zipfile.ZipFile, member: zipfile.ZipInfo, reading: Reading) -> Any:
    with archive.open(member) as stream:
        source = Source(stream, member.file_size)
        start = source.peek(npy.PREFIX)
        if not start.startswith(npy.MAGIC):
            raise LoadError(
                "it is a zip file, but not from torch.save or numpy.savez: it holds "
                f"{member.filename!r}; unpack it first"
            )
        if b"|O" in start:  # a pickle, and seeking back in a zip member starts it over
            return read_npy(Source.of(stream.read()), reading)
        array = read_npy(source, reading)
        # zipfile compares the checksum only at a member's end.
        expect(reading.headers_only or not stream.read(1), f"the size of {member.filename!r}")
        return array


class _Checkpoint:
    def __init__(
        self,
        archive: zipfile.ZipFile,
        records: dict[str, zipfile.ZipInfo],
        source: Source,
        reading: Reading,
    ) -> None:
        self.archive, self.records, self.source, self.reading = archive, records, source, reading
        self.storages: dict[str, torch.UntypedStorage] = {}
        self.order = self._whole("byteorder").decode() if "byteorder" in records else "little"

    def read(self) -> Any:
        if "constants.pkl" in self.records:
            raise LoadError("it is a TorchScript program, which is code; use `torch.jit.load`")
        expect(self.order in ("little", "big"), "its byte order")
        return unpickle(Source.of(self._whole("data.pkl")), self.reading, self._storage)

    def _storage(self, saved: Any) -> Any:
        reference = Reference.of(saved)
        if reference.key not in self.storages:
            record = self.records.get(f"data/{reference.key}")
            if record is None:
                raise LoadError(f"it is damaged: the storage {reference.key!r} is missing")
            expect(record.file_size == reference.nbytes, f"the size of storage {reference.key!r}")

            def fill(buffer: Any) -> None:
                self._fill(record, buffer)
                to_native_order(buffer, reference.dtype, self.order)

            storage = self.reading.storage(reference.nbytes, fill, reference.device)
            self.storages[reference.key] = storage
        return reference.wrap(self.storages[reference.key])

    def _whole(self, name: str) -> bytes:
        content = bytearray(self.records[name].file_size)
        self._fill(self.records[name], content)
        return bytes(content)

    def _fill(self, record: zipfile.ZipInfo, buffer: Any) -> None:
        what = repr(record.filename)
        if record.compress_type != zipfile.ZIP_STORED:
            with self.archive.open(record) as stream:
                Source(stream, record.file_size).fill(buffer, what)
            return
        # zipfile would copy it, and refuse the checksum of 0 that torch can be told to write.
        self.source.stream.seek(record.header_offset)
        magic, *lengths = _LOCAL_HEADER.unpack(self.source.read(_LOCAL_HEADER.size, what))
        expect(magic == b"PK\x03\x04", f"the header of {what}")
        self.source.skip(sum(lengths), what)
        self.source.fill(buffer, what)
        expect(not record.CRC or zlib.crc32(buffer) == record.CRC, f"the checksum of {what}")
