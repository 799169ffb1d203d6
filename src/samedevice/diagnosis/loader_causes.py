"""Causes of faults inside a DataLoader."""

from itertools import islice
from typing import Any

import numpy
import torch
from torch import Tensor
from torch.utils.data import Subset

from samedevice.compat.tensors import dtype_name
from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.lines import own_line, sample_line
from samedevice.diagnosis.remedies.samples import (
    kept_on_the_host,
    never_moved,
    no_moves_around,
    one_dtype,
)
from samedevice.diagnosis.wording import listed
from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location
from samedevice.findings.records import Help
from samedevice.objects.walk import Node, is_a, walk
from samedevice.watch.history import Kind, history_of
from samedevice.watch.stack import locate

_MOST_NODES = 1000  # a dataset may be a list of millions


def pinned_sample(case: Case) -> Cause:
    return Cause(
        Rule.PINNED_GPU_TENSOR,
        case.line(),
        f"put on {case.tensor.device} here",
        Help("return CPU samples and move the batch in the loop, or drop `pin_memory`"),
        headline=f"a tensor on {case.tensor.device} is pinned, which only a CPU tensor can be",
        remedies=kept_on_the_host(case.line()),
    )


def sample_devices(case: Case) -> Cause:
    event, device = case.event(), case.tensor.device
    if event is not None and event.root.kind is Kind.LOADED:
        text = "a saved tensor returns to the device that it was saved from"
    else:
        text = f"put on {device} here"
    mix = f"{_odd_samples(case)} on {device}, the rest on {case.fault.device}"
    return Cause(
        Rule.MIXED_SAMPLE_DEVICES,
        _line_in_dataset(case, dtype=False),
        text,
        Help("return every sample on cpu, and move the batch in the loop"),
        headline=f"a batch mixes devices: {mix}",
        remedies=kept_on_the_host(_line_in_dataset(case, dtype=False)),
    )


def sample_dtypes(case: Case) -> Cause:
    batch = case.fault.call.tensors
    first = batch[0].dtype
    usual = next(sample.dtype for sample in batch if not case.fault.blames(sample))
    if case.fault.harmless:
        outcome = "no value was lost this time, but one may be in another batch"
    elif all(torch.can_cast(sample.dtype, first) for sample in batch):
        outcome = "values that do not fit change silently"
    else:
        outcome = "a later one cannot be cast to it"
    odd = f"{_odd_samples(case)} in {dtype_name(case.tensor.dtype)}"
    return Cause(
        Rule.MIXED_SAMPLE_DTYPES,
        _line_in_dataset(case, dtype=True),
        "the dtype is left to each sample",
        Help("cast every sample to one dtype here"),
        notes=(f"a worker stacks into the first sample's dtype, {dtype_name(first)}: {outcome}",),
        headline=f"a batch mixes dtypes: {odd}, the rest in {dtype_name(usual)}",
        remedies=one_dtype(_line_in_dataset(case, dtype=True), _field(case), batch),
    )


def forked_worker(case: Case) -> Cause:
    fetch = case.scene.fetch
    values = (node.value for node in walk(fetch.samples if fetch else None))
    is_on_gpu = any(is_a(value, Tensor) and value.is_cuda for value in values)
    sample = sample_line(fetch.dataset) if fetch and is_on_gpu else None
    moves = _moves_of(fetch.dataset) if fetch else []
    in_dataset = no_moves_around(sample or case.scene.site) if fetch else ()
    has_no_code = fetch is not None and sample_line(fetch.dataset) is None
    origin = moves[0] if moves and has_no_code else sample
    return Cause(
        Rule.CUDA_IN_FORKED_WORKER,
        origin or case.scene.site,
        f"{'this sample' if sample else 'the dataset'} is on the GPU" if origin else "",
        Help("keep samples on cpu, and pin or move the batch in the main process, or use `spawn`"),
        notes=("even `torch.cuda.is_available()` in the parent is enough to start CUDA",),
        headline="a forked process uses CUDA, which its parent has already started",
        remedies=in_dataset + never_moved(moves),
    )


def _moves_of(dataset: Any) -> list[Location]:
    """The lines that put a dataset's own tensors on the GPU."""
    while is_a(dataset, Subset):
        dataset = dataset.dataset
    values = (node.value for node in islice(walk(getattr(dataset, "__dict__", ())), _MOST_NODES))
    histories = (history_of(value) for value in values if is_a(value, Tensor) and not value.is_cpu)
    lines = (own_line(history.placed.root) for history in histories if history)
    return list(dict.fromkeys(filter(None, lines)))


def _odd_samples(case: Case) -> str:
    """The culprits, by their field and their index in the dataset."""
    fetch, batch = case.scene.fetch, case.fault.call.tensors
    if not fetch or not fetch.samples or not fetch.indices or len(fetch.indices) != len(batch):
        return "some samples"
    positions = [position for position, sample in enumerate(batch) if case.fault.blames(sample)]
    indices = listed([fetch.indices[position] for position in positions])
    samples = f"samples {indices}" if len(positions) > 1 else f"sample {indices}"
    field = _field(case)
    return f"`{field.path}` of {samples}" if field and field.path else samples


def _field(case: Case) -> Node | None:
    """The culprit, where it lies in its sample."""
    samples = case.scene.fetch.samples if case.scene.fetch else None
    nodes = (node for sample in samples or () for node in walk(sample))
    return next((node for node in nodes if _is_source(node.value, case.tensor)), None)


def _is_source(value: object, tensor: Tensor) -> bool:
    if isinstance(value, numpy.ndarray):
        return tensor.is_cpu and value.ctypes.data == tensor.data_ptr()
    return value is tensor


def _line_in_dataset(case: Case, dtype: bool) -> Location | None:
    """Collation itself turns arrays into tensors. Then no line of the dataset's is on the stack."""
    event, fetch = case.event(dtype), case.scene.fetch
    if event is None or not event.stack or locate(event.stack[0]) == case.scene.site:
        return (sample_line(fetch.dataset) if fetch else None) or case.scene.site
    return case.line(dtype)
