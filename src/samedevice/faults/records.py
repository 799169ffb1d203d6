"""A fault, as the call that suffers it shows it. Its cause lies elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

import torch
from torch import Tensor

from samedevice.watch.calls import Call


class Symptom(Enum):
    MISPLACED = auto()
    REPLICA_SOURCE = auto()
    MIXED_LISTS = auto()
    HOST_NEEDED = auto()
    PINNED = auto()
    GENERATOR = auto()
    GRADIENT = auto()
    LEGACY = auto()
    NO_KERNEL = auto()
    DTYPE = auto()
    DTYPE_IN_BACKWARD = auto()
    OVERFLOW = auto()
    AUTOCAST = auto()
    NOT_A_LEAF = auto()
    NO_PARAMETERS = auto()
    OPTIMIZER_STATE = auto()
    SAMPLE_DEVICES = auto()
    SAMPLE_DTYPES = auto()
    SAMPLE_MISFIT = auto()
    SAMPLE_FORM = auto()
    FORK = auto()
    MISSING_GPU = auto()
    SAVED_ON_MISSING_GPU = auto()
    COLLECTIVE = auto()
    DDP_MODEL = auto()
    SHARED_GPU = auto()


@dataclass(frozen=True)
class Fault:
    symptom: Symptom
    call: Call
    culprits: Sequence[Tensor] = ()
    device: torch.device | None = None
    """Where the culprits belong."""
    dtype: torch.dtype | None = None
    """What the culprits should be."""
    harmless: bool = False
    """This call happens to come out right, but another like it will not."""
    curable: bool = True
    caveat: str | None = None
    """Why a repair may not give the values of the fixed program."""

    @property
    def is_a_guess(self) -> bool:
        """Many other failures look like these, so only a cure that works is proof."""
        return self.symptom in (Symptom.DTYPE, Symptom.NO_KERNEL)

    def blames(self, tensor: Tensor) -> bool:
        return any(tensor is culprit for culprit in self.culprits)
