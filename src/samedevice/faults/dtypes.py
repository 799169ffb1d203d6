"""Of tensors whose dtypes a call refuses, which are wrong, and what they should be."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor, nn

from samedevice.compat.tensors import base_of, saved_loss_operands
from samedevice.faults.records import Fault, Symptom
from samedevice.watch.calls import Call, tensors_in
from samedevice.watch.history import history_of

# The position and keywords of the argument that must be int64, or bool.
_INDICES = {
    **dict.fromkeys(("cross_entropy_loss", "nll_loss_nd", "multi_margin_loss"), (1, "target")),
    **dict.fromkeys(("embedding", "embedding_bag"), (1, "indices")),
    **dict.fromkeys(
        (
            "gather",
            "index_select",
            "scatter",
            "scatter_add",
            "index_add",
            "index_copy",
            "index_fill",
        ),
        (2, "index"),
    ),
    "one_hot": (0, "input"),
    "__getitem__": (1, ""),
}
_MASKS = {
    **dict.fromkeys(("masked_fill", "masked_select", "masked_scatter"), (1, "mask")),
    "where": (0, "condition"),
    "scaled_dot_product_attention": (3, "attn_mask"),
}
_FROM_DATA = ("from_numpy", "tensor", "as_tensor", "asarray", "DoubleTensor")
_CASTS = ("double", "to", "type")
_WEIGHT_SECOND = ("linear", "conv1d", "conv2d", "conv3d", "conv_transpose")
_GUESSED_CAST = "the cast is a guess: the fixed program may convert these values in another way"


def wrong_dtype(call: Call) -> Fault | None:
    name, data = call.name.removesuffix("_") if call.targets else call.name, call.tensors
    for table, wanted in ((_INDICES, torch.int64), (_MASKS, torch.bool)):
        if name in table and isinstance(given := call.argument(*table[name]), Tensor):
            if _may_be_float(call, given):
                continue
            if given.dtype is not wanted:
                # Float labels may be wrong in more than their dtype, so they are never cast.
                curable = not given.is_floating_point() and not _may_be_a_mask(call, given)
                return Fault(Symptom.DTYPE, call, [given], dtype=wanted, curable=curable)
            data = [tensor for tensor in data if tensor is not given]
    return _mixed_data(call, data) if data else None


def too_narrow(call: Call, text: str) -> Fault | None:
    """A number that half precision cannot hold, such as -1e9, or a bfloat16 tensor for NumPy."""
    if not re.search("Half|BFloat16", text) or not call.tensors:
        return None
    if call.name == "numpy":
        return Fault(Symptom.DTYPE, call, call.tensors[:1], dtype=torch.float32)
    dtype = torch.bfloat16 if "BFloat16" in text else torch.float16
    if not any(overflows(value, dtype) for value in (*call.args, *call.kwargs.values())):
        return Fault(Symptom.DTYPE, call, call.tensors[:1], dtype=torch.float32, curable=False)
    # A mask's fill only has to be huge. Any other number may have been meant as it is.
    caveat = None if call.name.startswith("masked_fill") else "the number was cut down to fit"
    culprits = [tensor for tensor in call.tensors if tensor.dtype is dtype][:1]
    return Fault(Symptom.OVERFLOW, call, culprits, dtype=dtype, caveat=caveat)


def overflows(value: object, dtype: torch.dtype) -> bool:
    return isinstance(value, int | float) and torch.finfo(dtype).max < abs(value) < math.inf


def refused_in_backward(call: Call) -> Fault | None:
    """Some losses take a target of another dtype, and only their backward refuses it."""
    for given, target in saved_loss_operands(tensors_in(call.args[1:2])):
        if target.is_floating_point() and target.dtype is not given.dtype:
            symptom = Symptom.DTYPE_IN_BACKWARD
            return Fault(symptom, call, [target], dtype=given.dtype, curable=False)
    return None


def _may_be_a_mask(call: Call, index: Tensor) -> bool:
    return call.name == "__getitem__" and bool((index.cpu() <= 1).all())


def _may_be_float(call: Call, given: Tensor) -> bool:
    """Class probabilities, or a mask that is added."""
    is_soft = call.name == "cross_entropy_loss" and given.shape == call.tensors[0].shape
    return given.is_floating_point() and (is_soft or call.name == "scaled_dot_product_attention")


def _mixed_data(call: Call, data: list[Tensor]) -> Fault | None:
    floats = [tensor for tensor in data if tensor.is_floating_point()]
    if not floats:
        if call.name == "requires_grad_" or any(tensor.is_complex() for tensor in data):
            return None
        return Fault(Symptom.DTYPE, call, data[:1], dtype=torch.get_default_dtype(), curable=False)
    if len(floats) < len(data) and len({tensor.dtype for tensor in floats}) > 1:
        data = floats  # the others are probably lengths, masks or offsets
    dtype, certain = _right_dtype(call, floats)
    culprits = [tensor for tensor in data if tensor.dtype is not dtype and not tensor.is_complex()]
    if not culprits:
        return None
    fault = Fault(Symptom.DTYPE, call, culprits, dtype=dtype)
    is_loss = "loss" in call.name or "cross_entropy" in call.name
    if any(fault.blames(target) for target in call.targets):
        return replace(fault, curable=False)
    if any(t.dtype is torch.uint8 and (not is_loss or (t.cpu() > 1).any()) for t in culprits):
        return replace(fault, curable=False)  # an image or a 0/255 mask may also need scaling
    exact = certain and (is_loss or all(tensor.is_floating_point() for tensor in culprits))
    return fault if exact else replace(fault, caveat=_GUESSED_CAST)


def _right_dtype(call: Call, floats: list[Tensor]) -> tuple[torch.dtype, bool]:
    """The dtype of the target, else of the weights, else any but NumPy's float64. And if sure."""
    parameters = [t for t in floats if isinstance(base_of(t), nn.Parameter)]
    weights = [call.argument(1, "weight")] if call.name.startswith(_WEIGHT_SECOND) else []
    for tensor in (*call.targets, *parameters, *weights):
        if tensor.is_floating_point() and not _is_stray_weight(tensor, floats):
            return tensor.dtype, True
    narrow = list(dict.fromkeys(t.dtype for t in floats if t.dtype is not torch.float64))
    if not narrow:
        return torch.float64, True
    widened = any(_source(t) in _CASTS for t in floats if t.dtype is torch.float64)
    return narrow[0], len(narrow) == 1 and not widened


def _source(tensor: Tensor) -> str | None:
    history = history_of(tensor)
    return history.typed.operation if history else None


def _is_stray_weight(tensor: Tensor, floats: list[Tensor]) -> bool:
    """Whether this is a float64 weight that came from NumPy, not from `model.double()`."""
    from_data = _source(tensor) in _FROM_DATA
    return from_data and tensor.dtype is torch.float64 and len({t.dtype for t in floats}) > 1
