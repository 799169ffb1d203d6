"""Runs a collective on GPU copies of its CPU tensors."""

from collections.abc import Callable
from typing import Any

from samedevice.faults.records import Fault
from samedevice.watch.history import lent_copy
from samedevice.watch.roles import Device


class _Receiving:
    """The work of a receive, which may be waited for only after this rank has sent."""

    def __init__(self, work: Any, deliver: Callable[[], None]) -> None:
        self._work, self._deliver = work, deliver

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        result = self._work.wait(*args, **kwargs)
        self._deliver()
        return result

    def is_completed(self) -> bool:
        return bool(self._work.is_completed() and self.wait())


def communicate_on_copies(fault: Fault, _: Device) -> Any:
    call = fault.call
    assert fault.device is not None
    copies = {id(tensor): lent_copy(tensor.detach(), fault.device) for tensor in fault.culprits}
    work = call.with_tensors(lambda tensor: copies.get(id(tensor), tensor)).run()

    def deliver() -> None:
        for tensor in fault.culprits:
            if (copy := copies.pop(id(tensor), None)) is not None:
                tensor.data.copy_(copy)

    if call.name == "send":
        return work
    if call.name.startswith("recv"):
        return _Receiving(work, deliver)
    if work is not None:
        work.wait()
    deliver()
    return work
