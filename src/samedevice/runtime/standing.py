"""A check that stays on, and is asked from time to time what it has found."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from samedevice.findings.ledger import Ledger
from samedevice.findings.records import Finding, Report
from samedevice.runtime.children import reaching_children
from samedevice.runtime.healer import Healer
from samedevice.runtime.relay import Relay
from samedevice.runtime.session import handling, virtual_gpu_count, watching
from samedevice.runtime.totals import Totals
from samedevice.watch.mode import Watch


def is_checking() -> bool:
    """Whether some check, such as that of `samedevice check -m pytest`, takes faults already."""
    return Watch.current is not None and isinstance(Watch.current.default_handler, Healer)


class StandingCheck:
    """For a run of tests, whose GPU tensors and workers outlive any one of them."""

    def __init__(self, gpus: int, screen: Callable[[Finding], Finding | None]) -> None:
        self._ledger = Ledger(screen=screen)
        with ExitStack() as scopes:
            self._watch = watch = scopes.enter_context(watching(gpus))
            self._relay = scopes.enter_context(closing(Relay(self._ledger)))
            scopes.enter_context(handling(watch, Healer(watch, self._relay)))
            self._totals = Totals(watch)
            self._scopes = scopes.pop_all()

    def reach_children(self) -> None:
        self._scopes.enter_context(reaching_children(self._watch))

    def take(self) -> Report:
        """What has been found since the last call."""
        watch, healer = self._watch, self._watch.default_handler
        if isinstance(healer, Healer) and healer.sink is self._relay:  # else a block is open
            healer.conclude()
            watch.default_handler = Healer(watch, self._relay)
        self._relay.collect()
        self._relay.add_totals(self._totals.so_far())
        self._totals = Totals(watch)
        report = self._ledger.restart()
        report.virtual_gpus = virtual_gpu_count(watch)
        return report

    def close(self) -> None:
        self._scopes.close()
