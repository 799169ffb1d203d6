"""Scripted modules run from their Python source, and stay the objects that torch made."""

import io

import pytest
import torch
from torch import nn

import samedevice

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="needs TorchScript"),
]


class Noisy(nn.Module):
    def forward(self, x):
        return x + torch.ones(x.shape)


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = torch.full((3,), 2.0)

    def forward(self, x):
        return x * self.scale


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        shared = nn.Dropout()
        self.layers = nn.ModuleList([shared, nn.Linear(4, 4), nn.BatchNorm1d(4), shared])
        self.memory, self.mixer = nn.LSTM(4, 4), nn.TransformerEncoderLayer(4, 2, 8)
        self.register_buffer("last", torch.zeros(4))
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        for layer in self.layers:
            x = layer(x)
        x = self.mixer(self.memory(x.unsqueeze(1))[0] + self.last).squeeze(1)
        self.last = x.detach().mean(0)
        return x if torch.jit.is_scripting() else -x

    @torch.jit.export
    def doubled(self):
        return self.last * 2


@pytest.mark.parametrize(
    ("kind", "rule", "function"),
    [
        (Noisy, "cpu-tensor-in-forward", "Noisy.forward"),
        (Scaled, "unregistered-tensor", "Scaled.__init__"),
    ],
)
@pytest.mark.parametrize("moves_first", [True, False])
def test_a_stray_is_found_at_its_line(kind, rule, function, moves_first):
    with samedevice.check() as report:
        model = nn.Sequential(nn.Identity(), kind())
        model = torch.jit.script(model.cuda()) if moves_first else torch.jit.script(model).cuda()
        assert model(torch.ones(3).cuda()).tolist() == [2, 2, 2]
    assert [(f.rule, f.origin.function) for f in report.findings] == [(rule, function)]
    assert report.unchecked == []


def life_of_a_scripted_model(device):
    torch.manual_seed(0)
    original = Stateful()
    model = torch.jit.script(original).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        model(torch.randn(5, 4).to(device)).square().mean().backward()
        optimizer.step()
    output = model.eval()(torch.randn(5, 4).to(device))
    assert (model.calls, original.calls, original.training) == (3, 0, True)
    torch.jit.save(model, file := io.BytesIO())
    saved = torch.jit.load(io.BytesIO(file.getvalue()), map_location="cpu").state_dict()
    return output.cpu(), model.doubled().cpu(), saved


def test_state_and_values_are_those_of_the_compiled_code():
    with samedevice.check() as report:
        values = life_of_a_scripted_model("cuda")
    assert (report.findings, report.unchecked) == ([], [])
    torch.testing.assert_close(values, life_of_a_scripted_model("cpu"))
