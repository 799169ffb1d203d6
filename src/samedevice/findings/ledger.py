"""Keeps one finding per rule and origin."""

import copy
import threading
import warnings
from collections.abc import Callable

from samedevice.findings.catalogue import ECHOES, STRAY_TENSOR_RULES, Rule
from samedevice.findings.records import Finding, Report


class Ledger:
    """Merges what threads and processes find into a report."""

    def __init__(self, announce: Callable[[Finding], None] | None = None) -> None:
        self.report = Report()
        self._announce = announce
        self._by_line: dict[tuple[str, int], list[Finding]] = {}
        self._lock = threading.RLock()

    def add(self, finding: Finding) -> None:
        """Count `finding.count` more hits of this cause."""
        place = finding.origin or finding.site
        with self._lock:
            neighbours = self._by_line.setdefault((place.path, place.line), [])
            known = next((old for old in neighbours if _covers(old.rule, finding.rule)), None)
            if known is None:
                known = copy.copy(finding)
                neighbours.append(known)
                self.report.findings.append(known)
            elif (known.severity, finding.severity) == ("warning", "error"):
                vars(known).update(vars(finding))
            else:
                if (known.rule, known.severity) == (finding.rule, finding.severity):
                    known.count += finding.count
                known.caveat = known.caveat or finding.caveat
                return
        if self._announce:
            self._announce(known)

    def add_unchecked(self, what: str) -> None:
        if what not in self.report.unchecked:
            self.report.unchecked.append(what)

    def add_failure(self, traceback: str) -> None:
        if traceback not in self.report.failures:
            self.report.failures.append(traceback)
            text = f"a bug in samedevice has left its findings incomplete:\n{traceback}"
            warnings.warn(text, RuntimeWarning, stacklevel=1)


def _covers(earlier: Rule, later: Rule) -> bool:
    alike = earlier == later or {earlier, later} <= STRAY_TENSOR_RULES
    return alike or later in ECHOES.get(earlier, ())
