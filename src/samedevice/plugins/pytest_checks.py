"""The hooks that check tests. They are registered only in a run that has something to check."""

import traceback
from collections.abc import Generator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from samedevice.findings.records import Report
from samedevice.plugins.tally import Tally
from samedevice.report.baseline import Baseline
from samedevice.report.config import Config, ConfigError, valid_gpu_count
from samedevice.report.suppression import Suppressions
from samedevice.report.text import TextReport, plain

if TYPE_CHECKING:
    from samedevice.runtime.standing import StandingCheck

Node = pytest.Item | pytest.Collector
_UNTOLD = pytest.StashKey[str]()


class Faults(pytest.fail.Exception, RuntimeError):  # type: ignore[name-defined, misc]
    """A RuntimeError too, so that `xfail(raises=RuntimeError)` means what it does on CUDA."""

    __module__ = "builtins"  # as pytest's own, to leave the summary's line to the finding

    def __init__(self, text: str) -> None:
        super().__init__(text, pytrace=False)  # type: ignore[call-arg]


class Checks:
    def __init__(self, config: pytest.Config) -> None:
        folder = config.invocation_params.dir
        try:
            settings = Config.nearest(config.rootpath, folder)
            baseline = Baseline(settings.baseline) if settings.baseline else None
        except ConfigError as error:
            raise pytest.UsageError(f"samedevice: {error}") from None
        self._config, self._gpus = config, settings.virtual_gpus or 1
        self._text = TextReport(folder)
        self.tally = Tally(Suppressions(settings, baseline))
        self._check: StandingCheck | None = None
        self._covered: set[Node] = set()
        self._untaken: list[Report] = []

    def cover_the_run(self, gpus: int | None) -> None:
        if self._check is None:
            try:
                self._gpus = self._gpus if gpus is None else valid_gpu_count(gpus)
            except ValueError as error:
                raise pytest.UsageError(f"--virtual-gpus: {error}") from None
            self._config.add_cleanup(self._start(self._gpus).close)

    def _start(self, gpus: int) -> "StandingCheck":
        from samedevice.runtime.standing import StandingCheck

        self._check = StandingCheck(gpus, self.tally.screen)
        return self._check

    def cover(self, node: Node) -> None:
        """Have the GPUs that this test, class or module is marked for, until its teardown."""
        if node in self._covered:
            return
        from samedevice.runtime.session import watching
        from samedevice.runtime.standing import is_checking

        gpus, scopes = self._gpus_for(node), ExitStack()
        self._covered.add(node)
        scopes.callback(self._covered.remove, node)
        node.addfinalizer(scopes.close)
        if self._check is None and not is_checking():
            self._start(gpus).reach_children()
            scopes.callback(self._stop)
        else:
            scopes.enter_context(watching(gpus))

    def _stop(self) -> None:
        if self._check is not None:
            self._untaken.append(self._check.take())
            self._check.close()
            self._check = None

    def _gpus_for(self, node: Node) -> int:
        marker = node.get_closest_marker("samedevice")
        given = [*marker.args, *marker.kwargs.values()] if marker else []
        try:
            if len(given) > 1 or (marker and set(marker.kwargs) - {"virtual_gpus"}):
                raise ValueError("its only argument is `virtual_gpus`")
            return valid_gpu_count(given[0]) if given else self._gpus
        except ValueError as error:
            complaint = f"the marker `samedevice`: {error}"
        pytest.fail(complaint, pytrace=False)

    def _take(self) -> list[Report]:
        reports, self._untaken = self._untaken, []
        return [*reports, self._check.take()] if self._check else reports

    def pytest_report_header(self) -> str | None:
        plural = "" if self._gpus == 1 else "s"
        return f"samedevice: {self._gpus} virtual GPU{plural}" if self._check else None

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self) -> None:
        # The workers of xdist start checks of their own.
        if self._check and not self._config.pluginmanager.has_plugin("dsession"):
            self._check.reach_children()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, request: pytest.FixtureRequest) -> None:
        # A fixture that unmarked tests share must not see a GPU that they will not.
        if request.node.get_closest_marker("samedevice"):
            self.cover(request.node)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        for report in self._take():
            self.tally.add(report, test=None)
        return (yield from self._judged(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        if item.get_closest_marker("samedevice"):
            self.cover(item)
        self.tally.tests += self._check is not None
        return (yield from self._judged(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None, Any, Any]:
        return (yield from self._judged(item))

    def _judged(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """One phase of a test. An error of its own stands, and gains our report as a section."""
        __tracebackhide__ = True
        try:
            result = yield
        except (pytest.skip.Exception, pytest.xfail.Exception):
            self._fail_on_faults(item)  # on CUDA it would not have come so far
            raise
        except BaseException as error:
            from samedevice.watch.tracebacks import is_our_bug

            if is_our_bug(error):
                self._untaken.append(Report(failures=[traceback.format_exc()]))
            self._conclude(item)
            raise
        self._fail_on_faults(item)
        return result

    def _fail_on_faults(self, item: pytest.Item) -> None:
        __tracebackhide__ = True
        if text := self._conclude(item):
            raise Faults(text) from None

    def _conclude(self, item: pytest.Item) -> str:
        text = ""
        for report in self._take():
            self.tally.add(report, item.nodeid)
            text += plain(line for f in report.errors for line in (*self._text.full(f), []))
            text += plain(self._text.failures(report))
        item.stash[_UNTOLD] = text = text.rstrip("\n")
        return text

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        text, item.stash[_UNTOLD] = item.stash.get(_UNTOLD, ""), ""
        error = call.excinfo.value if call.excinfo else None
        if isinstance(error, Faults):
            return report
        if text and (report.failed or not hasattr(report, "wasxfail")):
            # unittest keeps a test's own outcome aside, and pytest prefers that to ours.
            if report.failed and hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection("samedevice", text)  # type: ignore[union-attr]
            else:
                report.outcome, report.longrepr = "failed", text
        elif report.failed and (gap := _beyond_simulation(error)) is not None:
            path, line, _ = item.reportinfo()
            self.tally.add(Report(unchecked=[f"{item.nodeid} was skipped: {gap}"]), item.nodeid)
            report.outcome, report.longrepr = "skipped", (str(path), (line or 0) + 1, str(gap))
        return report

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for report in self._take():
            self.tally.add(report, test=None)
        if hasattr(self._config, "workeroutput"):
            self._config.workeroutput["samedevice"] = self.tally.export()
        elif self.tally.report.failures:
            session.exitstatus = pytest.ExitCode.INTERNAL_ERROR
        elif self.tally.has_errors_outside_tests and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self.tally.tests or self.tally.report.findings or self.tally.report.failures:
            terminalreporter.section("samedevice")
            terminalreporter.write(plain(self.tally.lines(self._text)))


def _beyond_simulation(error: BaseException | None) -> BaseException | None:
    """Such a test needs a real GPU, and so is skipped as it was before."""
    from samedevice.virtual.machine import NotSimulatedError

    seen = set()
    while error is not None and id(error) not in seen:
        if isinstance(error, NotSimulatedError):
            return error
        seen.add(id(error))
        error = error.__cause__
    return None
