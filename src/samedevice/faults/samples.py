"""Faults among the samples that go into one batch."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from samedevice.data.stacking import common_dtype, survives_cast
from samedevice.faults.placement import destination
from samedevice.faults.records import Fault, Symptom
from samedevice.watch.calls import Call
from samedevice.watch.history import CPU, Kind, history_of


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
