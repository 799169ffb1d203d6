"""Replacing attributes of torch, and putting every one of them back."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

_ABSENT = object()


class Seam(NamedTuple):
    """An attribute that we replace."""

    owner: Any
    name: str


class Patches:
    """A set of replacements that `undo` takes back, last first."""

    def __init__(self) -> None:
        self.active = True
        self._undo: list[Callable[[], object]] = []

    def on_undo(self, action: Callable[[], object]) -> None:
        self._undo.append(action)

    def undo(self) -> None:
        self.active = False
        while self._undo:
            self._undo.pop()()

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Replace an attribute, also in the package's submodules that define or import it."""
        old = vars(owner).get(name, _ABSENT)
        for home in (owner, *_submodules_with(owner, name, old)):
            setattr(home, name, value)
            if old is _ABSENT:
                self.on_undo(functools.partial(delattr, home, name))
            else:
                self.on_undo(functools.partial(setattr, home, name, old))

    def set_item(self, table: dict[Any, Any], key: Any, value: Any) -> None:
        self.on_undo(functools.partial(table.__setitem__, key, table[key]))
        table[key] = value

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Have `wrapper(original, *args, **kwargs)` take the calls of a function or method."""
        self.set(owner, name, self.wrapped(getattr(owner, name), wrapper))

    def replace(self, owner: Any, name: str, function: Callable[..., Any]) -> None:
        """Have `function` take the calls of a function that this torch may lack."""
        original = getattr(owner, name, function)
        self.set(owner, name, self.wrapped(original, lambda _, /, *a, **k: function(*a, **k)))

    def wrapped(self, original: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        # Modules imported meanwhile keep what they saw, so it must turn into the original later.
        # Each is a new object, too: Dynamo refuses one function under two of torch's names.
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.active:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        return patched


def _submodules_with(owner: Any, name: str, value: Any) -> list[ModuleType]:
    """Of `torch` itself only the one that defines the value, as its others hold the raw forms."""
    if not isinstance(owner, ModuleType):
        return []
    modules = [sys.modules.get(getattr(value, "__module__", None) or "")]
    if "." in owner.__name__:
        modules += [module for module in vars(owner).values() if type(module) is ModuleType]
    return [
        module
        for module in dict.fromkeys(modules)
        if module and module.__name__.startswith(f"{owner.__name__}.")
        if vars(module).get(name) is value
    ]
