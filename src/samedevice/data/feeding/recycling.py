"""Gives the memory of dropped batches to new ones."""

import math
import weakref
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from samedevice.data.batching import memory
from samedevice.data.batching.memory import Bytes

_SMALLEST = 1 << 17  # below this, the allocator does the same
_MOST_BLOCKS = 32
_ALIGNMENT = 64


@dataclass(eq=False)
class _Block:
    memory: Bytes
    lease: weakref.ref[Bytes]
    """The view that a storage holds. It lives as long as any tensor or array on that storage."""


class Recycler:
    """The allocator returns large blocks to the system, which must then map and zero each anew."""

    def __init__(self) -> None:
        self._blocks: deque[_Block] = deque(maxlen=_MOST_BLOCKS)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Recycler, ()

    def __call__(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < _SMALLEST:
            return memory.private(shape, dtype)
        whole = self._reclaim(size)
        tensor, lease = memory.on_bytes(whole, shape, dtype)
        self._blocks.append(_Block(whole, weakref.ref(lease)))
        return tensor

    def _reclaim(self, size: int) -> Bytes:
        unfit = None
        for block in reversed(self._blocks):  # the latest is the likeliest to be in the cache
            if block.lease() is None:
                if size <= len(block.memory) < 1.5 * size:
                    self._blocks.remove(block)
                    return block.memory
                unfit = block
        if unfit is not None:  # so that no more is kept than was once in use together
            self._blocks.remove(unfit)
        return _aligned(size)


def _aligned(size: int) -> Bytes:
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size]
