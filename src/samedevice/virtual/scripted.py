"""Runs TorchScript from the Python that it was compiled from, where the watch can see it."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from samedevice.compat import scripting
from samedevice.compat.patches import Patches


def run_as_script(source: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Code may ask `is_scripting()`, and return other things if so."""
    thread, patches = threading.get_ident(), Patches()
    patches.wrap(torch.jit, "is_scripting", lambda ask: threading.get_ident() == thread or ask())
    try:
        return source(*args, **kwargs)
    finally:
        patches.undo()


class _Twin:
    """A plain module that takes a scripted one's state for each call, and hands it back."""

    def __init__(self, original: nn.Module, scripted: nn.Module) -> None:
        self.module = scripting.shallow_copy(original)
        self._scripted = weakref.ref(scripted)  # it holds its methods, and they hold us
        self._names = scripting.attribute_names(scripted)
        self._children = []
        for name, child in original.named_modules(remove_duplicate=False):
            compiled = getattr(scripted, name, None)  # None for all but the direct children
            if compiled is not None and _is_compiled_from(child, compiled):
                self._children.append(twin := _Twin(child, compiled))
                self.module.register_module(name, twin.module)
        for name, method in scripting.compiled_methods(scripted).items():
            if hasattr(original, name):
                scripting.set_python_source(method, functools.partial(self._call, name))

    def _call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        self._take()
        try:
            return getattr(self.module, method)(*args, **kwargs)
        finally:
            self._hand_back()

    def _take(self) -> None:
        if (scripted := self._scripted()) is not None:
            for name in self._names:
                scripting.set_attribute(self.module, name, getattr(scripted, name))
        for child in self._children:
            child._take()

    def _hand_back(self) -> None:
        if (scripted := self._scripted()) is not None:
            for name in self._names:
                if (value := getattr(self.module, name)) is not getattr(scripted, name):
                    setattr(scripted, name, value)
        for child in self._children:
            child._hand_back()


def _is_compiled_from(original: Any, result: Any) -> bool:
    is_plain = isinstance(original, nn.Module) and not isinstance(original, torch.jit.ScriptModule)
    return is_plain and isinstance(result, torch.jit.ScriptModule)


def keep_source(original: Any, scripted: Any) -> None:
    if _is_compiled_from(original, scripted):
        _Twin(original, scripted)
