import pytest
import torch
from torch import nn

from samedevice.objects.adopt import adopt
from samedevice.objects.where import where


def deep_model():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.LayerNorm(8)) for _ in range(100))
    )


def test_a_batch():
    batch = {"image": torch.ones(4, 256, device="meta"), "meta": [{"id": torch.arange(2)}], "n": 1}
    assert str(where(batch)).splitlines() == [
        "dict                       float32, int64  4.0 KiB on meta + 16 B on cpu",
        '|- ["image"]  [4, 256]     float32         4.0 KiB on meta',
        '`- ["meta"][0]["id"]  [2]  int64           16 B on cpu                    <- odd one out',
    ]


def test_a_hundred_layers_fit_a_screen_and_the_odd_one_shows():
    model = deep_model().to("meta")
    assert len(str(where(model)).splitlines()) <= 24
    model[57][0].extras = [nn.Linear(1, 1, bias=False)]
    found = where(model)
    assert (found.odd, found.unregistered) == (["[57][0].extras[0].weight"], ["[57][0].extras[0]"])
    text = str(found)
    assert len(text.splitlines()) <= 24
    assert all(part in text for part in ("99 x Sequential", "[57]", "<- unregistered", "<- odd"))
    assert not where(adopt(model, "meta")).unregistered


def test_many_unlike_parts_and_great_depth_fit_too():
    wide = {f"k{n}": [torch.ones(1) for _ in range(n)] for n in range(1, 60)}
    wide["odd"] = torch.ones(1, device="meta")
    deep = torch.ones(1)
    for _ in range(2000):
        deep = [deep, torch.ones(1)]
    assert '["odd"]' in str(where(wide))
    assert all(len(str(where(nest)).splitlines()) <= 24 for nest in (wide, deep))


def test_a_shared_tensor_counts_once():
    x = torch.ones(4)
    assert where([x, {"again": x}]).nbytes == {torch.device("cpu"): 16}


def test_what_belongs_on_the_cpu_is_not_odd():
    packed = nn.utils.rnn.pack_sequence([torch.ones(2)]).to("meta")
    assert where([packed, torch.tensor(1.0)]).odd == []


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_of_every_layout():
    eye = torch.eye(2)
    odd = [
        eye.to_sparse(),
        eye.to_sparse_csr(),
        torch.nested.nested_tensor([eye]),
        nn.LazyLinear(1),
    ]
    assert where(odd).nbytes == {torch.device("cpu"): 40 + 8 + 16}
    assert "LazyLinear" in str(where(odd))


def test_a_lone_tensor_and_none_at_all():
    assert str(where(torch.ones(2))) == "[2]  float32  8 B on cpu"
    assert str(where({"a": "b"})) == "dict: no tensors"


def test_notebooks_get_escaped_html_with_the_marks_in_bold():
    page = where({"<x>": torch.ones(1), "y": torch.ones(2, device="meta")})._repr_html_()
    assert "<x>" not in page and page.count("<b>") == 1


@pytest.mark.cuda
def test_gpus():
    device = torch.device("cuda", torch.cuda.device_count() - 1)
    model = nn.Linear(4, 4, device=device)
    model.table = torch.ones(1)
    found = where(model)
    assert found.nbytes == {device: 80, torch.device("cpu"): 4}
    assert found.odd == found.unregistered == [".table"]
