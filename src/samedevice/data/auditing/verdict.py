"""Turns the tally of a group into its table, its findings and the `Collate` that they call for."""

from collections.abc import Callable, Iterator
from typing import Any

from samedevice.compat.tensors import dtype_name
from samedevice.data.auditing.extents import Extent
from samedevice.data.auditing.faults import Fault, Judge, shape_name
from samedevice.data.auditing.records import AuditFinding, Field, Group, Sample
from samedevice.data.auditing.tally import (
    DEEPEST,
    MOST_FIELDS,
    Cases,
    Entry,
    FieldTally,
    Place,
    Tally,
)
from samedevice.data.auditing.traits import Family, Traits
from samedevice.data.batching.fields import FieldPath, field_name
from samedevice.data.batching.joiner import Joiner
from samedevice.data.collation import Collate
from samedevice.data.files.listing import natural_key

_MOST_SHAPES = 4
_OF_COLLATION = ("dtype", "shape", "structure", "none", "unsupported", "layout")
_ADVICE_FOR_UNREADABLE = {
    "deserialize object on": "these were saved from a GPU; read them with `samedevice.load`",
    "allow=": "`samedevice audit` takes these names as `--allow NAME`, and `audit` as `allow=`",
    "`load` reads": "for other formats, audit the dataset that reads them: `module:dataset`",
}


class Verdict:
    """`joiner` is the `Collate` in use. `compares` says which fields reach it as they are, and
    `mixes` whether a batch has several samples.
    """

    def __init__(
        self,
        noun: str,
        sample: Callable[[Entry, FieldPath], Sample],
        joiner: Joiner | None = None,
        compares: Callable[[FieldPath], bool] = lambda path: True,
        mixes: bool = True,
    ) -> None:
        self._noun, self._sample, self._joiner, self._compares = noun, sample, joiner, compares
        self._harmless = () if mixes else ("shape", "structure")

    def on(self, name: str, tally: Tally) -> tuple[Group, list[AuditFinding]]:
        faults: list[tuple[FieldPath, Fault]] = []
        opaque: list[FieldPath] = []
        if tally.unreadable.count:
            faults.append(((), self._unreadable(tally)))
        for path, field in tally.fields.items():
            for fault in Judge(field, self._noun).faults():
                # A file may hold anything, as long as the dataset does not pass it on.
                is_exempt = fault.kind == "unsupported" and self._noun == "file"
                if not is_exempt and (self._compares(path) or fault.kind not in _OF_COLLATION):
                    if not (fault.kind in self._harmless or self._is_met(fault, path, field)):
                        faults.append((path, fault))
                elif fault.kind == "unsupported":
                    opaque.append(path)
        has_remedy = any(fault.options is not None for _, fault in faults)
        collate = self._collate(faults) if has_remedy else None
        notes = [*self._caveats(faults, opaque)] if has_remedy else []
        if unseen := [p for p in opaque if tally.fields[p].by(_unseen_type)]:
            notes.append(f"the values inside {_named(unseen)} were not checked")
        if tally.has_more_fields:
            notes.append(f"only {MOST_FIELDS:,} fields were checked, to a depth of {DEEPEST}")
        has_parts = {path[:-1] for path in tally.fields if path}
        fields = [
            _summary(path, field) for path, field in tally.fields.items() if path not in has_parts
        ]
        group = Group(name, tally.count, self._noun, fields, collate, notes)
        return group, [self._finding(name, path, fault) for path, fault in faults]

    def _caveats(
        self, faults: list[tuple[FieldPath, Fault]], opaque: list[FieldPath]
    ) -> Iterator[str]:
        """What the proposed `Collate` leaves to the user."""
        beyond = [path for path, f in faults if f.kind in _OF_COLLATION and f.options is None]
        if beyond := beyond + opaque:
            yield f"it still raises on {_named(beyond)}, which the dataset must mend or drop"
        for_whole = {option for path, f in faults if not path for option in f.options or ()}
        if self._noun == "file" and (options := for_whole & {"dtype", "pad"}):
            example = f"{min(options)}={{'image': ...}}"
            yield f"if a dataset returns these as a field, name it, as in {example}"

    def _unreadable(self, tally: Tally) -> Fault:
        cases = tally.unreadable
        message = f"{cases.count:,} of {tally.count:,} {self._noun}{'s' * (tally.count != 1)}"
        reasons = " ".join(reason for _, reason in cases.listed)
        advice = next(
            (text for sign, text in _ADVICE_FOR_UNREADABLE.items() if sign in reasons), None
        )
        return Fault("unreadable", f"{message} cannot be read", cases, help=advice)

    def _is_met(self, fault: Fault, path: FieldPath, field: FieldTally) -> bool:
        """Whether the `Collate` in use deals with the fault already."""
        if (joiner := self._joiner) is None or fault.options is None:
            return False
        if "dtype" in fault.options:
            dtype = joiner.dtype.of(path)
            return dtype is not None and Judge(field, self._noun).holds_all(dtype)
        if fault.can_be_padded and joiner.pad.of(path) is not None:
            return True
        return (joiner.skip_bad and fault.can_be_skipped) or not fault.options

    def _collate(self, faults: list[tuple[FieldPath, Fault]]) -> Collate:
        joiner = self._joiner or Joiner()
        options: dict[str, Any] = {"skip_bad": joiner.skip_bad}
        for option in (joiner.dtype, joiner.pad):
            given = option.given
            named = given if isinstance(given, dict) else option.by_name
            named = {str(name): (name, value) for name, value in named.items()}
            for path, fault in faults:
                if option.option in (fault.options or {}):
                    name = field_name(path)
                    named[str(name)] = name, (fault.options or {})[option.option]
            values = dict(named.values())
            options[option.option] = values[""] if [*values] == [""] else values or None
        options["skip_bad"] |= any("skip_bad" in (fault.options or {}) for _, fault in faults)
        return Collate(**options)

    def _finding(self, group: str, path: FieldPath, fault: Fault) -> AuditFinding:
        entries = sorted(fault.cases.listed, key=lambda entry: _order(entry[0]))
        samples = [self._sample(entry, path) for entry in entries]
        return AuditFinding(
            fault.kind,
            group,
            field_name(path),
            fault.message,
            fault.cases.count,
            samples,
            fault.collation,
            fault.help,
        )


def _order(sample: Place | str) -> Any:
    return natural_key(sample) if isinstance(sample, str) else sample


def _named(paths: list[FieldPath]) -> str:
    names = [*dict.fromkeys(repr(field_name(path)) if path else "the samples" for path in paths)]
    return ", ".join(names[:5]) + ", ..." * (len(names) > 5)


def _unseen_type(traits: Traits) -> str | None:
    may_hold_numbers = traits.family is Family.UNSUPPORTED and traits.type != "array of text"
    return traits.type if may_hold_numbers else None


def _summary(path: FieldPath, field: FieldTally) -> Field:
    def counts(trait: Callable[[Traits], str | None]) -> dict[str, int]:
        return {name: cases.count for name, cases in field.by(trait).items()}

    whole = Extent()
    for dtype, extent in field.extents.items():
        if not dtype.is_complex:
            whole.merge(extent)
    is_known = whole.low <= whole.high
    return Field(
        field_name(path),
        field.count,
        counts(lambda traits: traits.type),
        counts(lambda traits: dtype_name(traits.dtype) if traits.dtype else None),
        _shape_counts(field),
        counts(lambda traits: traits.device),
        whole.low if is_known else None,
        whole.high if is_known else None,
    )


def _shape_counts(field: FieldTally) -> dict[str, int]:
    """Many shapes are summed up as ranges, such as (3, 100..512)."""
    shapes = field.by(lambda traits: traits.shape)
    if len(shapes) <= _MOST_SHAPES:
        return {shape_name(shape): cases.count for shape, cases in shapes.items()}
    counts = {}
    ranks: dict[int, Cases] = field.by(lambda t: None if t.shape is None else len(t.shape))
    for ndim, cases in ranks.items():
        sizes = [f"{a}..{b}" if a < b else f"{a}" for a, b in zip(*field.bounds(ndim), strict=True)]
        counts[f"({', '.join(sizes)}{',' * (ndim == 1)})"] = cases.count
    return counts
