"""What frameworks do, without the frameworks: each of these once gave a false or a poor report."""

import runpy

import pytest
import torch
from torch import nn

import samedevice

LIBRARY = """
import torch

class Tally(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.add_state()

    def add_state(self):
        self.defaults = {'total': torch.zeros(3)}
        self.total = self.defaults['total'].clone()

    def _apply(self, convert):
        self.total, self.defaults['total'] = map(convert, (self.total, self.defaults['total']))
        return super()._apply(convert)

    def forward(self, x):
        before, self.total = self.total, self.defaults['total'].clone()
        self.total += x
        self.total = before + x

def add(x, y, depth):
    return add(x, y, depth - 1) if depth else x + y
"""


@pytest.fixture
def library(tmp_path):
    path = tmp_path / "site-packages" / "library.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)
    return runpy.run_path(str(path))


@pytest.mark.parametrize(
    ("hold", "rule"),
    [(lambda tally: tally, "model-not-moved"), (lambda tally: [tally], "unregistered-module")],
)
def test_a_module_that_moves_its_own_state_is_the_users_to_move(library, hold, rule):
    with samedevice.check() as report:
        tally = library["Tally"]()
        if (held := hold(tally)) is not tally:
            model = nn.Linear(1, 1)
            model.metrics = held
            model.cuda()
        tally(torch.ones(3).cuda())
        library["Tally"]().cuda()(torch.ones(3).cuda())
    assert [(f.rule, f.origin.path) for f in report.findings] == [(rule, __file__)]


def test_the_users_line_is_found_above_a_deep_stack(library):
    with samedevice.check() as report:
        library["add"](torch.ones(3).cuda(), torch.ones(3), depth=40)
    [finding] = report.findings
    assert (finding.site.package, finding.user_site.path) == ("library", __file__)
