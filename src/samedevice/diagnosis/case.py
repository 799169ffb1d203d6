"""One culprit of one fault, with all that is known around it."""

from dataclasses import dataclass

from torch import Tensor

from samedevice.diagnosis.lines import own_line
from samedevice.diagnosis.scene import Scene
from samedevice.diagnosis.wording import function_name
from samedevice.faults.records import Fault
from samedevice.findings.location import Location
from samedevice.watch.history import Event, history_of
from samedevice.watch.registry import Registry


@dataclass(frozen=True)
class Case:
    fault: Fault
    scene: Scene
    registry: Registry
    culprit: Tensor | None
    subject: str
    """The user's name for the culprit."""

    @property
    def function(self) -> str:
        return function_name(self.fault.call)

    @property
    def tensor(self) -> Tensor:
        assert self.culprit is not None
        return self.culprit

    def event(self, dtype: bool = False) -> Event | None:
        history = history_of(self.tensor)
        if history is None:
            return None
        return history.typed if dtype else history.placed

    def line(self, dtype: bool = False) -> Location | None:
        event = self.event(dtype)
        return own_line(event, self.scene.site) if event else None
