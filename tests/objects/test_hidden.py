import types

import pytest
import torch
from objects.models import module
from torch import nn
from torch.nn.utils import prune

from samedevice.objects.adopt import adopt
from samedevice.objects.hidden import hidden_members, module_paths


def paths(model):
    return [hidden.path for hidden in hidden_members(model)]


def test_finds_members_behind_every_kind_of_holder():
    layer = module(fc=nn.Linear(1, 1), table=torch.ones(1))
    encoder = module(
        layers=[layer],
        gains={"a": (nn.Parameter(torch.ones(1)),)},
        seen={torch.ones(1)},
        prior=torch.distributions.Normal(0.0, 1.0),
    )
    assert paths(nn.Sequential(nn.ReLU(), module(encoder=encoder))) == [
        "[1].encoder.layers[0]",
        '[1].encoder.gains["a"][0]',
        "[1].encoder.seen{...}",
        "[1].encoder.prior.loc",
        "[1].encoder.prior.scale",
        "[1].encoder.layers[0].table",
    ]


def test_tells_who_holds_a_member():
    model = module(inner=module(tables=[torch.ones(1)]))
    (hidden,) = hidden_members(model)
    assert hidden.value is model.inner.tables[0]
    assert (hidden.owner, hidden.attribute) == (model.inner, "tables")
    assert hidden.node.parent.value is model.inner.tables


def test_aliases_are_left_out():
    body, hidden = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1)), nn.Linear(1, 1)
    aliases = [body[0], body[0].weight, body[1].running_mean, body[:1], hidden.weight]
    assert paths(module(aliases=aliases, body=body, layers=[hidden, hidden])) == [".layers[0]"]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.LSTM(2, 2, num_layers=2),
        lambda: nn.Transformer(4, 2, 1, 1, 4, batch_first=True),
        lambda: nn.utils.weight_norm(nn.Linear(2, 2)),
        lambda: nn.utils.spectral_norm(nn.Linear(2, 2)),
        lambda: nn.utils.parametrizations.orthogonal(nn.Linear(2, 2)),
        lambda: prune.l1_unstructured(nn.Linear(2, 2), "weight", 0.5),
        lambda: nn.LazyLinear(2),
        lambda: nn.ParameterList([torch.ones(1)]),
        lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(2, 2))),
    ],
)
def test_stock_layers_hide_nothing_and_adoption_leaves_them_alone(build):
    model = build()
    attributes = set(vars(model))
    assert paths(model) == []
    assert set(vars(adopt(model))) == attributes


def test_what_the_model_only_refers_to_is_left_out():
    class Trainer:
        best = None

    model = module(fc=nn.Linear(1, 1))
    parent = module(child=model, table=torch.ones(1))
    optimizer = torch.optim.Adam(model.parameters())
    model.fc.weight.sum().backward()
    optimizer.step()
    model.parent = [parent]
    model.optimizer = optimizer
    model.loop = types.SimpleNamespace(optimizers=[optimizer], best=torch.ones(1))
    model.duel = types.SimpleNamespace(generator=model, critic=nn.Linear(1, 1))
    model.trainer = Trainer()
    model.trainer.best = torch.ones(1)
    assert paths(model) == []


def test_a_helper_may_refer_back_to_its_model():
    model = module()
    model.helper = types.SimpleNamespace(model=model, window=torch.ones(1))
    assert paths(model) == [".helper.window"]


def test_batch_sizes_belong_on_the_cpu():
    assert paths(module(packed=nn.utils.rnn.pack_sequence([torch.ones(2)]))) == [".packed.data"]


def test_after_adoption_only_what_is_still_untrained_is_listed():
    model = module(teacher=[nn.Linear(1, 1)], tables=[torch.ones(1)], later=[])
    adopt(model, keep_hidden=["teacher"])
    assert paths(model) == []
    model.later.append(nn.Linear(1, 1))
    assert paths(model) == [".later[0]"]


def test_module_paths():
    model = module(body=nn.Sequential(nn.ReLU()), heads=nn.ModuleDict({"a": nn.ReLU()}))
    found = module_paths(model)
    assert [found[id(m)] for m in model.modules()] == [
        "",
        ".body",
        ".body[0]",
        ".heads",
        '.heads["a"]',
    ]
