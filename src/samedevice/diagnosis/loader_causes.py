"""Causes of faults inside a DataLoader."""

from collections import Counter

import torch

from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.lines import sample_line
from samedevice.diagnosis.wording import dtype_name, listed
from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location
from samedevice.findings.records import Help
from samedevice.objects.walk import walk
from samedevice.watch.stack import locate


def pinned_sample(case: Case) -> Cause:
    return Cause(
        Rule.PINNED_GPU_TENSOR,
        case.line(),
        f"put on {case.tensor.device} here",
        Help("return CPU samples and move the batch in the loop, or drop `pin_memory`"),
        headline=f"a tensor on {case.tensor.device} is pinned, which only a CPU tensor can be",
    )


def _odd_samples(case: Case) -> tuple[str, Location | None]:
    """Which samples are the culprits, by their index in the dataset, and the dataset's own line."""
    fetch, batch = case.scene.fetch, case.fault.call.tensors
    if fetch is None:
        return "some samples", None
    positions = [i for i, sample in enumerate(batch) if case.fault.blames(sample)]
    if not fetch.indices or len(fetch.indices) != len(batch):
        return "some samples", sample_line(fetch.dataset)
    indices = listed([fetch.indices[position] for position in positions])
    field = (
        next((n.path for n in walk(fetch.samples[positions[0]]) if n.value is case.tensor), "")
        if fetch.samples
        else ""
    )
    samples = f"sample{'s' * (len(positions) > 1)} {indices}"
    return f"`{field}` of {samples}" if field else samples, sample_line(fetch.dataset)


def _line_in_dataset(case: Case, fallback: Location | None, dtype: bool) -> Location | None:
    """Collation itself turns arrays into tensors. Then no line of the dataset's is on the stack."""
    event = case.event(dtype)
    if event is None or not event.stack or locate(event.stack[0]) == case.scene.site:
        return fallback or case.scene.site
    return case.line(dtype)


def sample_devices(case: Case) -> Cause:
    odd, fallback = _odd_samples(case)
    loaded = (event := case.event()) is not None and event.root.operation == "load"
    return Cause(
        Rule.MIXED_SAMPLE_DEVICES,
        _line_in_dataset(case, fallback, dtype=False),
        "a saved tensor returns to the device that it was saved from"
        if loaded
        else f"put on {case.tensor.device} here",
        Help("return every sample on cpu, and move the batch in the loop"),
        headline=f"a batch mixes devices: {odd} on {case.tensor.device}, the rest on {case.fault.device}",
    )


def sample_dtypes(case: Case) -> Cause:
    odd, fallback = _odd_samples(case)
    batch = case.fault.call.tensors
    usual, first = Counter(s.dtype for s in batch).most_common(1)[0][0], batch[0].dtype
    if case.fault.harmless:
        outcome = "no value was lost this time, but one may be when another sample comes first"
    elif all(torch.can_cast(sample.dtype, first) for sample in batch):
        outcome = "values that do not fit change silently"
    else:
        outcome = "it fails if a later one cannot be cast"
    return Cause(
        Rule.MIXED_SAMPLE_DTYPES,
        _line_in_dataset(case, fallback, dtype=True),
        "the dtype is left to each sample",
        Help("cast every sample to one dtype here"),
        notes=(
            f"a worker stacks into the dtype of the first sample, here {dtype_name(first)}: {outcome}",
        ),
        headline=f"a batch mixes dtypes: {odd} in {dtype_name(case.tensor.dtype)}, the rest in {dtype_name(usual)}",
    )


def forked_worker(case: Case) -> Cause:
    fetch, site = case.scene.fetch, case.scene.site
    in_collation = fetch is not None and fetch.samples is not None
    return Cause(
        Rule.CUDA_IN_FORKED_WORKER,
        (sample_line(fetch.dataset) if fetch and in_collation else None) or site,
        "this sample is on the GPU" if in_collation else "",
        Help(
            'keep samples on cpu and move the batch in the loop, or use `multiprocessing_context="spawn"`'
        ),
        notes=("even `torch.cuda.is_available()` in the parent is enough to start CUDA",),
        headline="a forked process uses CUDA, which its parent has already started",
    )
