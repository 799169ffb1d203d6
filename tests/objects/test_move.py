import collections
import dataclasses
import types
import weakref

import attrs
import pydantic
import pytest
import torch
from torch import nn
from torch.utils import _pytree

from samedevice.objects.move import move
from samedevice.objects.walk import walk

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass
class Record:
    value: object


@dataclasses.dataclass(frozen=True, slots=True)
class SealedRecord:
    value: object


@dataclasses.dataclass
class WithSquare:
    value: object
    square: object = dataclasses.field(init=False)

    def __post_init__(self):
        self.square = self.value**2


@attrs.frozen
class AttrsRecord:
    value: object


class PydanticRecord(pydantic.BaseModel, arbitrary_types_allowed=True, frozen=True):
    value: torch.Tensor


class Plain:
    def __init__(self, value):
        self.value = value


class Sample(dict):
    def __init__(self, value, name):
        super().__init__(value=value)
        self.name = name


class Clip(list):
    def __init__(self, frame, rate):
        super().__init__([frame])
        self.rate = rate


class Tagged(tuple):
    def __new__(cls, value, tag):
        self = super().__new__(cls, [value])
        self.tag = tag
        return self


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Encoding(collections.UserDict):
    def to(self, device):
        self.data = {k: v.to(device) if torch.is_tensor(v) else v for k, v in self.items()}
        return self


class ReturnsNew(Plain):
    def to(self, where):
        return ReturnsNew(self.value.to(where))


class ReturnsNone(Plain):
    def to(self, *args, **kwargs):
        self.value = self.value.to(*args, **kwargs)


HOLDERS = {
    "dict": lambda x: {"x": x, "names": ["a"], "none": None, 3: 4},
    "ragged dicts": lambda x: [{"a": x}, {"b": [torch.ones(5)], "c": ()}],
    "tuple": lambda x: (1, (x,)),
    "namedtuple": lambda x: Pair(x, "a"),
    "struct sequence": lambda x: x.max(0),
    "OrderedDict": lambda x: collections.OrderedDict(x=x),
    "defaultdict": lambda x: collections.defaultdict(list, x=x),
    "Counter": lambda x: collections.Counter({"x": x}),
    "ChainMap": lambda x: collections.ChainMap({"x": x}),
    "UserDict": lambda x: collections.UserDict(x=x),
    "UserList": lambda x: collections.UserList([x]),
    "mapping proxy": lambda x: types.MappingProxyType({"x": x}),
    "deque": lambda x: collections.deque([x], maxlen=2),
    "set": lambda x: {x},
    "frozenset of records": lambda x: frozenset({SealedRecord(x)}),
    "dict subclass": lambda x: Sample(x, "a"),
    "list subclass": lambda x: Clip(x, torch.ones(1)),
    "tuple subclass": lambda x: Tagged(x, torch.ones(1)),
    "attribute dict": lambda x: AttributeDict(x=x),
    "dataclass": Record,
    "frozen dataclass with slots": SealedRecord,
    "dataclass with a derived field": WithSquare,
    "attrs": AttrsRecord,
    "pydantic": lambda x: PydanticRecord(value=x),
    "namespace": lambda x: types.SimpleNamespace(x=x),
    "plain object": Plain,
    "distribution": lambda x: torch.distributions.LogNormal(x, x + 1),
    "encoding": lambda x: Encoding(ids=x, spans=[torch.ones(1)]),
    "to that returns a new object": ReturnsNew,
    "to that returns nothing": ReturnsNone,
}


@pytest.fixture(params=["meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    if request.param == "cuda":
        return torch.device("cuda", torch.cuda.device_count() - 1)
    return torch.device("meta")


def tensors(obj):
    return [node.value for node in walk(obj) if isinstance(node.value, torch.Tensor)]


def outline(obj):
    return [(node.path, type(node.value)) for node in walk(obj)]


@pytest.mark.parametrize("build", HOLDERS.values(), ids=HOLDERS)
def test_everything_moves_and_the_source_stays(build, device):
    source = build(torch.arange(1.0, 4.0))
    moved = move(source, device)
    assert outline(moved) == outline(source)
    assert {tensor.device for tensor in tensors(moved)} == {device}
    assert all(tensor.is_cpu for tensor in tensors(source))
    if device.type != "meta":
        assert [t.tolist() for t in tensors(moved)] == [t.tolist() for t in tensors(source)]


@pytest.mark.parametrize("build", HOLDERS.values(), ids=HOLDERS)
def test_dtype_touches_floating_tensors_only(build):
    source = [build(torch.arange(1.0, 4.0)), torch.arange(2), torch.ones(1, dtype=torch.cfloat)]
    moved = move(source, "cpu", torch.float64)
    for old, new in zip(tensors(source), tensors(moved), strict=True):
        assert new.dtype == (torch.float64 if old.is_floating_point() else old.dtype)
        assert new.tolist() == old.tolist()


def test_containers_keep_their_settings():
    x = torch.ones(1)
    queue, table, sample, attributes = move(
        [HOLDERS[name](x) for name in ("deque", "defaultdict", "dict subclass", "attribute dict")],
        "meta",
    )
    assert (queue.maxlen, table.default_factory, sample.name) == (2, list, "a")
    assert vars(attributes) is attributes


def test_the_result_is_a_copy_even_if_nothing_had_to_move():
    for source in ({"x": torch.ones(1)}, collections.UserDict(x=torch.ones(1))):
        assert move(source, "cpu").pop("x") is source["x"]


def test_what_appears_twice_stays_one(device):
    x = torch.ones(2)
    row = [x]
    moved = move({"a": x, "b": Plain(x), "c": row, "d": row}, device)
    assert moved["a"] is moved["b"].value is moved["c"][0]
    assert moved["c"] is moved["d"]


def test_cycles_through_tuples_and_objects():
    inner = [torch.ones(1)]
    source = (inner,)
    inner += [(source,), Plain(source), inner]
    moved = move(source, "meta")
    assert moved[0][0].is_meta
    assert moved[0][1][0] is moved[0][2].value is moved
    assert moved[0][3] is moved[0]


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), Plain])
def test_depth(wrap):
    nest = torch.ones(1)
    for _ in range(3000):
        nest = wrap(nest)
    assert tensors(move(nest, "meta"))[0].is_meta


def test_a_weak_link_to_the_parent_leads_to_its_copy():
    parent = Plain(Plain(torch.ones(1)))
    parent.value.parent = weakref.ref(parent)
    moved = move(parent, "meta")
    assert moved.value.parent() is moved


def test_packed_sequence_keeps_its_batch_sizes_on_the_cpu(device):
    packed = nn.utils.rnn.pack_sequence([torch.ones(2), torch.ones(1)])
    (moved,) = move([packed], device)
    assert (moved.data.device, moved.batch_sizes.device.type) == (device, "cpu")


def test_an_own_to_decides_what_moves():
    class Batch(dict):
        def to(self, device, non_blocking=False):
            self["tokens"], self.arguments = self["tokens"].to(device), (device, non_blocking)
            return self

    moved = move(Batch(tokens=torch.ones(1), lengths=torch.ones(1)), "meta", non_blocking=True)
    assert (moved["tokens"].is_meta, moved["lengths"].is_cpu) == (True, True)
    assert moved.arguments == (torch.device("meta"), True)


@pytest.mark.parametrize("value", [torch.ones(1), None])
def test_an_own_to_writes_nothing_into_the_source(value):
    class Batch(Plain):
        def to(self, device):
            self.device = self.notes["device"] = self.options.device = device
            self.notes["log"][0].append(device)

    source = Batch(value)
    source.notes, source.options = {"log": ([],)}, types.SimpleNamespace()
    source.tokenizer = Plain({"a": 1})
    moved, meta = move(source, "meta"), torch.device("meta")
    assert (source.notes, vars(source.options)) == ({"log": ([],)}, {})
    assert (moved.notes, moved.options.device) == ({"log": ([meta],), "device": meta}, meta)
    assert moved.tokenizer is source.tokenizer and not hasattr(source, "device")


def test_an_own_to_that_assigns_data_leaves_the_source_tensor():
    class Batch(Plain):
        def to(self, device):
            self.value.data = self.value.data.to(device) + self.value.shift

    source = Batch(torch.ones(1))
    source.value.shift = 1
    assert (move(source, "cpu").value.tolist(), source.value.tolist()) == ([2], [1])


def test_stored_methods_belong_to_the_copy():
    class Reader(Plain):
        def read(self):
            return self.value["x"]

    source, stranger = Reader({"x": torch.ones(1)}), Reader({"x": torch.ones(1)})
    source.get, source.table = source.read, {"get": (source.read,)}
    source.look_up, source.callback = source.value.get, stranger.read
    moved = move(source, "meta")
    assert moved.value["x"].is_meta and source.get().is_cpu
    assert moved.get() is moved.table["get"][0]() is moved.look_up("x") is moved.value["x"]
    assert moved.callback is source.callback


@pytest.mark.parametrize("mapping", [dict, collections.OrderedDict, collections.UserDict])
def test_views_of_a_dict(mapping):
    source = mapping(x=torch.ones(1), name="a")
    values, items = move([source.values(), source.items()], "meta")
    assert (type(values), type(items)) == (type(source.values()), type(source.items()))
    x, name = values
    assert x.is_meta and name == "a" and dict(items)["x"] is x and source["x"].is_cpu


def test_a_to_that_is_not_about_devices_is_not_called():
    class Quantity:
        def to(self, unit):
            raise AssertionError

    length = Quantity()
    assert move([length, torch.ones(1)], "meta")[0] is length


def test_a_registered_pytree_is_taken_apart_its_own_way():
    class Closure:
        def __init__(self, value):
            self.get = lambda: value

    _pytree.register_pytree_node(Closure, lambda c: ([c.get()], None), lambda v, _: Closure(*v))
    x = torch.ones(1)
    closure, same = move([Closure([x]), x], "meta")
    assert same.is_meta and closure.get()[0] is same

    loop = [x]
    loop.append(Closure(loop))
    moved = move(loop, "meta")
    assert moved[1].get() is moved


def test_datasets_are_left_alone():
    dataset = torch.utils.data.TensorDataset(torch.ones(1))
    assert move({"source": dataset, "x": torch.ones(1)}, "meta")["source"] is dataset
    assert dataset.tensors[0].is_cpu


def test_gradients_flow_back():
    x = torch.ones(4, requires_grad=True)
    sum(t.sum() for t in move([x, x[:2]], "cpu", torch.float64)).backward()
    assert x.grad.tolist() == [2, 2, 1, 1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_storage():
    eye = torch.eye(2)
    odd = [eye.to_sparse(), eye.to_sparse_csr(), torch.nested.nested_tensor([eye]), eye[:0], eye]
    assert {t.dtype for t in move(odd, "cpu", torch.float64)} == {torch.float64}


def test_a_module_moves_in_place_with_what_it_hides(device):
    model = nn.Sequential(nn.BatchNorm1d(2))
    model[0].extras = extras = [nn.Linear(2, 2), torch.ones(1), model[0].running_mean]
    keys = list(model.state_dict())
    assert move({"model": model}, device)["model"] is model
    assert {tensor.device for tensor in tensors(model)} == {device}
    assert model[0].extras is extras and extras[2] is model[0].running_mean
    assert list(model.state_dict()) == keys


def test_a_module_keeps_its_complex_parameters():
    model = nn.ParameterList([torch.ones(1), torch.tensor([1j])])
    move(model, "cpu", torch.float64)
    assert [p.dtype for p in model] == [torch.float64, torch.complex64]


def test_an_optimizer_moves_its_state_in_place(device):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1)).backward()
    optimizer.step()
    assert move(optimizer, device, torch.float16) is optimizer
    state = optimizer.state[model.weight]
    assert (state["exp_avg"].device, state["exp_avg"].dtype) == (device, torch.float16)
    assert (state["step"].device.type, state["step"].dtype) == ("cpu", torch.float32)


@pytest.mark.cuda
def test_training_goes_on_after_model_and_optimizer_moved():
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for device in ("cpu", "cuda"):
        weight = move([model, optimizer, model.weight], device)[2]
        model(torch.ones(1, device=device)).backward()
        optimizer.step()
    assert weight is model.weight and weight.is_cuda
    assert optimizer.state[weight]["step"] == 2


def test_a_failure_names_the_path():
    batch = {"meta": [0, 1, 2, types.SimpleNamespace(mask=torch.ones(1, device="meta"))]}
    with pytest.raises(NotImplementedError) as failure:
        move(batch, "cpu")
    assert failure.value.__notes__ == ['while moving batch["meta"][3].mask to cpu']


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((torch.float16,), "`device` must be"),
        (("cpu", torch.int64), "floating-point tensors only"),
        (("cpu", True), "floating-point tensors only"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(TypeError, match=message):
        move([], *arguments)
