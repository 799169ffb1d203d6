"""Reads the two formats that are a header and raw numbers: .npy and safetensors."""

import json
import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samedevice.data.files import npy
from samedevice.data.files.errors import LoadError
from samedevice.data.files.reading import Reading
from samedevice.data.files.recipes import are_sizes, expect
from samedevice.data.files.source import Source
from samedevice.data.files.unpickler import unpickle

_SAFETENSORS_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F4": "float4_e2m1fn_x2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def read_npy(source: Source, reading: Reading) -> Any:
    start = source.stream.read(12)
    rest = source.stream.read(max(npy.header_size(start) - len(start), 0))
    header = npy.parse_header(start + rest)
    if header.dtype.hasobject:
        return unpickle(source, reading)
    header.check_size(header.offset + source.left)
    if reading.headers_only:
        return np.broadcast_to(np.empty((), header.dtype), header.shape)
    array = np.ndarray(header.shape, header.dtype, order="F" if header.fortran_order else "C")
    if header.nbytes:
        source.fill(array.ravel("K").view(np.uint8), "an array")
    return array


def read_safetensors(source: Source, reading: Reading) -> dict[str, Tensor]:
    size = int.from_bytes(source.read(8, "its header"), "little")
    entries = json.loads(source.read(size, "its header"))
    entries.pop("__metadata__", None)
    source.require(max((e["data_offsets"][1] for e in entries.values()), default=0), "its data")
    tensors, position = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
        if entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise LoadError(f"{name!r} has the dtype {entry['dtype']!r}, which torch lacks")
        dtype, shape = getattr(torch, _SAFETENSORS_DTYPES[entry["dtype"]]), entry["shape"]
        expect(are_sizes(shape), f"the shape of {name!r}")
        if entry["dtype"] == "F4":  # torch counts pairs
            shape[-1] //= 2
        size = math.prod(shape) * dtype.itemsize
        expect(entry["data_offsets"] == [position, position + size], f"the size of {name!r}")
        position += size

        def fill(buffer: Any, dtype: torch.dtype = dtype) -> None:
            source.fill(buffer, "a tensor")
            to_native_order(buffer, dtype, "little")

        storage = reading.storage(size, fill, "cpu")
        tensors[name] = torch.empty(0, dtype=dtype, device=storage.device).set_(storage).view(shape)
    return tensors


def to_native_order(buffer: Any, dtype: torch.dtype, order: str) -> None:
    if order != sys.byteorder:
        width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
        np.frombuffer(buffer, f"u{width}").byteswap(inplace=True)
