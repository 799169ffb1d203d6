"""CUDA's autocast, whose lists share only a third of their operators with the CPU's."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from samedevice.compat.dispatch import (
    AutocastKernels,
    aten_operator,
    signature,
    without_cpu_autocast,
)
from samedevice.compat.patches import Patches
from samedevice.rules import messages
from samedevice.rules.dtypes import autocast_policies
from samedevice.virtual.widening import run_widened
from samedevice.watch.calls import Call
from samedevice.watch.history import HOST, history_of
from samedevice.watch.mode import run_directly


class Autocast:
    def __init__(self, patches: Patches) -> None:
        self._patches = patches

    def around_gpu_call(self) -> AbstractContextManager[None]:
        """Autocast touches only tensors of its own device type."""
        if torch.is_autocast_enabled("cuda"):
            return self._kernels.enabled()
        return without_cpu_autocast()

    @functools.cached_property
    def _kernels(self) -> AutocastKernels:
        kernels = AutocastKernels(
            {
                operator: functools.partial(_kernel, _POLICIES[policy], operator)
                for name, policy in autocast_policies().items()
                if (operator := aten_operator(name)) is not None
            }
        )
        self._patches.on_undo(kernels.remove)
        return kernels


def _kernel(policy: Callable[[Call], Any], operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return policy(Call(operator, args, kwargs, run_directly))


def _is_eligible(tensor: Tensor) -> bool:
    history = history_of(tensor)  # a temporary of the running call has none, and is on its GPU
    on_host = history is not None and history.place is HOST
    return tensor.is_floating_point() and tensor.dtype is not torch.float64 and not on_host


def _cast(call: Call, dtype: torch.dtype) -> Call:
    return call.with_tensors(lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor)


def _lower(call: Call) -> Any:
    dtype = torch.get_autocast_dtype("cuda")
    lowered = _cast(call, dtype)
    if any(t.dtype is not dtype for t in lowered.tensors if t.is_floating_point() and t.dim()):
        return lowered.run()
    # Round the inputs and the result but sum in float32, as a GPU does. The CPU's own
    # half-precision kernels are incomplete, and on most processors very slow.
    return run_widened(lowered, dtype)


def _float32(call: Call) -> Any:
    return _cast(call, torch.float32).run()


def _float32_result(call: Call) -> Any:
    position = signature(call.func).arguments.index("dtype")
    if _is_eligible(call.args[0]) and call.argument(position, "dtype") is None:
        return call.func(*call.args[:position], **{**call.kwargs, "dtype": torch.float32})
    return call.run()


def _widest(call: Call) -> Any:
    any_float32 = any(t.dtype is torch.float32 for t in call.tensors if _is_eligible(t))
    return _cast(call, torch.float32 if any_float32 else torch.get_autocast_dtype("cuda")).run()


def _banned(call: Call) -> Any:
    raise RuntimeError(messages.UNSAFE_AUTOCAST)


_POLICIES: dict[str, Callable[[Call], Any]] = {
    "lower": _lower,
    "float32": _float32,
    "float32_result": _float32_result,
    "widest": _widest,
    "banned": _banned,
}
