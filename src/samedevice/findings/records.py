"""What a run found."""

from dataclasses import dataclass, field
from typing import Literal

from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location


@dataclass(frozen=True)
class Label:
    """A remark on a span of source. The primary one marks the value at fault."""

    location: Location
    text: str = ""
    primary: bool = True


@dataclass(frozen=True)
class Edit:
    """Text to put in place of a span, which may be empty."""

    location: Location
    replacement: str


@dataclass(frozen=True)
class Help:
    text: str
    edits: tuple[Edit, ...] = ()
    """To be made together, if at all."""
    unsafe: bool = False
    """Whether the edits change what trains, what a checkpoint holds, or other values."""
    is_a_guess: bool = False
    """Worth a trial run, but not worth showing before one."""


@dataclass
class Finding:
    """One cause, however often it made a call fail."""

    rule: Rule
    message: str
    site: Location
    """The innermost line outside torch at which CUDA fails."""
    user_site: Location | None = None
    """The innermost such line outside installed packages."""
    origin: Location | None = None
    """The line that must change."""
    severity: Literal["error", "warning"] = "error"
    count: int = 1
    cause: str = ""
    """What happened at the origin."""
    site_labels: tuple[Label, ...] = ()
    origin_label: str = ""
    related: tuple[Label, ...] = ()
    """Other lines that take part, such as the earlier access of a race."""
    notes: tuple[str, ...] = ()
    helps: tuple[Help, ...] = ()
    alternatives: tuple[Help, ...] = ()
    """What `fix` tries when the edits of `helps` do not work. Reports leave them out."""
    error: str | None = None
    """What PyTorch raised, if it did."""
    repair: str | None = None
    """How the run was kept going. None if it was not."""
    caveat: str | None = None
    """Why the run's values may differ from those of the fixed program."""
    ranks: tuple[int, ...] = ()
    """The ranks of a distributed run that met it."""


@dataclass
class Report:
    """The findings of one run, with what it did and did not check."""

    findings: list[Finding] = field(default_factory=list)
    finished: bool = False
    virtual_gpus: int | None = None
    """None for a run on real devices."""
    checked: dict[str, int] = field(default_factory=dict)
    """Counts of `gpu_tensors`, `backward_passes`, `optimizer_steps` and `batches`, where not 0."""
    peak_memory: dict[str, int] = field(default_factory=dict)
    """The most bytes that tensors held at once on each virtual GPU."""
    cut: str | None = None
    """How the run was cut short, if it was."""
    redirected: list[str] = field(default_factory=list)
    """Existing files that the program saved over, and that were left as they were."""
    suppressed: int = 0
    """How many findings a comment, the configuration or the baseline has hidden."""
    omitted: int = 0
    """How many more findings there were than a report keeps."""
    unchecked: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)
    """Tracebacks of bugs in samedevice itself. With any, the findings are incomplete."""

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "error"]

    @property
    def inexact(self) -> list[Finding]:
        """The errors because of which the run may not have the fixed program's values."""
        return [finding for finding in self.errors if finding.caveat or not finding.repair]
