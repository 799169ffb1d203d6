"""Of tensors whose dtypes a call refuses, which are wrong, and what they should be."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from samedevice.faults.records import Fault, Symptom
from samedevice.watch.calls import Call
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
}
_FROM_DATA = ("from_numpy", "tensor", "as_tensor", "asarray")
_GUESSED_CAST = "the cast is a guess: the fixed program may convert these values in another way"


def wrong_dtype(call: Call) -> Fault | None:
    name, data = call.name.removesuffix("_") if call.targets else call.name, call.tensors
    for table, wanted in ((_INDICES, torch.int64), (_MASKS, torch.bool)):
        if name in table and isinstance(given := call.argument(*table[name]), Tensor):
            if given.dtype is not wanted and not _is_class_probabilities(call, given):
                # Float labels may be wrong in more than their dtype, so they are never cast.
                curable = not given.is_floating_point()
                return Fault(Symptom.DTYPE, call, [given], dtype=wanted, curable=curable)
            data = [tensor for tensor in data if tensor is not given]
    return _mixed_data(call, data) if data else None


def _is_class_probabilities(call: Call, target: Tensor) -> bool:
    is_loss = call.name == "cross_entropy_loss"
    return is_loss and target.is_floating_point() and target.shape == call.tensors[0].shape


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
    if not is_loss and any(tensor.dtype is torch.uint8 for tensor in culprits):
        return replace(fault, curable=False)  # an image may also need scaling
    exact = certain and (is_loss or all(tensor.is_floating_point() for tensor in culprits))
    return fault if exact else replace(fault, caveat=_GUESSED_CAST)


def _right_dtype(call: Call, floats: list[Tensor]) -> tuple[torch.dtype, bool]:
    """The dtype of the target, else of the weights, else any but NumPy's float64."""
    for tensor in (*call.targets, *(t for t in floats if isinstance(t, nn.Parameter))):
        if tensor.is_floating_point() and not _is_stray_weight(tensor, floats):
            return tensor.dtype, True
    narrow = list(dict.fromkeys(t.dtype for t in floats if t.dtype is not torch.float64))
    return (narrow or [torch.float64])[0], len(narrow) <= 1


def _is_stray_weight(tensor: Tensor, floats: list[Tensor]) -> bool:
    """Whether this is a float64 weight that came from NumPy, not from `model.double()`."""
    history = history_of(tensor)
    from_data = history is not None and history.typed.operation in _FROM_DATA
    return from_data and tensor.dtype is torch.float64 and len({t.dtype for t in floats}) > 1
