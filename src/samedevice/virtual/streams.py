"""Streams and events. All work runs at once, in the order of the calls."""

import threading
import time
from typing import Any, ClassVar

import torch
from torch import Tensor

from samedevice.rules import messages
from samedevice.virtual.machine import Machine, NotSimulatedError


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, Stream] = {}


class Streams:
    """The default and current stream of each virtual GPU."""

    active: "ClassVar[Streams | None]" = None

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self._defaults: dict[int, Stream] = {}
        self._current = _Current()

    def default(self, device: Any = None) -> "Stream":
        gpu = self.machine.named_gpu(device)
        if gpu.index not in self._defaults:
            self._defaults[gpu.index] = object.__new__(Stream).open(self, gpu.device, 0)
        return self._defaults[gpu.index]

    def current(self, device: Any = None) -> "Stream":
        index = self.machine.named_gpu(device).index
        return self._current.streams.get(index) or self.default(index)

    def set_current(self, stream: "Stream | None") -> None:
        if stream is not None:
            self.machine.thread.device = stream.device.index
            self._current.streams[stream.device.index] = stream


class Stream:
    real: ClassVar[Any] = torch.cuda.Stream

    def __new__(cls, device: Any = None, priority: int = 0, **options: Any) -> Any:
        streams = Streams.active
        if streams is None:  # a module that was imported meanwhile kept this class
            return cls.real(device, priority, **options)
        streams.machine.watch.handler.unchecked("the order of work between CUDA streams")
        return (
            super().__new__(cls).open(streams, streams.machine.named_gpu(device).device, priority)
        )

    def open(self, streams: Streams, device: torch.device, priority: int) -> "Stream":
        self._streams = streams
        self._outer: list[Any] = []
        self.device, self.device_index, self.priority = device, device.index, priority
        return self

    def __enter__(self) -> "Stream":
        self._outer.append(torch.cuda.stream(self))  # type: ignore[arg-type]
        self._outer[-1].__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._outer.pop().__exit__(*exception)

    def __repr__(self) -> str:
        return f"<virtual torch.cuda.Stream device={self.device}>"

    @property
    def cuda_stream(self) -> int:
        raise NotSimulatedError("Handing a CUDA stream to other code, as DLPack does,")

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Nothing is ever pending."""

    def wait_stream(self, stream: "Stream") -> None:
        """Nothing is ever pending."""

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False


class Event:
    real: ClassVar[Any] = torch.cuda.Event
    device: torch.device | None = None
    _streams: Streams
    _recorded_at: float | None = None

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        if Streams.active is None:
            return cls.real(*args, **kwargs)
        event = super().__new__(cls)
        event._streams = Streams.active
        return event

    def __init__(self, enable_timing: bool = False, *args: Any, **kwargs: Any) -> None:
        self._timed = enable_timing

    def record(self, stream: Stream | None = None) -> None:
        self.device = (stream or self._streams.current()).device
        self._recorded_at = time.perf_counter()

    def elapsed_time(self, end_event: "Event") -> float:
        if not (self._timed and end_event._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or end_event._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        self._streams.machine.watch.handler.unchecked("GPU timings (events measured the CPU)")
        return (end_event._recorded_at - self._recorded_at) * 1000

    def wait(self, stream: Stream | None = None) -> None:
        """Nothing is ever pending."""

    def synchronize(self) -> None:
        """Nothing is ever pending."""

    def query(self) -> bool:
        return True


def _for_any_device(real: type, virtual: Any) -> type:
    """Stands in for `torch.Stream` or `torch.Event`, which take the accelerator by default."""

    class StandIn(type):
        def __call__(cls, device: Any = None, **options: Any) -> Any:
            if cls.__base__ is not real:  # a subclass, of a module that was imported meanwhile
                return super().__call__(*([] if device is None else [device]), **options)
            is_ours = device is None or torch.device(device).type == "cuda"
            if not is_ours or Streams.active is None or "stream_id" in options:
                return real(device, **options) if device is not None else real(**options)
            return virtual(device=device, **options)

        def __instancecheck__(cls, value: Any) -> bool:
            return isinstance(value, (real, virtual))

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, (real, virtual))

    return StandIn(real.__name__, (real,), {"__module__": "torch"})


def _record_stream(tensor: Tensor, stream: Stream) -> None:
    if not tensor.is_cuda:
        raise NotImplementedError(
            messages.NO_BACKEND.format(operator="record_stream", backend="CPU")
        )


def simulate_streams(machine: Machine) -> None:
    patches, streams = machine.watch.patches, Streams(machine)
    patches.set(Streams, "active", streams)
    patches.set(torch.cuda, "Stream", Stream)
    patches.set(torch.cuda, "Event", Event)
    patches.set(torch, "Stream", _for_any_device(torch.Stream, Stream))
    patches.set(torch, "Event", _for_any_device(torch.Event, Event))
    patches.replace(torch.cuda, "default_stream", streams.default)
    for owner in (torch.cuda, torch.accelerator):
        patches.replace(owner, "current_stream", streams.current)
        patches.replace(owner, "set_stream", streams.set_current)
    # torch's argument parser refuses our streams before any mode sees the call.
    patches.replace(Tensor, "record_stream", _record_stream)
