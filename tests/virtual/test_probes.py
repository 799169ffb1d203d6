import re

import pytest
import torch

import samedevice
from probes import PROBES, outcome

pytestmark = pytest.mark.filterwarnings("ignore")

# Both refuse these with the same exception, in other words.
OTHER_WORDING = {
    "g.index_put_((gi,), c, accumulate=True)",
    "torch.block_diag(g, c)",
    "g.grad = h; g.grad",
    "nn.LSTMCell(3, 3)(g)",
    "torch.sparse.mm(c.to_sparse(), g)",
    "torch.histogram(g, 3)",
    "F.scaled_dot_product_attention(g[None], g[None], g[None], cb)",  # from torch 2.14 on
}
NEEDS_TWO_GPUS = re.compile(r"\bh\b|cuda:[1-9]|\.to\(1\)|device=1|device\(5\)|properties")


def essence(code, text):
    """The name of the C++ wrapper is left out: it differs with the shapes and with cuDNN."""
    return text.partition(":")[0] if code in OTHER_WORDING else re.sub(r"in method \w+", "", text)


@pytest.mark.parametrize("code", PROBES)
def test_the_virtual_gpu_does_what_cuda_does(code):
    with samedevice.virtual_gpus(2):
        assert essence(code, outcome(code)) == essence(code, PROBES[code])


@pytest.mark.nullrt
@pytest.mark.parametrize("code", PROBES)
def test_the_table_is_what_cuda_does(code):
    assert outcome(code) == PROBES[code]


@pytest.mark.gpu
@pytest.mark.parametrize("code", PROBES)
def test_hardware_refuses_and_places_as_the_table_says(code):
    if NEEDS_TWO_GPUS.search(code) and torch.cuda.device_count() != 2:
        pytest.skip("needs exactly two GPUs")
    real, recorded = outcome(code), PROBES[code]
    assert "Error: " in real if "Error: " in recorded else real == recorded
