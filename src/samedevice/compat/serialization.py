"""The private pieces from which torch puts a saved tensor together."""

from typing import Any

import torch
from torch import Tensor
from torch.storage import TypedStorage, UntypedStorage


def storage_dtypes() -> dict[str, torch.dtype]:
    """`FloatStorage` and its kin, by which a file names the dtype of a storage."""
    return dict(torch.storage._storage_type_to_dtype_map())


def typed(storage: UntypedStorage, dtype: torch.dtype) -> TypedStorage:
    return TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def set_lazy_flags(tensor: Tensor, flags: dict[str, bool]) -> None:
    """Whether the tensor is a conjugate or negative view."""
    torch._utils.set_tensor_metadata(tensor, flags)


def rebuild_quantized(*args: Any) -> Tensor:
    tensor: Tensor = torch._utils._rebuild_qtensor(*args)
    return tensor


def rebuild_nested(*args: Any) -> Tensor:
    tensor: Tensor = torch._utils._rebuild_nested_tensor(*args)
    return tensor


def rebuild_wrapper(*args: Any) -> Tensor:
    tensor: Tensor = torch._utils._rebuild_wrapper_subclass(*args)
    return tensor


def set_state(tensor: Tensor, state: Any) -> None:
    """Give an instance of a subclass its state, as torch does."""
    if type(tensor).__setstate__ is Tensor.__setstate__:
        torch._utils._set_obj_state(tensor, state)
    else:
        tensor.__setstate__(state)
