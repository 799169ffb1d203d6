"""Gives a spawned process the same watch. A forked one inherits it."""

import multiprocessing.spawn
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from samedevice.compat.patches import Patches
from samedevice.runtime.healer import Healer
from samedevice.runtime.relay import Relay
from samedevice.runtime.session import handling, virtual_gpu_count, watching
from samedevice.runtime.strict import Strict
from samedevice.watch.mode import Watch
from samedevice.watch.stack import Stack, capture, launch, live_frames, locations

Scope = Callable[[], AbstractContextManager[object]]

_for_the_life_of_the_process = ExitStack()
_carried: list[Scope] = []


@contextmanager
def here_and_in_children(scope: Scope) -> Iterator[None]:
    """Enter `scope()` now, and in each process spawned meanwhile. It must pickle."""
    _carried.append(scope)
    try:
        with scope():
            yield
    finally:
        _carried.remove(scope)


class _Boot:
    """Travels in multiprocessing's preparation data, which a child unpickles before all else."""

    def __init__(self, watch: Watch) -> None:
        healer = watch.default_handler if isinstance(watch.default_handler, Healer) else None
        starter = tuple(locations(capture()))
        self._settings = (
            virtual_gpu_count(watch),
            starter,
            healer and (healer.sink, healer.adopts),
            tuple(_carried),
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return _boot, self._settings


def _boot(
    gpus: int | None, starter: Stack, healing: tuple[Relay, bool] | None, scopes: tuple[Scope, ...]
) -> None:
    *_, launch.outermost = live_frames()
    launch.stack = starter
    enter = _for_the_life_of_the_process.enter_context
    watch = enter(watching(gpus))
    enter(handling(watch, Healer(watch, *healing) if healing else Strict(watch)))
    enter(reaching_children(watch))
    for scope in scopes:
        enter(here_and_in_children(scope))


@contextmanager
def reaching_children(watch: Watch) -> Iterator[None]:
    def prepare(original: Any, name: str) -> dict[str, Any]:
        return {**original(name), "samedevice": _Boot(watch)}

    patches = Patches()
    patches.wrap(multiprocessing.spawn, "get_preparation_data", prepare)
    try:
        yield
    finally:
        patches.undo()
