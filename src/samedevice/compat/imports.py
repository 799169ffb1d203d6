"""Patches a module when the program imports it, for those that are slow to import or optional."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from samedevice.compat.patches import Patches


class _Finder:
    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action = name, action

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self._action(module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def remove(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def when_imported(patches: Patches, name: str, action: Callable[[Any], None]) -> None:
    """Call `action(module)` now if it is loaded, or else when it is, until `patches` are undone."""
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
        return
    sys.meta_path.insert(0, finder := _Finder(name, action))
    patches.on_undo(finder.remove)
