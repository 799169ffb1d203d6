"""Turns faults into findings, and remembers them so that a repeat costs little."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from samedevice.diagnosis.call_causes import CAUSES
from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.remedies.moves_at_use import with_moves_at_use
from samedevice.diagnosis.scene import Scene
from samedevice.diagnosis.stray_causes import StrayCauses
from samedevice.diagnosis.wording import brief, listed
from samedevice.faults.placement import follows_from_a_repair
from samedevice.faults.records import Fault, Symptom
from samedevice.findings.catalogue import STRAY_TENSOR_RULES, Rule
from samedevice.findings.location import Location
from samedevice.findings.records import Finding, Help, Label
from samedevice.watch.history import history_of
from samedevice.watch.registry import Registry
from samedevice.watch.stack import capture, key_of, locations

_HOST_SIDE_RULES = (Rule.INPUT_NOT_MOVED, Rule.TENSOR_WITHOUT_DEVICE, Rule.GPU_TENSOR_ON_HOST)
_ADOPTED = (Rule.UNREGISTERED_MODULE, Rule.UNREGISTERED_PARAMETER, Rule.UNREGISTERED_TENSOR)


class _Verdict(NamedTuple):
    finding: Finding
    caveat: Callable[[], str | None]


class Diagnoser:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        self._verdicts: dict[Hashable, list[_Verdict]] = {}

    def findings(self, fault: Fault) -> list[Finding]:
        """One for each cause of the fault. Ask before the repair, which may move the culprits."""
        if fault.symptom not in CAUSES:
            return []
        stack = key_of(capture())
        words = tuple(value for value in fault.call.args if isinstance(value, str))
        found: dict[Hashable, Finding] = {}
        culprits: Sequence[Tensor | None] = fault.culprits
        for culprit in culprits or [None]:
            key = (fault.symptom, fault.harmless, stack, words, _ancestry(culprit))
            if key not in self._verdicts:
                self._verdicts[key] = self._examine(fault, culprit)
            for finding, caveat in self._verdicts[key]:
                if not (finding.rule in _HOST_SIDE_RULES and follows_from_a_repair(fault)):
                    place = finding.origin or finding.site
                    finding = replace(finding, caveat=fault.caveat or caveat())
                    found.setdefault((finding.rule, place.path, place.line), finding)
        return list(found.values())

    def _examine(self, fault: Fault, culprit: Tensor | None) -> list[_Verdict]:
        scene = Scene()
        for module in scene.running_modules:
            self._registry.add_older(module)
        name, labels = scene.operands(fault, culprit)
        case = Case(fault, scene, self._registry, culprit, name or "a tensor")
        cause = CAUSES[fault.symptom](case)
        hidden: list[_Verdict] = []
        if fault.symptom is Symptom.MISPLACED and cause.rule in STRAY_TENSOR_RULES:
            cause, hidden = _with_companions(case, cause)
        if fault.symptom is Symptom.MISPLACED:
            cause = replace(cause, remedies=with_moves_at_use(case, cause))
        models = scene.running_modules if cause.origin and cause.origin.package else []
        model = scene.name_of(models[0]) if models else None
        finding = finding_of(cause, scene.stack or [scene.site], labels, model)
        if fault.harmless:
            finding.severity = "warning"
        return [_Verdict(finding, cause.caveat), *hidden]


def _with_companions(case: Case, cause: Cause) -> tuple[Cause, list[_Verdict]]:
    """Other strays met the culprit on the host, and would fail once it alone had moved.

    One from another method of the model is a finding of its own. The rest are a note, as moving
    the result mends them all.
    """
    event, causes = case.event(), StrayCauses(case.scene, case.registry, case.fault.device)
    hidden, lines = [], []
    for made, mixing in event.companions if event else ():
        other = causes.of_event(made)
        first, second = cause.origin, other.origin
        if first is None or second is None or not mixing.stack:
            continue
        both_in_model = other.rule is cause.rule is Rule.CPU_TENSOR_IN_FORWARD
        if both_in_model and second.function != first.function:
            other = replace(other, headline="a cpu tensor is hidden behind another that must move")
            hidden.append(_Verdict(finding_of(other, locations(mixing.stack)), other.caveat))
        elif brief(second) != brief(first):
            lines.append(brief(second))
    if lines:
        note = f"it is also made from cpu tensors at {listed(lines)}; move those too, or the result"
        cause = replace(cause, notes=(*cause.notes, note))
    return cause, hidden


def finding_of(
    cause: Cause, stack: list[Location], labels: tuple[Label, ...] = (), model: str | None = None
) -> Finding:
    """`model` is the user's name for the outermost model that is running."""
    offered = [advice for advice in (cause.help, *cause.remedies) if advice.edits]
    remedies = tuple({advice.edits: advice for advice in offered}.values())
    is_shown = bool(remedies) and not remedies[0].is_a_guess
    helps = [remedies[0] if is_shown else cause.help]
    if cause.origin and cause.origin.package:
        way = "`samedevice run` heals it unedited"
        if model is not None:
            call = f"adopt({model}, device)" if cause.rule in _ADOPTED else f"heal({model})"
            way = f"to leave it unedited, add `{model} = samedevice.{call}` to your own code"
        helps.insert(0, Help(f"`{cause.origin.package}` is an installed package; {way}"))
    return Finding(
        cause.rule,
        cause.headline or cause.text,
        site=stack[0],
        user_site=next((line for line in stack if not line.package), None),
        origin=cause.origin,
        cause=cause.text,
        site_labels=labels or (Label(stack[0]),),
        origin_label=cause.label,
        notes=cause.notes,
        helps=tuple(helps),
        alternatives=remedies[is_shown:],
    )


def _ancestry(culprit: Tensor | None) -> Hashable:
    history = None if culprit is None else history_of(culprit)
    if history is None:
        return None
    placed = history.placed
    moves = tuple(event.moved and event.moved.stack[:1] for event in (placed, placed.root))
    return placed.stack, key_of(placed.root.stack), key_of(history.typed.stack), moves
