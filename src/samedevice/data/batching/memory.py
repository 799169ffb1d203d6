"""Where a batch is stacked."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from samedevice.compat.collation import shared_bytes

# Gives an uninitialised, contiguous tensor on the host.
Allocate = Callable[[tuple[int, ...], torch.dtype], Tensor]

_CPU = torch.device("cpu")


def private(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=_CPU)


def shared(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if size := math.prod(shape) * dtype.itemsize:
        return shared_bytes(size).view(dtype).view(shape)
    return private(shape, dtype)


@functools.lru_cache(maxsize=256)
def torch_dtype(dtype: np.dtype) -> torch.dtype | None:
    """Torch's name for a NumPy dtype of either byte order, if it has one."""
    if dtype.kind not in "biufc":
        return None
    return getattr(torch, dtype.name, None)
