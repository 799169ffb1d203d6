"""The entry point of pytest. It imports torch only when a run or a test asks for a GPU."""

# Every run of pytest loads this, also of versions that lack the types named here.
from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    import torch

    from samedevice.plugins.pytest_checks import Checks

_CHECKS = "samedevice-checks"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("samedevice")
    group.addoption(
        "--samedevice",
        action="store_true",
        help="run every test with a virtual GPU, and fail those with a device or dtype fault",
    )
    group.addoption("--virtual-gpus", type=int, metavar="N", help="how many (default: 1)")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest, whose `skipif` and constants must see the GPU."""
    _obey_flags(early_config, early_config.known_args_namespace)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "samedevice(virtual_gpus=1): check this test on virtual GPUs, in any run"
    )
    _obey_flags(config, config.option)  # for a plugin that a conftest has loaded


def _obey_flags(config: pytest.Config, flags: argparse.Namespace) -> None:
    if getattr(flags, "help", False):
        return
    if flags.samedevice:
        _checks(config).cover_the_run(flags.virtual_gpus)
    elif flags.virtual_gpus is not None:
        raise pytest.UsageError("--virtual-gpus needs --samedevice")


def _checks(config: pytest.Config) -> Checks:
    if not config.pluginmanager.has_plugin(_CHECKS):
        from samedevice.plugins.pytest_checks import Checks

        config.pluginmanager.register(Checks(config), _CHECKS)
    checks: Checks = config.pluginmanager.getplugin(_CHECKS)
    return checks


def pytest_collection_finish(session: pytest.Session) -> None:
    for item in session.items:
        is_marked = item.get_closest_marker("samedevice") is not None
        if is_marked or "virtual_gpu" in getattr(item, "fixturenames", ()):
            _checks(session.config)
            if not is_marked:
                item.add_marker("samedevice")


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node: object) -> None:
    """A worker of xdist has ended."""
    if (found := getattr(node, "workeroutput", {}).get("samedevice")) is not None:
        _checks(node.config).tally.absorb(found)  # type: ignore[attr-defined]


@pytest.fixture
def virtual_gpu(request: pytest.FixtureRequest) -> torch.device:
    """The device `cuda:0`. A test that asks for it is checked as if marked `samedevice`."""
    import torch

    _checks(request.config).cover(request.node)
    return torch.device("cuda", 0)
