"""The compilers: Dynamo, and TorchScript, which newer releases of torch no longer have."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch

from samedevice.compat.patches import Patches


def python_source_of(scripted: Any) -> Callable[..., Any] | None:
    """The function that a TorchScript function was compiled from."""
    return getattr(scripted, "_torchdynamo_inline", None)


def is_tracing() -> bool:
    return bool(torch._C._is_tracing())


def script_as(replacement: Any, original: Any, patches: Patches) -> None:
    """Have the compiler take our function for the built-in one that it replaces."""
    try:
        builtins = importlib.import_module("torch.jit._builtins")._get_builtin_table()
    except ImportError:
        return
    if id(original) in builtins:
        builtins[id(replacement)] = builtins[id(original)]
        patches.on_undo(lambda: builtins.pop(id(replacement)))


def dynamo_is_loaded() -> bool:
    return hasattr(sys.modules.get("torch._dynamo"), "set_stance")


def never_compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like `torch.compiler.disable`, but loads Dynamo only when it is called."""
    return torch._disable_dynamo(function)  # type: ignore[attr-defined]
