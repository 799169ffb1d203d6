"""Gives every child process the same watch. A forked one inherits it."""

import atexit
import multiprocessing.spawn
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

from samedevice.compat import distributed
from samedevice.compat.patches import Patches
from samedevice.runtime.commands import follow_commands, inherited_settings
from samedevice.runtime.healer import Healer
from samedevice.runtime.relay import Relay
from samedevice.runtime.session import handling, virtual_gpu_count, watching
from samedevice.runtime.strict import Strict
from samedevice.runtime.totals import Totals
from samedevice.watch.mode import Watch
from samedevice.watch.stack import Stack, capture, launch, live_frames, locations

Scope = Callable[[], AbstractContextManager[object]]

_for_the_life_of_the_process = ExitStack()
_carried: list[Scope] = []
_concluding_processes: set[int] = set()


@contextmanager
def here_and_in_children(scope: Scope) -> Iterator[None]:
    """Enter `scope()` now, and in each process spawned meanwhile. It must pickle."""
    _carried.append(scope)
    try:
        with scope():
            yield
    finally:
        _carried.remove(scope)


class _Settings(NamedTuple):
    gpus: int | None
    healing: tuple[Any, bool] | None
    scopes: tuple[Scope, ...]


def _settings(watch: Watch) -> _Settings:
    healer = watch.default_handler
    healing = (healer.sink, healer.adopts) if isinstance(healer, Healer) else None
    return _Settings(virtual_gpu_count(watch), healing, tuple(_carried))


def _boot(settings: _Settings) -> Watch:
    enter = _for_the_life_of_the_process.enter_context
    watch = enter(watching(settings.gpus))
    enter(handling(watch, Healer(watch, *settings.healing) if settings.healing else Strict(watch)))
    enter(reaching_children(watch))
    for scope in settings.scopes:
        enter(here_and_in_children(scope))
    return watch


def boot_command() -> None:
    """For a Python that `subprocess` has started, and that has just imported torch."""
    watch, ending = _boot(inherited_settings()), ExitStack()
    ending.enter_context(_concluding(watch))
    atexit.register(ending.close)


def _boot_spawned(settings: _Settings, starter: Stack) -> None:
    *_, launch.outermost = live_frames()
    launch.stack = starter
    _boot(settings)


class _Boot:
    """Travels in multiprocessing's preparation data, which a child unpickles before all else."""

    def __init__(self, watch: Watch) -> None:
        self._arguments = _settings(watch), tuple(locations(capture()))

    def __reduce__(self) -> tuple[Any, ...]:
        return _boot_spawned, self._arguments


@contextmanager
def _concluding(watch: Watch) -> Iterator[None]:
    """Around the life of a child: some findings, and its totals, are known only at the end."""
    healer, totals, is_first = watch.default_handler, Totals(watch), _is_first_to_conclude()
    try:
        yield
    finally:
        if is_first and isinstance(healer, Healer) and isinstance(healer.sink, Relay):
            healer.conclude()
            healer.sink.add_totals(totals.so_far())


def _is_first_to_conclude() -> bool:
    is_first = os.getpid() not in _concluding_processes
    _concluding_processes.add(os.getpid())
    return is_first


@contextmanager
def reaching_children(watch: Watch) -> Iterator[None]:
    def prepare(original: Any, name: str) -> dict[str, Any]:
        return {**original(name), "samedevice": _Boot(watch)}

    def run_process(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _concluding(watch):
            return original(*args, **kwargs)

    def join_group(original: Any, group: Any) -> None:
        original(group)
        if group is not None and group.size() > 1:
            patches.set(Relay, "rank", group.rank())

    patches = Patches()
    patches.wrap(multiprocessing.spawn, "get_preparation_data", prepare)
    patches.wrap(*distributed.RUN_PROCESS, run_process)
    if distributed.c10d:
        patches.wrap(*distributed.SET_DEFAULT_GROUP, join_group)
    follow_commands(patches, lambda: _settings(watch))
    try:
        yield
    finally:
        patches.undo()
