"""What an audit finds. Within one schema number, keys are added but never changed or removed."""

import json
from dataclasses import asdict, dataclass, replace

from samedevice.data.collation import Collate

SCHEMA = 1


@dataclass(frozen=True)
class Sample:
    index: int | None
    """Its index in the dataset. None for a file."""
    files: list[str]
    detail: str


@dataclass(frozen=True)
class AuditFinding:
    kind: str
    group: str
    field: str | int
    """As `Collate` takes it: "" is the sample as a whole."""
    message: str
    count: int
    samples: list[Sample]
    """The odd samples, up to a thousand."""
    collation: str | None
    """What collation does with them."""
    help: str | None


@dataclass(frozen=True)
class Field:
    """Each dict counts samples, commonest first."""

    name: str | int
    count: int
    types: dict[str, int]
    dtypes: dict[str, int]
    shapes: dict[str, int]
    devices: dict[str, int]
    min: float | None
    max: float | None


@dataclass(frozen=True)
class Group:
    """Samples that were compared with each other."""

    name: str
    count: int
    noun: str
    fields: list[Field]
    collate: Collate | None
    notes: list[str]


@dataclass(frozen=True, repr=False)
class AuditReport:
    """Print it for tables. `findings` is empty if nothing is wrong."""

    groups: list[Group]
    findings: list[AuditFinding]
    notes: list[str]

    @property
    def collate(self) -> Collate | None:
        """The `collate_fn` that makes even batches of these samples, if they need one."""
        if len(self.groups) > 1:
            raise ValueError("these files are of several kinds: see `collate` of each of `groups`")
        return self.groups[0].collate

    def to_json(self) -> str:
        groups = [
            asdict(replace(group, collate=None))
            | {"collate": group.collate and repr(group.collate)}
            for group in self.groups
        ]
        findings = [asdict(finding) for finding in self.findings]
        document = {"schema": SCHEMA, "groups": groups, "findings": findings, "notes": self.notes}
        return json.dumps(document, indent=2, allow_nan=False) + "\n"

    def __repr__(self) -> str:
        from samedevice.data.auditing.text import as_lines  # which imports these records

        return "\n".join("".join(text for text, _ in line) for line in as_lines(self))
