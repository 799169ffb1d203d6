"""Builders of tensors. Each lands on the device of the reading, whatever the file says.

The private names here are what files hold. They are matched as text, and never imported.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.storage import TypedStorage, UntypedStorage
from torch.torch_version import TorchVersion

from samedevice.compat import serialization
from samedevice.compat.tensors import legacy_type_names, untyped
from samedevice.data.files.recipes import KNOWN, are_sizes, builds, expect, know

if TYPE_CHECKING:
    from samedevice.data.files.reading import Reading

_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme, torch.memory_format)
KNOWN |= {f"torch.{k}": v for k, v in vars(torch).items() if issubclass(type(v), _CONSTANTS)}
for _package in (torch, torch.cuda):
    KNOWN |= {f"{_package.__name__}.{n}": getattr(_package, n) for n in legacy_type_names()}
    # Where a file names the class of a storage, only its dtype matters.
    KNOWN |= {f"{_package.__name__}.{k}": v for k, v in serialization.storage_dtypes().items()}
KNOWN["torch.storage.UntypedStorage"] = KNOWN["torch.storage._UntypedStorage"] = UntypedStorage
know(Tensor)


@builds("torch._utils._rebuild_tensor_v3")
def _view(
    reading: "Reading",
    storage: Any,
    offset: Any,
    shape: Any,
    stride: Any,
    requires_grad: Any,
    hooks: Any,  # torch never saves any
    dtype: Any,
    flags: Any = None,
) -> Tensor:
    memory = _checked(storage, dtype, offset, shape, stride)
    tensor = torch.empty(0, dtype=dtype, device=memory.device).set_(memory, offset, shape, stride)
    if flags:
        expect(type(flags) is dict, "a tensor")
        serialization.set_lazy_flags(tensor, flags)
    return tensor.requires_grad_() if requires_grad is True else tensor


@builds("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2")
def _typed_view(
    reading: "Reading",
    storage: Any,
    offset: Any,
    shape: Any,
    stride: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
) -> Tensor:
    dtype = storage.dtype if type(storage) is TypedStorage else torch.uint8
    return _view(reading, storage, offset, shape, stride, requires_grad, hooks, dtype, flags)


def _checked(storage: Any, dtype: Any, offset: Any, shape: Any, stride: Any) -> UntypedStorage:
    """`set_` would grow a storage that is too small, and show whatever the new memory holds."""
    expect(type(storage) in (TypedStorage, UntypedStorage), "the storage of a tensor")
    expect(isinstance(dtype, torch.dtype), "the dtype of a tensor")
    memory = untyped(storage)
    _check_bounds(memory.nbytes() // dtype.itemsize, offset, shape, stride)
    return memory


def _check_bounds(count: int, offset: Any, shape: Any, stride: Any) -> None:
    expect(are_sizes(shape) and are_sizes(stride) and are_sizes([offset]), "the shape of a tensor")
    last = offset + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    expect(last < count or 0 in shape, f"a tensor of shape {list(shape)} on {count:,} elements")


def _spend_on(reading: "Reading", *tensors: Any) -> None:
    """A stride of 0 gives a tensor any size for free, until something is computed from it."""
    for tensor in tensors:
        expect(type(tensor) is Tensor, "a part of a tensor")
        reading.spend(tensor.numel())


@builds(
    nn.Parameter, "torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"
)
def _parameter(
    reading: "Reading", data: Any, requires_grad: Any = True, hooks: Any = None, state: Any = None
) -> Tensor:
    expect(isinstance(data, Tensor), "a Parameter")
    parameter = nn.Parameter(data, bool(requires_grad))
    reading.set_attributes(parameter, state)
    return parameter


@builds("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
def _with_attributes(reading: "Reading", function: Any, cls: Any, args: Any, state: Any) -> Any:
    tensor = reading.call(function, args)
    if reading.refused:
        return tensor
    expect(isinstance(tensor, Tensor) and issubclass(cls, Tensor), "a tensor")
    tensor = tensor if type(tensor) is cls else tensor.as_subclass(cls)
    if reading.trusts(cls):
        serialization.set_state(tensor, state)
    else:
        reading.set_attributes(tensor, state)
    return tensor


@builds("torch._utils._rebuild_wrapper_subclass")
def _wrapper(reading: "Reading", cls: Any, *args: Any) -> Tensor:
    expect(reading.trusts(cls), "a tensor's class")
    *layout, _, requires_grad = args
    return serialization.rebuild_wrapper(cls, *layout, reading.device, requires_grad)


@builds("torch._utils._rebuild_sparse_tensor")
def _sparse(reading: "Reading", layout: Any, parts: Any) -> Tensor:
    # A wrong index would later write outside the tensor. On meta there are no indices to check.
    options: Any = {"device": reading.device, "check_invariants": reading.device.type != "meta"}
    if layout is torch.sparse_coo:
        indices, values, shape, *rest = parts
        _spend_on(reading, indices, values)
        is_coalesced = rest[0] if rest else None
        return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=is_coalesced, **options)
    compressed, plain, values, shape = parts
    _spend_on(reading, compressed, plain, values)
    return torch.sparse_compressed_tensor(
        compressed, plain, values, shape, layout=layout, **options
    )


@builds("torch._utils._rebuild_qtensor")
def _quantized(
    reading: "Reading", storage: Any, offset: Any, shape: Any, stride: Any, scheme: Any, *_: Any
) -> Tensor:
    _checked(storage, storage.dtype, offset, shape, stride)
    reading.spend(math.prod(shape))
    _spend_on(reading, *(part for part in scheme if isinstance(part, Tensor)))
    return serialization.rebuild_quantized(storage, offset, shape, stride, scheme, False, None)


@builds("torch._utils._rebuild_nested_tensor")
def _nested(reading: "Reading", buffer: Any, *layout: Any) -> Tensor:
    _spend_on(reading, buffer, *layout)
    expect(buffer.dim() == 1 and buffer.is_contiguous(), "a nested tensor")
    shapes, strides, offsets = (part.cpu() for part in layout)
    for row in zip(offsets.tolist(), shapes.tolist(), strides.tolist(), strict=True):
        _check_bounds(len(buffer), *row)
    return serialization.rebuild_nested(buffer, shapes, strides, offsets)


@builds(
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_xla_tensor",
)
def _from_copy(reading: "Reading", data: Any, dtype: Any, device: Any, requires_grad: Any) -> Any:
    """How a device without storages saves its tensors."""
    data = torch.from_numpy(data) if type(data) is np.ndarray else data
    _spend_on(reading, data)
    tensor = data.to(device=reading.device, dtype=dtype).requires_grad_(bool(requires_grad))
    reading.note_device(tensor.untyped_storage(), str(device))
    return tensor


@builds("torch._utils._rebuild_meta_tensor_no_storage")
def _meta(reading: "Reading", dtype: Any, shape: Any, stride: Any, requires_grad: Any) -> Tensor:
    return torch.empty_strided(
        shape, stride, dtype=dtype, device="meta", requires_grad=requires_grad
    )


@builds("torch.storage._load_from_bytes")
def _inner_file(reading: "Reading", content: Any) -> Any:
    """A plain pickle holds each storage as a whole `torch.save` file."""
    expect(type(content) is bytes, "a storage")
    return reading.read_inner(content)


@builds("torch.serialization._get_layout")
def _layout(reading: "Reading", name: Any) -> Any:
    expect(type(name) is str and isinstance(KNOWN.get(name), torch.layout), "a layout")
    return KNOWN[name]


@builds(torch.Size)
def _size(reading: "Reading", sizes: Any) -> torch.Size:
    expect(type(sizes) in (tuple, list) and all(type(size) is int for size in sizes), "a shape")
    return torch.Size(sizes)


@builds(torch.device)
def _device(reading: "Reading", kind: Any, *index: Any) -> torch.device:
    expect(type(kind) is str, "a device")  # a bare index would ask for the accelerator
    return torch.device(kind, *index)


@builds(TorchVersion)
def _version(reading: "Reading", text: Any) -> TorchVersion:
    expect(type(text) is str, "a version")
    return TorchVersion(text)
