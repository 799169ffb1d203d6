"""What is wrong with one field, and which option of `Collate` deals with it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from samedevice.compat.tensors import dtype_name
from samedevice.data.auditing.extents import holds
from samedevice.data.auditing.tally import OTHER_KEYS, OTHER_SIZE, Cases, FieldTally
from samedevice.data.auditing.traits import Family, Shape, Traits

_FEW = 0.1  # of the samples: more than this are not proposed for leaving out
_SKIPS = "`skip_bad=True` leaves them out, with a warning"
_BOTH_RAISE = "`default_collate` and `samedevice.collate` raise on a batch that "
_WIDER = (torch.float32, torch.float64, torch.complex64, torch.complex128)


@dataclass
class Fault:
    """`options` is None if no `Collate` deals with it, and empty if any does."""

    kind: str
    message: str
    cases: Cases
    collation: str | None = None
    help: str | None = None
    options: dict[str, Any] | None = None
    can_be_padded: bool = False
    can_be_skipped: bool = False


class Judge:
    def __init__(self, field: FieldTally, noun: str) -> None:
        self.field, self.noun, self.total = field, noun, field.count

    def faults(self) -> Iterator[Fault]:
        yield from self._strangers()
        yield from self._keys()
        yield from self._shapes()
        yield from self._dtypes()
        yield from self._quirks()
        yield from self._devices()
        for kind, name, cases in (("nan", "NaN", self.field.nan), ("inf", "inf", self.field.inf)):
            if cases.count:
                yield Fault(kind, f"{name} in {self._share(cases)}", cases)

    def holds_all(self, dtype: torch.dtype) -> bool:
        dtypes = self.field.by(lambda traits: traits.dtype)
        return all(holds(dtype, found, self.field.extents.get(found)) for found in dtypes)

    def _share(self, cases: Cases) -> str:
        return f"{cases.count:,} of {self.total:,} {self.noun}{'s' * (self.total != 1)}"

    def _among(self, odd: dict[str, Cases], usual: str) -> tuple[str, Cases]:
        cases = labelled(odd.items())
        names = ", ".join(list(odd)[:3]) + ", ..." * (len(odd) > 3)
        return f"{names} in {self._share(cases)}; the others have {usual}", cases

    def _to_skip(self, kind: str, message: str, cases: Cases, otherwise: str) -> Fault:
        fault = Fault(kind, message, cases, _BOTH_RAISE + "mixes them with the others", otherwise)
        if cases.count == 1 < self.total - 1 or cases.count <= _FEW * self.total:
            return replace(fault, help=_SKIPS, options={"skip_bad": True}, can_be_skipped=True)
        if kind == "none":  # any other odd sample is known only by a vote within its batch
            advice = "return a placeholder from the dataset: `skip_bad=True` leaves all these out"
            return replace(fault, help=advice, options={"skip_bad": True}, can_be_skipped=True)
        return fault

    def _strangers(self) -> Iterator[Fault]:
        """None, types that no batch can hold, and a type among those of another family."""
        families = self.field.by(lambda traits: traits.family)
        fitting = [family for family in families if family not in (Family.NONE, Family.UNSUPPORTED)]
        for family in families:
            types = self._types(family)
            if not fitting:
                cases = labelled(types.items())
                message = f"{', '.join(types)} in {self._share(cases)}, which no batch can hold"
                advice = "convert or drop it in the dataset, or write a collate_fn for it"
                yield Fault(
                    "unsupported", message, Cases(cases.count), _BOTH_RAISE + "holds it", advice
                )
            elif family is not fitting[0]:
                message, cases = self._among(types, next(iter(self._types(fitting[0]))))
                if {family, fitting[0]} == {Family.NUMERIC, Family.SEQUENCE} and self._are_rows():
                    yield self._to_pad("structure", message, cases)
                else:
                    kind = "none" if family is Family.NONE else "structure"
                    yield self._to_skip(kind, message, cases, "return one type from the dataset")

    def _types(self, family: Family) -> dict[str, Cases]:
        return self.field.by(lambda traits: traits.type if traits.family is family else None)

    def _keys(self) -> Iterator[Fault]:
        by_keys = self.field.by(lambda traits: traits.keys)
        if len(by_keys) > 1:
            usual = next(keys for keys in by_keys if keys != OTHER_KEYS)
            odd = [(_difference(k, usual), cases) for k, cases in by_keys.items() if k != usual]
            cases = labelled(odd)
            message = f"the keys differ in {self._share(cases)}"
            yield self._to_skip("structure", message, cases, "give every sample the same keys")

    def _are_rows(self) -> bool:
        """Whether each sequence is of numbers, and so can be padded."""
        sequences = [traits for traits in self.field.variants if traits.family is Family.SEQUENCE]
        return all(traits.dtype or _is_empty_list(traits) for traits in sequences)

    def _to_pad(self, kind: str, message: str, cases: Cases) -> Fault:
        advice = "`pad` fills each up to the batch's largest; choose a value that the model ignores"
        fault = self._to_skip(kind, message, cases, advice)
        return replace(fault, help=advice, options={"pad": 0}, can_be_padded=True)

    def _shapes(self) -> Iterator[Fault]:
        shapes = self.field.by(lambda traits: traits.shape)
        if len(shapes) < 2:
            return
        # An empty list can be padded to any number of dimensions.
        ranks = self.field.by(
            lambda t: None if t.shape is None or _is_empty_list(t) else len(t.shape)
        )
        ndim = next(iter(ranks))
        misranked = self.field.by(
            lambda t: (
                t.shape
                if t.shape is not None and len(t.shape) != ndim and not _is_empty_list(t)
                else None
            )
        )
        if misranked:
            odd = {f"shape {shape_name(shape)}": cases for shape, cases in misranked.items()}
            message, cases = self._among(odd, f"{ndim} dimension{'s' * (ndim != 1)}")
            yield self._to_skip("shape", message, cases, "reshape them in the dataset")
        shapes = {shape: cases for shape, cases in shapes.items() if shape not in misranked}
        if len(shapes) > 1:
            yield self._sizes(shapes, ndim)

    def _sizes(self, shapes: dict[Shape, Cases], ndim: int) -> Fault:
        usual = next(shape for shape in shapes if OTHER_SIZE not in shape)
        odd = {f"shape {shape_name(s)}": cases for s, cases in shapes.items() if s != usual}
        message, cases = self._among(odd, shape_name(usual))
        least, greatest = self.field.bounds(ndim)
        if cases.count >= shapes[usual].count:
            message = f"shapes vary from {shape_name(least)} to {shape_name(greatest)}"
            cases = Cases(cases.count)  # none is odder than the next
        if not self._are_rows():
            message = message.replace("shape", "length")
            return self._to_skip("structure", message, cases, "only lists of numbers can be padded")
        # Padding would blow a batch up around a sample that is, say, transposed.
        varying = sum(low != high for low, high in zip(least, greatest, strict=True))
        fault = self._to_skip("shape", message, cases, "")
        if varying > 1 and greatest != usual and fault.can_be_skipped:
            return replace(fault, can_be_padded=True)
        return self._to_pad("shape", message, cases)

    def _dtypes(self) -> Iterator[Fault]:
        dtypes = self.field.by(lambda traits: traits.dtype)
        if len(dtypes) < 2:
            return
        usual, *others = dtypes
        odd = {dtype_name(dtype): dtypes[dtype] for dtype in others}
        message, cases = self._among(odd, dtype_name(usual))
        has_floats = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
        candidates = [usual, *([] if has_floats else [*others, torch.int64]), *_WIDER]
        target = next(filter(self.holds_all, candidates), None)
        if target is None and not self.field.extents:  # unseen values are unlikely to be so large
            target = torch.complex128 if any(d.is_complex for d in dtypes) else torch.float64
        collation = self._default_on_mixed(list(dtypes))
        if target is None:
            advice = "no dtype holds every value; convert them in the dataset"
            yield Fault("dtype", message, cases, collation, advice)
            return
        collation += "; `samedevice.collate` promotes, but only that batch"
        rounded = [d for d in dtypes if d.is_floating_point and d.itemsize > target.itemsize]
        advice = f"{dtype_name(target)} holds every value"
        if rounded and target.is_floating_point:
            advice += f", with {dtype_name(rounded[0])} rounded"
        if not self.field.extents and target is not usual:
            advice = f"an audit of the values may find that {dtype_name(usual)} holds them all"
        yield Fault("dtype", message, cases, collation, advice, {"dtype": target})

    def _default_on_mixed(self, dtypes: list[torch.dtype]) -> str:
        """A worker stacks into memory of the first sample's dtype."""
        if any(
            traits.type not in ("tensor", "array") for traits in self.field.variants if traits.dtype
        ):
            return "`default_collate` goes by the first sample of each batch"
        for first in dtypes:
            for later in dtypes:
                if not torch.can_cast(later, first):
                    return (
                        f"in a worker, `default_collate` raises on a batch that starts with "
                        f"{dtype_name(first)} and holds {dtype_name(later)}"
                    )
        return "in a worker, `default_collate` silently casts to the first sample's dtype"

    def _quirks(self) -> Iterator[Fault]:
        for quirk, cases in self.field.by(lambda traits: traits.quirk).items():
            place = "in a worker, " * (quirk == "requires grad")
            collation = f"{place}`default_collate` raises; `samedevice.collate` takes them"
            yield Fault(
                "layout", f"it {quirk} in {self._share(cases)}", cases, collation, options={}
            )

    def _devices(self) -> Iterator[Fault]:
        devices = self.field.by(lambda traits: traits.device)
        away = {device: cases for device, cases in devices.items() if device != "cpu"}
        if self.noun == "file" and away:
            cases = labelled(away.items())
            message = f"saved from {', '.join(away)} in {self._share(cases)}"
            collation = (
                "`pickle.load` and `torch.load` put them back on that device, which fails without "
                "it and in forked workers; `default_collate` raises on a mix of devices"
            )
            advice = "read them with `samedevice.load`, which brings tensors to the CPU"
            yield Fault("device", message, cases, collation, advice)
        elif len(devices) > 1:
            usual = "cpu" if "cpu" in devices else next(iter(devices))
            message, cases = self._among({d: c for d, c in devices.items() if d != usual}, usual)
            collation = (
                "`default_collate` raises on a mix; `samedevice.collate` joins it on the CPU"
            )
            advice = "return CPU tensors; `samedevice.load` reads files that were saved from a GPU"
            yield Fault("device", message, cases, collation, advice, {})


def labelled(parts: Iterable[tuple[str, Cases]]) -> Cases:
    """All of these cases, each with its part's name for a detail."""
    whole = Cases()
    for label, cases in parts:
        whole.merge(Cases(cases.count, [(sample, label) for sample, _ in cases.listed]))
    return whole


def shape_name(shape: Shape) -> str:
    return str(shape).replace(str(OTHER_SIZE), "*")


def _is_empty_list(traits: Traits) -> bool:
    return traits.family is Family.SEQUENCE and traits.shape == (0,)


def _difference(keys: frozenset[str], usual: frozenset[str]) -> str:
    if keys == OTHER_KEYS:
        return "has other keys"
    parts = {"lacks": sorted(usual - keys), "has the extra": sorted(keys - usual)}
    return " and ".join(
        f"{verb} {', '.join(names[:5])}{', ...' * (len(names) > 5)}"
        for verb, names in parts.items()
        if names
    )
