"""Our containers must answer as the built-in ones do, and register whatever they hold."""

import copy
import operator

import pytest
import torch
from torch import nn

from samedevice.objects.containers import AdoptedDict, AdoptedList, AdoptedTuple

A, B, C = nn.Linear(1, 1), nn.ReLU(), nn.Linear(2, 2)

READS = [
    len,
    lambda s: (s[0], s[-1], s[torch.tensor(1)], [*s[::-1]], [*reversed(s)]),
    lambda s: (s.index(B), s.count(A), B in s, C in s, bool(s[:0])),
    lambda s: [*s * 2, *2 * s, *s + s],
]
LIST_EDITS = [
    lambda s: (s == [A, torch.relu, B], s != [], [C] + s, [*s + [C]]),  # noqa: RUF005
    lambda s: s.append(C),
    lambda s: s.extend([C, None]),
    lambda s: s.insert(-1, C),
    lambda s: (s.pop(), s.pop(0)),
    lambda s: s.remove(A),
    lambda s: s.reverse(),
    lambda s: s.sort(key=str),
    lambda s: s.clear(),
    lambda s: s.copy().pop(),
    lambda s: copy.copy(s).pop(),
    lambda s: operator.iadd(s, [C]) is s,
    lambda s: operator.setitem(s, 1, C),
    lambda s: operator.setitem(s, slice(0, 2), [C]),
    lambda s: operator.delitem(s, slice(1, None)),
]
DICT_EDITS = [
    lambda d: ([*d.items()], [*d.values()], [*reversed(d)], len(d), 1 in d, 2 in d),
    lambda d: (d[1], d["1"], d["train"], d.get("other", 5), d == {}, d == dict(d)),
    lambda d: (d.pop(1), d.pop(1, None), d.popitem()),
    lambda d: (d.setdefault("train", C), d.setdefault((1, 2), C)),
    lambda d: d.update({"a.b": C, 1: torch.relu}),
    lambda d: (dict(d | {2: C}), {2: C} | d, d.copy().popitem()),
    lambda d: operator.ior(d, {2: C}) is d,
    lambda d: d.clear(),
]


def layers(items):
    return {item for item in items if isinstance(item, nn.Module)}


@pytest.mark.parametrize("use", READS + LIST_EDITS)
def test_list(use):
    plain = [A, torch.relu, B]
    ours = AdoptedList(plain)
    assert use(ours) == use(plain)
    assert [*ours] == plain
    assert dict(ours.named_children()) == {str(plain.index(m)): m for m in layers(plain)}


@pytest.mark.parametrize("use", READS)
def test_tuple(use):
    plain = (A, torch.relu, B)
    assert use(AdoptedTuple(plain)) == use(plain)


@pytest.mark.parametrize("use", DICT_EDITS)
def test_dict(use):
    plain = {1: A, "1": B, "train": torch.relu}
    ours = AdoptedDict(plain)
    assert use(ours) == use(plain)
    assert [*ours.items()] == [*plain.items()]
    assert set(ours.eval().children()) == layers(plain.values())


def test_errors_are_those_of_the_built_ins():
    with pytest.raises(IndexError, match="list index out of range"):
        AdoptedList([A])[1]
    with pytest.raises(KeyError, match="missing"):
        AdoptedDict({})["missing"]
    with pytest.raises(TypeError, match="does not support item assignment"):
        AdoptedTuple([A])[0] = B


def test_move_to_end():
    ours = AdoptedDict({"a": A, "b": B, "c": C})
    ours.move_to_end("a")
    ours.move_to_end("c", last=False)
    assert [*ours] == ["c", "b", "a"]


def test_checkpoint_names_are_stable_for_any_key():
    ours = AdoptedDict(dict.fromkeys(["a.b", "keys", 0.5, (1, "x"), int, object()], A))
    assert [name for name, _ in ours.named_modules(remove_duplicate=False)][1:] == [
        "a_b",
        "keys_",
        "0_5",
        "1_x",
        "int",
        "5",
    ]


def test_a_layer_swapped_by_name_is_seen_by_index():
    ours = AdoptedList([nn.BatchNorm1d(1)])
    assert type(nn.SyncBatchNorm.convert_sync_batchnorm(ours)[0]) is nn.SyncBatchNorm


def test_torch_functions_take_them():
    weights = AdoptedList([nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))])
    assert torch.stack(weights).tolist() == [[1], [0]]
    assert torch.cat(tensors=weights[::-1]).tolist() == [0, 1]
