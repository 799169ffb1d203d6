"""The handler of `check` and `healing`: diagnose each fault, repair it, and go on."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from samedevice.diagnosis.adoption import adopt_and_explain
from samedevice.diagnosis.assertions import is_asserted
from samedevice.diagnosis.diagnose import Diagnoser
from samedevice.diagnosis.intent import Intent, intent_behind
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

_MOST_FAULTS_IN_A_CALL = 4


class _Thread(threading.local):
    depth = 0


class Healer(Handler):
    def __init__(self, watch: Watch, sink: Relay | Ledger, adopts: bool = False) -> None:
        self.sink = sink
        self.adopts = adopts
        self.watch = watch
        self._diagnoser = Diagnoser(watch.registry)
        self._training = TrainingAudit(watch.registry)
        self._thread = _Thread()

    def refused(self, call: Call, error: Exception) -> Any:
        for fault in self._faults_to_heal(call, error):
            findings = self._findings(fault, error)
            try:
                result = self._repair(fault)
            except IncurableError:
                self._record(findings)
                break
            except Exception as second:
                if fault.is_a_guess or str(second) == str(error):
                    continue
                self._record(findings)
                raise  # often the real bug, which the first fault was hiding
            self._record(findings, fault)
            return result
        raise error

    def screen(self, call: Call) -> Any:
        fault = None
        with self.analysing():
            fault = mixed_devices(call, call.tensors) or mixed_dtypes(call, call.tensors)
        if fault is None or self._is_asserted(RuntimeError()):
            return call.run()
        findings = self._findings(fault)
        if fault.harmless or not fault.curable:
            self._record(findings)
            return call.run()
        # Through `screen` again, as one batch can mix both devices and dtypes.
        again = replace(call, runner=lambda f, a, k: self.screen(Call(f, a, k, call.runner)))
        result = self._repair(replace(fault, call=again))
        self._record(findings, fault)
        return result

    def moving(self, model: nn.Module) -> None:
        if self.adopts:
            findings = []
            with self.analysing():
                findings = adopt_and_explain(model, self.watch.registry)
            self._record(findings)

    def stepping(self, optimizer: Optimizer) -> None:
        fault, notes = None, self.watch.registry.add_optimizer(optimizer)
        if notes.steps.bit_count() == 1:  # steps 1, 2, 4, 8, ...
            with self.analysing():
                self._training.look_around(optimizer)
        # State gets left behind only by a move, or by loading a new one.
        version = (self.watch.registry.move_count, id(getattr(optimizer, "state", None)))
        if notes.state_version != version:
            notes.state_version = version
            with self.analysing():
                fault = state_left_behind(optimizer)
        if fault is not None and not self._is_asserted(RuntimeError()):
            findings = self._findings(fault)
            self._repair(fault)
            self._record(findings, fault)

    def batch_ended(self) -> None:
        if isinstance(self.sink, Relay):
            self.sink.collect()

    def found(self, finding: Finding) -> None:
        self.sink.add(finding)

    def unchecked(self, what: str) -> None:
        self.sink.add_unchecked(what)

    def conclude(self) -> None:
        findings = []
        with self.analysing():
            findings = self._training.conclude()
            findings += self.watch.device.conclude()
        self._record(findings)

    @contextmanager
    def analysing(self) -> Iterator[None]:
        """A bug in our own analysis is reported as ours, and never reaches the program."""
        try:
            with self.watch.handled_by(Handler()):
                yield
        except Exception:
            self.sink.add_failure(traceback.format_exc())

    def _is_asserted(self, error: Exception) -> bool:
        with self.analysing():
            return is_asserted(error)
        return False

    def _faults_to_heal(self, call: Call, error: Exception) -> list[Fault]:
        faults, intent = [], Intent.NONE
        if self._thread.depth < _MOST_FAULTS_IN_A_CALL:
            with self.analysing():
                faults = list(triage(call, error, self.watch.registry))
                intent = intent_behind(faults[0], error) if faults else Intent.NONE
        if faults and self._is_asserted(error):
            return []
        if intent is Intent.NONE:
            return faults
        for finding in self._findings(faults[0], error):
            if intent is Intent.EXPECTED or faults[0].is_a_guess:
                self.unchecked(f"a refusal that the program catches, at {brief(finding.site)}")
            else:
                notes = (*finding.notes, "the program catches the error, and takes its fallback")
                self.sink.add(replace(finding, severity="warning", notes=notes))
        return []

    def _findings(self, fault: Fault, error: Exception | None = None) -> list[Finding]:
        raised = None if error is None else f"{type(error).__name__}: {error}".strip()
        with self.analysing():
            return [replace(finding, error=raised) for finding in self._diagnoser.findings(fault)]
        return []

    def _repair(self, fault: Fault) -> Any:
        is_trial = fault.symptom is Symptom.NO_KERNEL or not fault.curable
        self._thread.depth += 1
        try:
            with self.watch.handled_by(Handler()) if is_trial else nullcontext():
                return repair(fault, self.watch.device)
        finally:
            self._thread.depth -= 1

    def _record(self, findings: list[Finding], repaired: Fault | None = None) -> None:
        for finding in findings:
            if repaired is not None:
                finding.repair = CURES[repaired.symptom].description
            self.sink.add(finding)
