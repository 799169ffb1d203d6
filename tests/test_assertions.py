"""A fault that a test expects is raised, and is no finding."""

import contextlib
import threading
import unittest

import pytest
import torch
from torch.utils.data import default_collate

import samedevice

CASE = unittest.TestCase()


def mix():
    return torch.ones(2).cuda() + torch.ones(2)


def by_context():
    with pytest.raises(RuntimeError, match="same device"):
        mix()


def by_tuple():
    with pytest.raises((KeyError, TypeError)):
        torch.ones(2).cuda().numpy()


def by_call():
    CASE.assertRaises(RuntimeError, mix)


def by_unittest():
    with CASE.assertRaisesRegex(RuntimeError, "same device"):
        mix()


def by_parameter():
    expectation = pytest.raises(RuntimeError)
    with expectation:
        mix()


def by_hand():
    try:
        mix()
    except RuntimeError:
        pass
    else:
        pytest.fail("it must raise")


def in_a_batch():
    with pytest.raises(RuntimeError, match="same device"):
        default_collate([torch.ones(2).cuda(), torch.ones(2)])


def in_an_optimizer():
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adagrad(model.parameters())
    model.cuda()(torch.ones(1).cuda()).backward()
    with pytest.raises(RuntimeError):
        optimizer.step()


@pytest.mark.parametrize(
    "test",
    [
        *(by_context, by_tuple, by_call, by_unittest, by_parameter, by_hand),
        *(in_a_batch, in_an_optimizer),
    ],
)
def test_an_expected_fault_is_raised_and_not_reported(test):
    with samedevice.check() as report:
        test()
    assert (report.findings, report.unchecked) == ([], [])


def another_kind():
    with pytest.raises(KeyError):
        mix()
        raise KeyError


def another_message():
    with pytest.raises(RuntimeError, match="size"):
        mix() + torch.ones(3).cuda()


def not_this_time():
    is_bad = False
    with pytest.raises(RuntimeError) if is_bad else contextlib.nullcontext():
        mix()


def after_the_block():
    with pytest.raises(RuntimeError):
        raise RuntimeError
    mix()


def in_a_thread():
    thread = threading.Thread(target=mix)
    thread.start()
    thread.join()


@pytest.mark.parametrize(
    "test", [another_kind, another_message, not_this_time, after_the_block, in_a_thread]
)
def test_a_fault_that_nothing_expects_is_reported(test):
    with samedevice.check() as report:
        test()
    assert len(report.errors) == 1
