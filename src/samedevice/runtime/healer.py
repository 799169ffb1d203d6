"""The handler of `check` and `healing`: diagnose each fault, repair it, and go on."""

import threading
import traceback
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, TypeVar

from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from samedevice.diagnosis.adoption import adopt_and_explain
from samedevice.diagnosis.diagnose import Diagnoser
from samedevice.diagnosis.intent import fallback_line
from samedevice.diagnosis.training import TrainingAudit
from samedevice.diagnosis.wording import brief
from samedevice.faults.optimizers import state_left_behind
from samedevice.faults.records import Fault, Symptom
from samedevice.faults.samples import mixed_devices, mixed_dtypes
from samedevice.faults.triage import triage
from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding
from samedevice.repair.cures import CURES, IncurableError, repair
from samedevice.runtime.relay import Relay
from samedevice.watch.calls import Call
from samedevice.watch.mode import Watch
from samedevice.watch.roles import Handler

T = TypeVar("T")

_MOST_FAULTS_IN_A_CALL = 4
# A call can fail for many reasons that look like these. Only a repair that works proves them.
_GUESSES = (Symptom.DTYPE, Symptom.NO_KERNEL)


class _Thread(threading.local):
    depth = 0


class Healer(Handler):
    def __init__(self, watch: Watch, sink: Relay | Ledger, adopts: bool = False) -> None:
        self.sink = sink
        self.adopts = adopts
        self._watch = watch
        self._diagnoser = Diagnoser(watch.registry)
        self._training = TrainingAudit(watch.registry)
        self._thread = _Thread()
        self._state_versions = WeakIdKeyDictionary()

    def refused(self, call: Call, error: Exception) -> Any:
        if self._thread.depth >= _MOST_FAULTS_IN_A_CALL:
            raise error
        faults = self._think(lambda: triage(call, error, self._watch.registry))
        for line in self._think(lambda: filter(None, [fallback_line(error)]) if faults else ()):
            self.unchecked(f"a refusal that the program catches itself, at {brief(line)}")
            raise error
        for fault in faults:
            findings = self._findings(fault, error)
            try:
                result = self._repair(fault)
            except IncurableError:
                self._record(findings)
                break
            except Exception as second:
                if fault.symptom in _GUESSES or str(second) == str(error):
                    continue
                self._record(findings)
                raise  # often the real bug, which the first fault was hiding
            self._record(findings, fault)
            return result
        raise error

    def screen(self, call: Call) -> Any:
        samples = call.tensors
        suspicions = (mixed_devices, mixed_dtypes)
        for fault in self._think(lambda: filter(None, (f(call, samples) for f in suspicions))):
            findings = self._findings(fault)
            if not fault.curable or fault.harmless:
                self._record(findings)
                break
            # Through `screen` again, as one batch can mix both devices and dtypes.
            again = replace(call, runner=lambda f, a, k: self.screen(Call(f, a, k, call.runner)))
            result = self._repair(replace(fault, call=again))
            self._record(findings, fault)
            return result
        return call.run()

    def moving(self, model: nn.Module) -> None:
        if self.adopts:
            self._record(self._think(lambda: adopt_and_explain(model, self._watch.registry)))

    def stepping(self, optimizer: Optimizer) -> None:
        self._think(lambda: self._training.stepping(optimizer) or ())
        # State gets left behind only by a move, or by loading a new one.
        version = (self._watch.registry.move_count, id(optimizer.state))
        if self._state_versions.get(optimizer) != version:
            self._state_versions[optimizer] = version
            for fault in self._think(lambda: filter(None, [state_left_behind(optimizer)])):
                findings = self._findings(fault)
                self._repair(fault)
                self._record(findings, fault)

    def batch_ended(self) -> None:
        if isinstance(self.sink, Relay):
            self.sink.collect()

    def unchecked(self, what: str) -> None:
        self.sink.add_unchecked(what)

    def conclude(self) -> None:
        self._record(self._think(self._training.conclude))

    def _think(self, thought: Callable[[], Iterable[T]]) -> list[T]:
        """Run our own analysis. A bug in it is reported as ours, and never reaches the program."""
        try:
            with self._watch.handled_by(Handler()):
                return list(thought())
        except Exception:
            self.sink.add_failure(traceback.format_exc())
            return []

    def _findings(self, fault: Fault, error: Exception | None = None) -> list[Finding]:
        raised = error and f"{type(error).__name__}: {error}".strip()
        return [
            replace(f, error=raised) for f in self._think(lambda: self._diagnoser.findings(fault))
        ]

    def _repair(self, fault: Fault) -> Any:
        is_trial = fault.symptom is Symptom.NO_KERNEL or not fault.curable
        self._thread.depth += 1
        try:
            with self._watch.handled_by(Handler()) if is_trial else nullcontext():
                return repair(fault, self._watch.device)
        finally:
            self._thread.depth -= 1

    def _record(self, findings: list[Finding], repaired: Fault | None = None) -> None:
        for finding in findings:
            if repaired is not None:
                finding.repair = CURES[repaired.symptom].description
            self.sink.add(finding)
