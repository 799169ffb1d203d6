import re

import pytest
import torch

import samedevice
from probes import PROBES, outcome

pytestmark = pytest.mark.filterwarnings("ignore")


def essence(text):
    """Without the name of the C++ wrapper, which differs with the sample's shape and cuDNN."""
    return re.sub(r"in method \w+", "", text)


@pytest.mark.parametrize("code", PROBES)
def test_the_virtual_gpu_does_what_cuda_does(code):
    with samedevice.virtual_gpus(2):
        assert essence(outcome(code)) == essence(PROBES[code])


@pytest.mark.cuda
@pytest.mark.parametrize("code", PROBES)
def test_cuda_does_what_the_table_says(code):
    if torch.cuda.device_count() != 2:
        pytest.skip("needs exactly two GPUs")
    with torch.backends.cudnn.flags(enabled=False):
        assert outcome(code) == PROBES[code]
