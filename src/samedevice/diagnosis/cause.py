"""The half of a finding that says why, and what to do."""

from collections.abc import Callable
from dataclasses import dataclass

from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location
from samedevice.findings.records import Help


@dataclass(frozen=True)
class Cause:
    rule: Rule
    origin: Location | None
    text: str
    help: Help
    label: str = ""
    notes: tuple[str, ...] = ()
    headline: str | None = None
    """In place of the one that describes the failing call."""
    caveat: Callable[[], str | None] = lambda: None
    """Asked at each repair: why copying does not give the fixed program's values."""
    remedies: tuple[Help, ...] = ()
    """Edits, best first. One that is no guess is shown in place of a `help` without edits."""
