"""Says which sample of a dataset is meant, and which files it comes from."""

import bisect
import inspect
import io
import operator
import os
import traceback
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from torch.utils.data import ConcatDataset, Subset

from samedevice.compat.frames import running_fetch
from samedevice.objects.walk import is_a

_MOST_SHOWN = 8


class Source(NamedTuple):
    """Where the samples of a batch come from."""

    dataset: Any
    indices: Sequence[Any]


class StandIn:
    """Reads `dataset` for a DataLoader, and has no place in a message."""

    dataset: Any


def source_of(samples: Sequence[Any], asker: str) -> Source | None:
    """A collate function is not told the samples' indices, but its DataLoader has them.

    Only the direct caller of `asker`, a module or a package, counts: a function in between may
    have dropped or sorted samples.
    """
    caller = inspect.currentframe()
    while caller and caller.f_globals.get("__name__", "").startswith((__name__, asker)):
        caller = caller.f_back
    fetch = running_fetch([caller] if caller else [])
    if fetch is None or fetch.indices is None or len(fetch.indices) != len(samples):
        return None
    return Source(fetch.dataset, fetch.indices)


def innermost(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset behind any subsets and concatenations, and the sample's index there."""
    while True:
        getitem = getattr(type(dataset), "__getitem__", None)
        if getitem is Subset.__getitem__:
            dataset, index = dataset.dataset, dataset.indices[index]
        elif getitem is ConcatDataset.__getitem__:
            index = range(len(dataset))[index]
            part = bisect.bisect_right(dataset.cumulative_sizes, index)
            start = dataset.cumulative_sizes[part - 1] if part else 0
            dataset, index = dataset.datasets[part], index - start
        else:
            return dataset, index


def describe_sample(dataset: Any, index: Any, field: Any = None) -> str:
    """Such as `sample 21 (scans/21.npy)`. With a `field`, only that field's file is named."""
    return _with_details(index, _details(dataset, index, field))


def describe_failure(dataset: Any, index: Any, error: BaseException) -> str:
    """The same, with the file that the failing code had at hand if the dataset names none."""
    details = _details(dataset, index, None)
    at_hand = [path for path in _files_at_hand(error) if path not in details]
    return _with_details(index, details + at_hand)


def _with_details(index: Any, details: list[str]) -> str:
    return f"sample {_shown(index)}" + (f" ({', '.join(details)})" if details else "")


def _details(dataset: Any, index: Any, field: Any) -> list[str]:
    dataset = dataset.dataset if isinstance(dataset, StandIn) else dataset
    try:
        source, inner = innermost(dataset, index)
        files = source.files(inner) if callable(getattr(source, "files", None)) else None
    except Exception:  # the index itself may be what is wrong
        source, files = dataset, None
    details = []
    if source is not dataset:
        details.append(f"sample {_shown(inner)} of the {type(source).__name__}")
    if isinstance(files, Mapping):
        details += map(str, [files[field]] if field in files else files.values())
    return details


def _files_at_hand(error: BaseException) -> list[str]:
    """The files in the variables of the innermost frame that has any."""
    for frame, _ in reversed([*traceback.walk_tb(error.__traceback__)][1:]):
        values = frame.f_locals.values()
        names = [getattr(v, "name", None) if is_a(v, io.IOBase) else v for v in values]
        paths = dict.fromkeys(str(name) for name in names if is_a(name, (str, PurePath)))
        if found := [p for p in paths if os.path.isfile(p) and not p.endswith(".py")]:  # noqa: PTH113
            return found[:_MOST_SHOWN]
    return []


def describe_samples(dataset: Any, indices: Sequence[Any], field: Any = None) -> str:
    shown = [describe_sample(dataset, index, field) for index in indices[:_MOST_SHOWN]]
    more = len(indices) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def _shown(index: Any) -> str:
    try:
        return str(operator.index(index))
    except TypeError:
        return repr(index)
