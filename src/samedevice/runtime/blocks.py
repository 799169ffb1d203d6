"""`virtual_gpus`, `check` and `healing`."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager

from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding, Report
from samedevice.report.suppression import Suppressions
from samedevice.report.text import as_note, plain_failures
from samedevice.runtime.children import reaching_children
from samedevice.runtime.healer import Healer
from samedevice.runtime.relay import Relay
from samedevice.runtime.session import handling, virtual_gpu_count, watching
from samedevice.runtime.strict import Strict
from samedevice.runtime.totals import Totals
from samedevice.watch.mode import Watch


class FaultWarning(UserWarning):
    """A fault that `healing` or `heal` met. It is given once for each origin."""


@contextmanager
def virtual_gpus(count: int = 1) -> Iterator[None]:
    """Run the block with `count` virtual GPUs that raise what CUDA raises.

    Each such error gains a note with the line that caused it. Afterwards, virtual tensors are
    CPU tensors.
    """
    if count is None:
        raise ValueError("the number of virtual GPUs must be a positive integer, not None")
    with watching(count) as watch, handling(watch, Strict(watch)), reaching_children(watch):
        yield


@contextmanager
def check(virtual_gpus: int | None = None, *, real: bool = False) -> Iterator[Report]:
    """Run the block past its faults, and collect them in the report.

    Args:
        virtual_gpus: How many. By default those that are already on, or else one.
        real: Use the machine's own GPUs.

    Raises:
        RuntimeError: At the end, if a bug in samedevice has left the report incomplete.
    """
    if real and virtual_gpus is not None:
        raise ValueError("give `virtual_gpus` or `real=True`, not both")
    if virtual_gpus is None and not real and Watch.current is None:
        virtual_gpus = 1
    with repairing(virtual_gpus, Ledger(screen=Suppressions().screen)) as report:
        yield report
    if report.failures:
        raise RuntimeError(plain_failures(report))


@contextmanager
def healing() -> Iterator[Report]:
    """Repair whatever runs inside, on the real GPUs or on virtual ones that are already on.

    Each cause is warned about once, as a `FaultWarning`.
    """
    with repairing(None, Ledger(warn), follow_results=False) as report:
        yield report
    if report.failures:
        warnings.warn(plain_failures(report), RuntimeWarning, stacklevel=3)


def warn(finding: Finding) -> None:
    place = finding.user_site or finding.site
    warnings.warn_explicit(as_note(finding), FaultWarning, place.path, place.line)


@contextmanager
def repairing(
    gpus: int | None, ledger: Ledger, *, follow_results: bool = True, adopts: bool = False
) -> Iterator[Report]:
    """The one path behind `check`, `healing` and the commands."""
    report = ledger.report
    with watching(gpus, follow_results) as watch, closing(Relay(ledger)) as relay:
        healer, totals = Healer(watch, relay, adopts), Totals(watch)
        report.virtual_gpus = virtual_gpu_count(watch)
        try:
            with handling(watch, healer), reaching_children(watch):
                yield report
            report.finished = True
        finally:
            healer.conclude()
            relay.add_totals(totals.so_far())
