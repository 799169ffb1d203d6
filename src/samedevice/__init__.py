"""Find, explain and heal PyTorch device and dtype faults, with no GPU."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samedevice.findings.location import Location
    from samedevice.findings.records import Finding, Report
    from samedevice.objects.adopt import adopt
    from samedevice.objects.move import move
    from samedevice.objects.where import where
    from samedevice.runtime.blocks import FaultWarning, check, healing, virtual_gpus
    from samedevice.runtime.heal import heal
    from samedevice.virtual.machine import NotSimulatedError

__version__ = "0.1.0"

__all__ = [
    "FaultWarning",
    "Finding",
    "Location",
    "NotSimulatedError",
    "Report",
    "adopt",
    "check",
    "heal",
    "healing",
    "move",
    "virtual_gpus",
    "where",
]

# Imported on first use, so that `samedevice --help` does not wait for torch.
_HOMES = {
    "FaultWarning": "runtime.blocks",
    "Finding": "findings.records",
    "Location": "findings.location",
    "NotSimulatedError": "virtual.machine",
    "Report": "findings.records",
    "adopt": "objects.adopt",
    "check": "runtime.blocks",
    "heal": "runtime.heal",
    "healing": "runtime.blocks",
    "move": "objects.move",
    "virtual_gpus": "runtime.blocks",
    "where": "objects.where",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'samedevice' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"samedevice.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
