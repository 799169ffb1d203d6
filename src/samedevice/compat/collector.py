"""In older releases, Python's collector wipes the attributes of a storage that is still in use.

That happens once a garbage cycle refers to the storage, as one does after `torch.save`.
"""

import ctypes
import gc
from typing import TypeVar

import torch

T = TypeVar("T")


def _wipes_storages() -> bool:
    with torch._C.DisableTorchFunction():
        tensor = torch.empty(1, device="cpu")
        cycle: list[object] = [tensor.untyped_storage()]
        vars(cycle[0])["note"] = True
        cycle.append(cycle)
        del cycle
        gc.collect(1)
        return "note" not in vars(tensor.untyped_storage())


WIPES_STORAGES = _wipes_storages()


def shielded(storage: T) -> T:
    """Nothing of ours on a storage refers back to it, so the collector need not see it."""
    if WIPES_STORAGES and gc.is_tracked(storage):
        ctypes.pythonapi.PyObject_GC_UnTrack(ctypes.py_object(storage))
    return storage
