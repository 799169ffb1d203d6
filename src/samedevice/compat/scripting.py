"""The compilers: Dynamo, and TorchScript, which newer releases of torch no longer have."""

import importlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samedevice.compat.patches import Patches


def python_source_of(scripted: Any) -> Callable[..., Any] | None:
    """What a TorchScript function or method was compiled from."""
    source = getattr(scripted, "_samedevice_source", None)
    return source or getattr(scripted, "_torchdynamo_inline", None)


def set_python_source(method: Any, source: Callable[..., Any]) -> None:
    method._samedevice_source = source


def compiled_methods(scripted: nn.Module) -> dict[str, Any]:
    """Each is the very object that a call of that method reaches."""
    names = scripted._c._method_names()  # type: ignore[operator, union-attr]
    return {name: vars(scripted)[name] for name in names if _is_method(vars(scripted).get(name))}


def _is_method(value: Any) -> bool:
    return isinstance(value, torch.ScriptMethod)


def attribute_names(scripted: nn.Module) -> list[str]:
    """Those of the weights, buffers and plain values that a TorchScript module holds."""
    known = scripted._concrete_type.get_attributes()  # type: ignore[operator, union-attr]
    return list(known)


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module that shares the values of `module`, but none of its tables."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(twin)[table] = dict(vars(module)[table])
    return twin


def set_attribute(module: nn.Module, name: str, value: Any) -> None:
    """Without the checks and hooks of an assignment."""
    tables = (module._parameters, module._buffers)
    next((table for table in tables if name in table), vars(module))[name] = value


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
