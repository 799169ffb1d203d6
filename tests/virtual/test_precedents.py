"""A call that was allowed once is not judged again. That must change no verdict and no value."""

import pytest
import torch

import samedevice
from probes import PROBES, outcome


@pytest.mark.filterwarnings("ignore")
def test_each_probe_ends_the_same_alone_and_after_all_the_others():
    alone = {}
    for code in PROBES:
        with samedevice.virtual_gpus(2):
            alone[code] = outcome(code)
    with samedevice.virtual_gpus(2):
        for _ in range(2):
            assert {code: outcome(code) for code in PROBES} == alone


def test_autocast_rounds_a_repeated_call_as_it_did_the_first():
    with samedevice.virtual_gpus():
        x = torch.randn(8, 8).cuda()
        for dtype in (torch.float16, torch.bfloat16):
            with torch.autocast("cuda", dtype):
                products = [x @ x for _ in range(2)]
            expected = (x.to(dtype).float() @ x.to(dtype).float()).to(dtype)
            for product in products:
                torch.testing.assert_close(product, expected, rtol=0, atol=0)
