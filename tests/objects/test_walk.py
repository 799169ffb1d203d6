import collections
import io
import types

import pytest
import torch
from torch import nn

from samedevice.objects.walk import Node, walk


def tensor_paths(root):
    return [node.path for node in walk(root) if isinstance(node.value, torch.Tensor)]


def holding(value):
    return types.SimpleNamespace(mask=value)


def test_paths_are_python_that_leads_to_the_value():
    point = collections.namedtuple("Point", "x y")
    layers = nn.ModuleDict({"a": nn.Sequential(nn.Linear(1, 1, bias=False))})
    batch = {"meta": [0, "a", holding(torch.ones(1))], 3: point(1, torch.ones(1)), (1, 2): layers}
    assert tensor_paths(batch) == ['["meta"][2].mask', "[3].y", '[(1, 2)]["a"][0].weight']
    assert all(eval("batch" + node.path, {"batch": batch}) is node.value for node in walk(batch))


def test_each_object_comes_once_despite_cycles_and_depth():
    nest = bottom = [torch.ones(1)]
    for _ in range(5000):
        nest = [nest]
    bottom += [nest, bottom[0]]
    assert tensor_paths(nest) == ["[0]" * 5001]


def test_no_code_of_the_object_runs():
    def refuse(*args):
        raise AssertionError("the walker ran the object's code")

    class Guarded(dict):
        __slots__ = ("__dict__", "__private", "unset")
        __getattribute__ = __iter__ = __len__ = __bool__ = __eq__ = items = values = refuse
        __class__ = lazy = property(refuse)

        def __init__(self):
            dict.__init__(self, item=torch.ones(1))
            self.__private = torch.ones(1)
            self.public = torch.ones(1)

    paths = [node.path for node in walk(Guarded())]
    assert paths == ["", '["item"]', ".public", "._Guarded__private"]


class File(io.StringIO):
    pass


class DuckDataset:
    pass


@pytest.mark.parametrize(
    "build",
    [
        lambda: type("Class", (), {}),
        lambda: lambda: None,
        lambda: types.ModuleType("module"),
        File,
        torch.utils.data.TensorDataset,
        DuckDataset,
    ],
)
def test_code_files_and_datasets_are_not_entered(build):
    opaque = build()
    opaque.table = torch.ones(1)
    assert [node.value for node in walk([opaque])][1:] == [opaque]


def test_strings_and_numbers_get_no_nodes():
    assert [node.path for node in walk({"names": ["a"] * 1000, "n": 3})] == ["", '["names"]']


def test_enter_prunes_and_a_node_continues_its_path():
    root = {"a": [torch.ones(1)]}
    _, inner = walk(root, enter=lambda node: node.parent is None)
    assert isinstance(inner, Node)
    assert tensor_paths(inner) == ['["a"][0]']


def test_a_registered_member_gets_its_registered_path():
    model = nn.Sequential(nn.ReLU(), nn.Linear(1, 1, bias=False))
    model[0].shortcut = [model[1]]
    assert tensor_paths(model) == ["[1].weight"]
