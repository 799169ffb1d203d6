"""Views that a module holds in plain attributes, after a conversion."""

import pytest
import torch
from objects.models import module
from torch import nn

from samedevice.objects.adopt import adopt
from samedevice.objects.move import move


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture(params=["move", "adopt"])
def convert(request, device):
    if request.param == "move":
        return lambda model: move(model, device, torch.float64)
    return lambda model: adopt(model).to(device, torch.float64)


def test_overlapping_slices_stay_shared(convert, device):
    z = torch.zeros(4, dtype=torch.float64 if device == "cuda" else None)  # no kernel needed
    model = convert(module(head=z[:3], inner=module(tail=z[1:]), first=z[:1]))
    model.head.copy_(torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64))
    assert (model.inner.tail.tolist(), model.first.tolist()) == ([2, 3, 0], [1])
    assert (model.inner.tail.device.type, model.inner.tail.dtype) == (device, torch.float64)


@pytest.mark.parametrize("hold", [lambda table: table, nn.Parameter])
def test_a_view_of_a_transposed_tensor_stays_shared(convert, device, hold):
    table = hold(torch.zeros(4, 2).T)
    model = convert(module(table=table, row=table.detach()[1]))
    assert (model.row.data_ptr(), model.row.stride()) == (model.table[1].data_ptr(), (2,))
    assert (model.row.device.type, model.row.dtype) == (device, torch.float64)


CUTS = [
    lambda w: w.data,
    lambda w: w[1],
    lambda w: w.data[:, 1:, ::2].transpose(0, 3),
    lambda w: w.data[0, :1, 1].expand(5, 3),
]


@pytest.mark.parametrize("cut", CUTS)
def test_a_view_follows_its_base_into_another_memory_format(cut):
    conv = nn.Conv2d(4, 2, 3)
    model = adopt(module(conv=conv, view=cut(conv.weight)))
    for memory_format in (torch.channels_last, torch.contiguous_format):
        model.to(torch.float64, memory_format=memory_format)
        nn.init.normal_(conv.weight)
        assert model.view.tolist() == cut(conv.weight).tolist()


def test_a_flat_view_survives_a_memory_format_that_reorders_nothing():
    conv = nn.Conv2d(4, 2, 1)
    model = adopt(module(conv=conv, flat=conv.weight.data.view(-1)))
    model.to(torch.float64, memory_format=torch.channels_last)
    nn.init.ones_(conv.weight)
    assert model.flat.tolist() == [1] * 8


def test_a_view_that_the_memory_format_rules_out_moves_as_a_copy():
    conv = nn.Conv2d(4, 2, 3)
    model = adopt(module(conv=conv, flat=conv.weight.data.view(-1)))
    model.to(torch.float64, memory_format=torch.channels_last)
    assert model.flat.dtype == torch.float64
    assert model.flat.tolist() == conv.weight.flatten().tolist()


@pytest.mark.cuda
def test_an_alias_reaches_the_gpu_in_another_memory_format():
    conv = nn.Conv2d(2, 2, 2)
    model = adopt(module(conv=conv, alias=conv.weight.data))
    model.to("cuda", memory_format=torch.channels_last)
    assert model.alias.is_cuda and model.alias.is_set_to(conv.weight)
