"""Faults among the samples that go into one batch."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from samedevice.data.batching import memory
from samedevice.data.batching.errors import Misfit
from samedevice.data.batching.joiner import Joiner
from samedevice.data.stacking import common_dtype, survives_cast
from samedevice.faults.placement import destination
from samedevice.faults.records import Fault, Symptom
from samedevice.objects.walk import walk
from samedevice.watch.calls import Call
from samedevice.watch.history import CPU, Kind, history_of

# Faults of devices and dtypes are found as each field is stacked, and are none of the batch's.
_ABOUT_STACKING = re.compile(r"device|CUDA|can't be cast|Promotion|shared memory|shm|nested|sparse")


def refused_by_collation(call: Call, error: Exception) -> Fault | None:
    samples = call.args[0]
    if not isinstance(samples, list | tuple) or not samples or _ABOUT_STACKING.search(str(error)):
        return None
    if not isinstance(error, RuntimeError | TypeError | ValueError | LookupError):
        return None
    if misfit_among(samples):
        return Fault(Symptom.SAMPLE_MISFIT, call, curable=False)
    return Fault(Symptom.SAMPLE_FORM, call) if next(odd_forms(samples), None) else None


def misfit_among(samples: Sequence[Any]) -> Misfit | None:
    """Why no collation could stack these samples as they are."""
    try:
        Joiner().join(samples, memory.private)
    except Misfit as misfit:
        return misfit.with_traceback(None)
    return None


def odd_forms(samples: Sequence[Any]) -> Iterator[tuple[int, str, str]]:
    """The values that torch's collation cannot take: the sample's position, the path, and why."""
    first = {node.path: node.value for node in walk(samples[0])}
    for position, sample in enumerate(samples):
        for node in walk(sample):
            if form := _odd_form(node.value, first.get(node.path)):
                yield position, node.path, form


def _odd_form(value: object, first: object) -> str | None:
    if isinstance(value, numpy.ndarray):
        if value.dtype.hasobject:
            return "an array of dtype object"
        if not value.dtype.isnative:
            return "an array in the other byte order"
        if any(stride < 0 for stride in value.strides):
            return "an array with a negative stride"
        if any(stride % value.itemsize for stride in value.strides):
            return "a column of a structured array"
    if isinstance(first, Tensor) and isinstance(value, numpy.ndarray | numpy.generic | int | float):
        return f"of type {type(value).__name__} where the first sample has a tensor"
    return None


def mixed_devices(call: Call, samples: Sequence[Tensor]) -> Fault | None:
    if len({sample.device for sample in samples}) < 2:
        return None
    on_host = [sample for sample in samples if sample.is_cpu]
    # Samples belong on the host, unless the dataset keeps most on a GPU and makes the rest anew.
    by_design = 2 * len(on_host) < len(samples) and all(map(_was_made, on_host))
    device = destination(samples) if by_design else CPU
    return Fault(Symptom.SAMPLE_DEVICES, call, [s for s in samples if s.device != device], device)


def _was_made(sample: Tensor) -> bool:
    history = history_of(sample)
    return history is not None and history.placed.root.kind is Kind.MADE


def mixed_dtypes(call: Call, samples: Sequence[Tensor]) -> Fault | None:
    """A worker stacks into the dtype of the first sample. The main process promotes."""
    counts = Counter(sample.dtype for sample in samples)
    if len(counts) < 2 or get_worker_info() is None:
        return None
    first = samples[0].dtype
    losers = [
        s for s in samples if not (torch.can_cast(s.dtype, first) and survives_cast(s, first))
    ]
    usual = counts.most_common(1)[0][0]
    culprits = [sample for sample in samples if sample.dtype is not usual]
    if not losers:
        return Fault(Symptom.SAMPLE_DTYPES, call, culprits, dtype=first, harmless=True)
    dtype = common_dtype(samples)
    return Fault(Symptom.SAMPLE_DTYPES, call, culprits, dtype=dtype, curable=dtype is not None)
