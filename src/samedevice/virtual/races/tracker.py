"""Tells the detector what each call and each backward pass does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from samedevice.compat import seams
from samedevice.compat.tensors import graph_leaves, holder_of, in_backward, unwatched
from samedevice.diagnosis.wording import function_name
from samedevice.rules import waits
from samedevice.virtual.machine import Machine
from samedevice.virtual.races.detector import Detector
from samedevice.virtual.races.effects import (
    Effects,
    effects_of,
    gpu_of,
    is_basic,
    is_copied_directly,
    is_non_blocking,
    is_pinned,
    leaves_memory_unset,
)
from samedevice.virtual.races.records import Lane, Use
from samedevice.watch.calls import Args, Call, Kwargs, Runner, name_of
from samedevice.watch.history import Event, Kind, next_serial

_MAY_WAIT = waits.ALWAYS | waits.CONVERTERS | waits.COPIES | waits.INDEXING | {"where"}


class Tracker:
    def __init__(self, machine: Machine, detector: Detector, lane: Callable[[int], Lane]) -> None:
        self._machine, self._detector, self._lane = machine, detector, lane
        self._lanes_with_graphs: set[Lane] = set()
        patches = machine.watch.patches
        patches.wrap(*seams.RUN_ENGINE, self._run_engine)
        patches.wrap(UntypedStorage, "copy_", self._copy_storage)
        patches.wrap(torch.serialization, "location_tag", self._save_storage)

    def around(self, func: Any, runner: Runner) -> Runner:
        """Follows no more than the program's use of streams and copies so far calls for."""
        name, detector = name_of(func), self._detector

        def follow(func: Any, args: Args, kwargs: Kwargs) -> Any:
            result = runner(func, args, kwargs)
            with self._step():
                self._note(Call(func, args, kwargs, runner), result)
            return result

        def follow_the_host(func: Any, args: Args, kwargs: Kwargs) -> Any:
            concerns_host = _concerns_host(args) or (kwargs and _concerns_host(kwargs.values()))
            return (follow if concerns_host else runner)(func, args, kwargs)

        def note_that_it_waits(func: Any, args: Args, kwargs: Kwargs) -> Any:
            result = runner(func, args, kwargs)
            detector.settled = next_serial()
            return result

        def index(func: Any, args: Args, kwargs: Kwargs) -> Any:
            return (runner if is_basic(args[1]) else note_that_it_waits)(func, args, kwargs)

        def copy(func: Any, args: Args, kwargs: Kwargs) -> Any:
            if kwargs.get("non_blocking") or bool in map(type, args):
                return follow(func, args, kwargs)
            result = runner(func, args, kwargs)
            detector.settled = next_serial()
            return result

        may_wait = name in _MAY_WAIT or leaves_memory_unset(name)
        if detector.has_side_streams or (detector.is_active and may_wait) or name == "numpy":
            return follow
        if detector.is_active:
            return follow_the_host
        if name in waits.COPIES:
            return copy
        return index if name in waits.INDEXING else note_that_it_waits if may_wait else runner

    @contextmanager
    def _step(self) -> Iterator[None]:
        with self._machine.watch.handler.analysing(), self._detector.lock, unwatched():
            yield

    def _note(self, call: Call, result: Any) -> None:
        detector = self._detector
        if call.name == "numpy" and is_pinned(call.args[0]):
            detector.lend_to_numpy(call.args[0], result, Use(None, _line(call), False))
        elif call.name == "numpy" and (gpu := gpu_of(call.args[0])) is not None:
            detector.join(None, [self._lane(gpu)])
        elif effects := effects_of(call, result):
            gpus = map(gpu_of, (*effects.reads, *effects.writes, *effects.made))
            lanes = [self._lane(gpu) for gpu in dict.fromkeys(gpus) if gpu is not None]
            if len(lanes) > 1:
                detector.barrier(lanes)
            if not in_backward():  # where the engine, and not the thread, chooses the stream
                self._touch(call, effects, next(iter(lanes), None))
            if len(lanes) > 1:
                detector.barrier(lanes)
            if lanes and effects.waits:
                detector.join(None, lanes)
            elif leaves_memory_unset(call.name) or not detector.is_active:
                detector.settle()

    def _touch(self, call: Call, effects: Effects, lane: Lane | None) -> None:
        detector, follows_gpu = self._detector, self._detector.has_side_streams
        uses = [(t, False) for t in effects.reads] + [(t, True) for t in effects.writes]
        uses = [use for use in uses if is_pinned(use[0]) or (follows_gpu and _on_gpu(use[0]))]
        made = [(t, gpu) for t in effects.made if follows_gpu and (gpu := gpu_of(t)) is not None]
        if not uses and not made:
            return
        line = _line(call)
        for tensor, gpu in made:
            detector.allocate(tensor, self._lane(gpu), line)
            if tensor.grad_fn is not None:
                self._lanes_with_graphs.add(self._lane(gpu))
        for tensor, writes in uses:
            is_queued = _on_gpu(tensor) or (
                call.name in waits.COPIES and is_copied_directly(tensor)
            )
            use = Use(lane if is_queued else None, line, writes)
            detector.touch(tensor, use, exact=tensor is not effects.partly)
        if (
            lane is not None
            and call.name in waits.COPIES
            and is_non_blocking(call.args, call.kwargs)
        ):
            detector.activate()

    def _run_engine(self, original: Any, outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Each node runs on the stream of its forward call, ordered against the caller's."""
        if not self._detector.has_side_streams:
            return original(outputs, *args, **kwargs)
        gpus = range(self._machine.count)
        lanes = list({*self._lanes_with_graphs, *map(Lane, gpus), *map(self._lane, gpus)})
        leaves = []
        with self._step():
            self._detector.barrier(lanes)
            if kwargs.get("accumulate_grad") and not any(map(bool, args[3:4])):  # no `inputs=`
                leaves = graph_leaves(outputs)
        try:
            return original(outputs, *args, **kwargs)
        finally:
            with self._step():
                self._detector.barrier(lanes)
                self._write_gradients(leaves)

    def _write_gradients(self, leaves: list[Tensor]) -> None:
        line = Event(Kind.DERIVED, "`backward`")
        for leaf in leaves:
            if leaf.grad is not None and (gpu := gpu_of(leaf)) is not None:
                self._detector.touch(leaf.grad, Use(self._lane(gpu), line, True))

    def _copy_storage(self, original: Any, target: Any, source: Any, /, *a: Any, **k: Any) -> Any:
        """Saving and loading copy storages, and wait for the copy."""
        with self._step():
            blocks = filter(None, (getattr(storage, "block", None) for storage in (target, source)))
            if lanes := [self._lane(block.gpu.index) for block in blocks]:
                self._detector.join(None, lanes)
        return original(target, source, *a, **k)

    def _save_storage(self, original: Any, storage: Any) -> Any:
        if self._detector.is_active and hasattr(storage, "memory"):
            with self._step():
                whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
                lane = None if (gpu := gpu_of(whole)) is None else self._lane(gpu)
                self._detector.touch(whole, Use(lane, Event(Kind.DERIVED, "`save`"), False))
        return original(storage)


def _concerns_host(values: Iterable[Any]) -> bool:
    """Whether a call may touch pinned memory, or make the host wait."""
    for value in values:
        if isinstance(value, Tensor):
            with unwatched():
                if getattr(holder_of(value), "block", None) is None or not value.dim():
                    return True
        elif type(value) in (list, tuple) and _concerns_host(value):
            return True
    return False


def _on_gpu(tensor: Tensor) -> bool:
    return gpu_of(tensor) is not None


def _line(call: Call) -> Event:
    return Event(Kind.DERIVED, function_name(call))
