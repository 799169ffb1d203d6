"""Which work on CUDA streams is sure to end before which, as a state machine over plain values.

Each stream has a vector clock: how much of every stream's work ends before its own next piece
starts. The host has one too, and what the host has waited for ends before anything it queues.
"""

from collections import defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from samedevice.rules.regions import Region

Stream = Hashable
Clock = dict[Stream, int]
Note = TypeVar("Note")

THE_HOST: Stream = None
# Older ones are forgotten, which can hide a race but never invent one.
MOST_ACCESSES = 64


@dataclass(frozen=True)
class Access(Generic[Note]):
    stream: Stream
    tick: int
    region: Region
    writes: bool
    note: Note


@dataclass
class Buffer(Generic[Note]):
    home: Stream = THE_HOST
    """The stream that allocated it, and that gets its memory back at once when it is freed."""
    accesses: list[Access[Note]] = field(default_factory=list)
    recorded: set[Stream] = field(default_factory=set)
    """The streams that `record_stream` has named."""


class Ordering(Generic[Note]):
    def __init__(self) -> None:
        self._clocks: defaultdict[Stream, Clock] = defaultdict(dict)
        self._freed: defaultdict[Stream, deque[Access[Note]]] = defaultdict(
            lambda: deque(maxlen=MOST_ACCESSES)
        )

    def record(self, stream: Stream) -> Clock:
        """An event, which stands for the work that `stream` has been given so far."""
        return dict(self._clocks[stream])

    def wait(self, waiter: Stream, event: Clock) -> None:
        clock = self._clocks[waiter]
        for stream, tick in event.items():
            if tick > clock.get(stream, 0):
                clock[stream] = tick

    def launch(self, stream: Stream) -> int:
        """Queue one more piece of work, and return its tick."""
        clock = self._clocks[stream]
        clock[stream] = tick = clock.get(stream, 0) + 1
        return tick

    def precedes(self, access: Access[Note], stream: Stream) -> bool:
        """Whether `access` ends before the next work of `stream` starts."""
        clocks = self._clocks[stream], self._clocks[THE_HOST]
        return any(access.tick <= clock.get(access.stream, 0) for clock in clocks)

    def access(
        self, buffer: Buffer[Note], stream: Stream, region: Region, writes: bool, note: Note
    ) -> list[Access[Note]]:
        """Touch a buffer. Returns the earlier accesses that race with this one, oldest first."""
        races, kept = [], []
        for earlier in buffer.accesses:
            if not self.precedes(earlier, stream):
                if (writes or earlier.writes) and region.meets(earlier.region):
                    races.append(earlier)
                kept.append(earlier)
            elif not self.precedes(earlier, THE_HOST):
                # Whatever would race with the earlier access races with one that replaces it.
                replaced = (writes or not earlier.writes) and (
                    region == earlier.region or region.covers(earlier.region)
                )
                kept += [] if replaced else [earlier]
        if stream is not THE_HOST:  # the host's own access has ended before it queues more
            kept.append(Access(stream, self.launch(stream), region, writes, note))
        buffer.accesses = kept[-MOST_ACCESSES:]
        return races

    def free(self, buffer: Buffer[Note]) -> None:
        if buffer.home is not THE_HOST:  # the allocator of pinned memory waits by itself
            guards = (buffer.home, *buffer.recorded)
            self._freed[buffer.home].extend(
                access
                for access in buffer.accesses
                if not any(self.precedes(access, stream) for stream in guards)
            )

    def allocate(self, stream: Stream) -> list[Access[Note]]:
        """Take memory. Returns the accesses to freed buffers that may not have ended yet."""
        freed = self._freed.pop(stream, ())
        return [access for access in freed if not self.precedes(access, stream)]
