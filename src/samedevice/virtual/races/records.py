"""What the detector remembers about streams and about the calls on them."""

from dataclasses import dataclass, field
from typing import NamedTuple

from samedevice.rules.ordering import Clock
from samedevice.watch.history import Event


@dataclass(frozen=True)
class Lane:
    """A stream, as CUDA tells it from the others."""

    gpu: int
    slot: tuple[int, int] | None = None
    """Its priority and its place in the pool. None for the default stream."""
    made: Event | None = field(default=None, compare=False)
    entered: Event | None = field(default=None, compare=False)
    """The line that made it the current stream."""


class Mark(NamedTuple):
    """What a recorded event stands for."""

    lane: Lane
    clock: Clock
    recorded: Event


class Wait(NamedTuple):
    """A wait that the program asked for."""

    mark: Mark
    line: Event


class Use(NamedTuple):
    """One call's use of one tensor."""

    lane: Lane | None
    """None for the host."""
    line: Event
    writes: bool
    begun: int
    """The serial number at which the call began."""
    made: Event | None = None
    """The line that allocated the tensor."""
