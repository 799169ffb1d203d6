"""Feeds the state machine with tensors and streams, and reports what it finds."""

import threading
import weakref
import zlib
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samedevice.compat.tensors import holder_of
from samedevice.findings.records import Finding
from samedevice.rules.ordering import MOST_ACCESSES, THE_HOST, Access, Buffer, Ordering
from samedevice.rules.regions import Region
from samedevice.virtual.machine import Machine
from samedevice.virtual.races import causes
from samedevice.virtual.races.records import Lane, Mark, Use, Wait
from samedevice.watch.history import Event, Kind, next_serial


class _Memory(Buffer[Use]):
    """Lives on a storage, and so dies with it."""

    made: Event | None = None
    lent_to_numpy = False
    last_upload: tuple[Access[Use], int] | None = None

    def __init__(self, home: Lane | None, freed: "deque[_Memory]") -> None:
        super().__init__(home)
        self.freed = freed

    def __del__(self) -> None:
        # This may run inside any step of the state machine, so it only leaves a note.
        if any(access.stream != self.home for access in self.accesses):
            self.freed.append(self)


class _Loan(NamedTuple):
    """An array over a download that is still pending. It may or may not be read in time."""

    array: Callable[[], Any]
    download: Access[Use]
    use: Use


class Detector:
    def __init__(self, machine: Machine) -> None:
        self.is_active = False
        self.has_side_streams = False
        self.lock = threading.RLock()
        self._watch, self._gpus = machine.watch, machine.gpus
        self._ordering: Ordering[Use] = Ordering()
        self._freed: deque[_Memory] = deque(maxlen=MOST_ACCESSES)
        self._loans: deque[_Loan] = deque(maxlen=MOST_ACCESSES)
        self._last_waits: dict[Lane | None, Wait] = {}
        # Until the first side stream no kernel is followed. Those that made the tensors numbered
        # between these two may still have been running then.
        self.settled = self._unsettled = 0
        self._backlog: dict[int, int] = {}

    def activate(self) -> None:
        if not self.is_active:
            self.is_active = True
            self._watch.choose_runners_again()

    def start_side_streams(self) -> None:
        with self.lock:
            if not self.has_side_streams:
                self.has_side_streams, self._unsettled = True, next_serial()
                for gpu in self._gpus:
                    self._backlog[gpu.index] = self._ordering.launch(Lane(gpu.index))
                self.is_active = True
                self._watch.choose_runners_again()

    def settle(self) -> None:
        """Take all work that no one has followed as done."""
        if not self.has_side_streams:
            self.settled = next_serial()

    def record(self, lane: Lane) -> Mark:
        with self.lock:
            self.settle()
            return Mark(lane, self._ordering.record(lane), Event(Kind.DERIVED, "record"))

    def wait(self, waiter: Lane | None, mark: Mark) -> None:
        """A wait that the program asks for, by a stream or else by the host."""
        with self.lock:
            self._last_waits[waiter] = Wait(mark, Event(Kind.DERIVED, "wait"))
            self._catch_up()
            self._ordering.wait(waiter, mark.clock)

    def join(self, waiter: Lane | None, lanes: Iterable[Any]) -> None:
        """A wait that a call makes by itself."""
        self.settle()
        self._catch_up()
        for lane in lanes:
            self._ordering.wait(waiter, self._ordering.record(lane))

    def barrier(self, lanes: list[Lane]) -> None:
        for lane in lanes:
            self.join(lane, lanes)

    def keep_for(self, tensor: Tensor, lane: Lane) -> None:
        with self.lock:
            self._memory(tensor).recorded.add(lane)

    def allocate(self, tensor: Tensor, lane: Lane, line: Event) -> None:
        self._catch_up()
        holder_of(tensor).memory = memory = _Memory(lane, self._freed)
        memory.made = line
        for use in {a.note.made: a.note for a in self._ordering.allocate(lane)}.values():
            self._found(causes.freed_while_in_use(use, Use(lane, line, True)))

    def touch(self, tensor: Tensor, use: Use, exact: bool = True) -> None:
        memory = self._memory(tensor)
        use = use._replace(made=memory.made)
        if races := self._access(memory, tensor, use, exact):
            self._found(self._race(races[-1], use))
            self.join(use.lane, {race.stream for race in races})  # as the fix would: no echoes
        if memory.lent_to_numpy and use.lane and not use.writes and memory.accesses:
            self._compare_uploads(memory, tensor, use)

    def lend_to_numpy(self, tensor: Tensor, array: Any, use: Use) -> None:
        memory = self._memory(tensor)
        memory.lent_to_numpy = True
        for download in self._access(memory, tensor, use, True)[-1:]:
            self._loans.append(_Loan(weakref.ref(array), download, use))

    def conclude(self) -> list[Finding]:
        with self.lock:
            return self._judge_loans(every=True)

    def _access(self, memory: _Memory, tensor: Tensor, use: Use, exact: bool) -> list[Access[Use]]:
        region = _region(tensor, exact) if tensor.numel() else None
        return self._ordering.access(memory, use.lane, region, use.writes, use) if region else []

    def _compare_uploads(self, memory: _Memory, tensor: Tensor, use: Use) -> None:
        """A write through NumPy is out of our sight, but shows in the next upload."""
        upload = memory.accesses[-1]
        checksum = zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy().data)
        earlier, sent = memory.last_upload or (upload, checksum)
        memory.last_upload = upload, checksum
        is_pending = not self._ordering.precedes(earlier, THE_HOST)
        if is_pending and earlier.region == upload.region and sent != checksum:
            self._found(causes.refilled_through_numpy(earlier.note, use))

    def _race(self, earlier: Access[Use], use: Use) -> Finding:
        return causes.race(earlier.note, use, self._last_waits.get(use.lane))

    def _found(self, finding: Finding) -> None:
        self._watch.default_handler.found(finding)  # the thread's own is off while we analyse

    def _catch_up(self) -> None:
        """Take in the deaths since the last step, before a wait can excuse them."""
        while self._freed:
            self._ordering.free(self._freed.popleft())
        for finding in self._judge_loans(every=False):
            self._found(finding)

    def _judge_loans(self, every: bool) -> list[Finding]:
        """An array that is gone before any wait was read too early, or was of no use."""
        findings = []
        for _ in range(len(self._loans)):
            loan = self._loans.popleft()
            if self._ordering.precedes(loan.download, THE_HOST):
                continue
            if every or loan.array() is None:
                findings.append(self._race(loan.download, loan.use))
            else:
                self._loans.append(loan)
        return findings

    def _memory(self, tensor: Tensor) -> _Memory:
        holder = holder_of(tensor)
        memory: _Memory | None = getattr(holder, "memory", None)
        if memory is not None and memory.freed is self._freed:
            return memory
        holder.memory = memory = _Memory(None, self._freed)
        block = getattr(holder, "block", None)
        if block is not None and block.serial < self._unsettled:
            lane = memory.home = Lane(block.gpu.index)
            memory.made = made = holder.history.placed
            if block.serial > self.settled and not block.gpu.provisional:
                whole = Region(0, ((block.size, 1),))
                use = Use(lane, Event(Kind.FIRST_SEEN, "", made.stack), True, made)
                memory.accesses.append(Access(lane, self._backlog[lane.gpu], whole, True, use))
        return memory


def _region(tensor: Tensor, exact: bool) -> Region:
    if tensor.layout is not torch.strided or tensor.is_nested:
        return Region(0, ((max(holder_of(tensor).nbytes(), 1), 1),), exact)
    offset, item = int(tensor.storage_offset()), tensor.element_size()
    return Region.of(offset, tensor.shape, tensor.stride(), item)._replace(exact=exact)
