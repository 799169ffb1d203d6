"""Cuts every pass over a DataLoader short, so that a check reaches validation and saving."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from samedevice.compat import passes, seams
from samedevice.compat.patches import Patches


@contextmanager
def short_passes(steps: int, witness: Path) -> Iterator[None]:
    """The file `witness` is made when a pass is cut, in whichever process."""
    taken: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def note_cut() -> None:
        with suppress(FileNotFoundError):  # the report has been written
            witness.touch()

    def next_batch(original: Any, iterator: Any) -> Any:
        if taken.get(iterator, 0) >= steps:
            if not _is_spent(iterator, steps):
                note_cut()
            raise StopIteration(f"samedevice's --steps {steps} has ended this pass")
        batch = original(iterator)
        taken[iterator] = taken.get(iterator, 0) + 1
        return batch

    def restart(original: Any, iterator: Any, /, *args: Any, **kwargs: Any) -> Any:
        taken.pop(iterator, None)
        return original(iterator, *args, **kwargs)

    def length(original: Any, loader: Any) -> int:
        # Trainers and schedulers tell the end of an epoch by this.
        batches: int = original(loader)
        if batches > steps:
            note_cut()
        return min(batches, steps)

    patches = Patches()
    patches.wrap(*seams.NEXT_BATCH, next_batch)
    patches.wrap(*passes.RESTART, restart)
    patches.wrap(DataLoader, "__len__", length)
    try:
        yield
    finally:
        patches.undo()


def _is_spent(iterator: Any, steps: int) -> bool:
    try:
        return len(iterator) <= steps
    except TypeError:  # an iterable dataset
        return False
