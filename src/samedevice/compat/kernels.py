"""What the dispatcher knows of a custom operator's kernels."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

_NATIVE_SOURCE = re.compile(r"\.(c|cc|cpp|cxx|cu|h|hpp):\d")


class Kernel(NamedTuple):
    run: Callable[..., Any]
    is_native: bool


def kernel_of(func: Any, key: str) -> Kernel | None:
    """What the operator has registered for a dispatch key, such as "CPU"."""
    operator = func if isinstance(func, OpOverload) else getattr(func, func.overloads()[0])
    lines = torch._C._dispatch_dump(operator.name()).splitlines()
    source = next((line for line in lines if line.startswith(f"{key}: ")), None)
    if source is None:
        return None
    keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))
    run = functools.partial(torch.library.get_kernel(operator, key).call_boxed, keys)
    return Kernel(run, bool(_NATIVE_SOURCE.search(source)))
