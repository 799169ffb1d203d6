"""Keeps a cut or repeated run from replacing or deleting weights that existed before it."""

import builtins
import functools
import importlib.util
import io
import os
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from samedevice.compat.patches import Patches
from samedevice.runtime.scratch import Scratch, holds_weights

Route = Callable[[str], str]


@contextmanager
def protected_saves(scratch: Scratch) -> Iterator[None]:
    patches = Patches()
    try:
        _reroute_libraries(patches, scratch)
        _FileSystem(scratch).install(patches)
        yield
    finally:
        patches.undo()


def _named(file: object) -> str | None:
    """None for a descriptor or a file object."""
    if not isinstance(file, str | bytes | os.PathLike):
        return None
    name = os.fsdecode(file)
    return None if "\0" in name else name


def _routed(file: Any, route: Route) -> Any:
    name = _named(file)
    return file if name is None or (target := route(name)) == name else target


def _with_route(position: int, keyword: str, route: Route) -> Callable[..., Any]:
    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > position:
            args = (*args[:position], _routed(args[position], route), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = _routed(kwargs[keyword], route)
        return original(*args, **kwargs)

    return call


def _reroute_libraries(patches: Patches, scratch: Scratch) -> None:
    """These open their files in compiled code."""
    saving = functools.partial(scratch.to_write, is_weights=True)
    for owner, name, wrapper in (
        (torch, "save", _with_route(1, "f", saving)),
        (torch, "load", _with_route(0, "f", scratch.to_read)),
        (getattr(torch.jit, "RecursiveScriptModule", None), "save", _with_route(1, "f", saving)),
        (torch.jit.ScriptModule, "save", _with_route(1, "f", saving)),
        (torch.jit, "load", _with_route(0, "f", scratch.to_read)),
        (torch.export, "save", _with_route(1, "f", saving)),
        (torch.export, "load", _with_route(0, "f", scratch.to_read)),
    ):
        if hasattr(owner, name):
            patches.wrap(owner, name, wrapper)
    if importlib.util.find_spec("safetensors") is None:
        return
    safetensors = importlib.import_module("safetensors")
    opener, reading = safetensors.safe_open, _with_route(0, "filename", scratch.to_read)
    open_routed = patches.wrapped(opener, reading)

    class safe_open:  # a class, as annotations use it in unions
        def __new__(cls, *args: Any, **kwargs: Any) -> Any:
            return open_routed(*args, **kwargs)

    serialize = patches.wrapped(safetensors.serialize_file, _with_route(1, "filename", saving))
    for name in ("safetensors", "safetensors.torch", "safetensors.numpy"):
        if module := sys.modules.get(name):
            patches.set(module, "safe_open", safe_open)
            patches.set(module, "serialize_file", serialize)


class _Builtin:
    """Stands in for a function written in C, which does not bind as a class's attribute."""

    def __init__(self, home: Any, name: str, call: Callable[..., Any]) -> None:
        functools.update_wrapper(self, getattr(home, name))
        self.__module__, self._name, self._call = home.__name__, name, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


class _FileSystem:
    """For weights that go through a file object, a buffer, or a temporary file and a rename."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def install(self, patches: Patches) -> None:
        for home, name, wrapper in (
            (builtins, "open", self._open),
            (os, "rename", self._rename),
            (os, "replace", self._rename),
            (os, "remove", self._remove),
            (os, "unlink", self._remove),
            (os, "link", self._link),
            (os, "symlink", self._link),
            (os, "mkdir", self._make_folder),
            (os, "rmdir", self._remove_folder),
        ):
            call = patches.wrapped(getattr(home, name), wrapper)
            patches.set(home, name, _Builtin(home, name, call))
        patches.set(io, "open", builtins.open)
        patches.wrap(shutil, "rmtree", self._remove_tree)

    def _open(self, original: Any, /, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        if isinstance(mode, str) and mode not in ("r", "rt"):
            file = _routed(file, self._route_for(mode))
        return original(file, mode, *args, **kwargs)

    def _route_for(self, mode: str) -> Route:
        if "w" in mode:
            return functools.partial(self._scratch.to_write, is_weights=False)
        return self._scratch.to_update if set(mode) & set("ax+") else self._scratch.to_read

    def _rename(self, original: Any, /, src: Any, dst: Any, **folders: Any) -> Any:
        source, name, scratch = _named(src), _named(dst), self._scratch
        if source is None or name is None or folders or scratch.holds(name):
            return original(src, dst, **folders)
        if not Path(source).is_file():
            return original(src, dst)
        target = scratch.to_write(name, is_weights=holds_weights(source))
        if scratch.must_stay(source):
            scratch.spare(source)
            if os.path.realpath(source) != os.path.realpath(name):
                shutil.copyfile(source, target)
        elif target != name:
            shutil.move(source, target)  # the scratch folder may be on another disk
        else:
            original(src, dst)
        return None

    def _remove(self, original: Any, /, path: Any, *, dir_fd: int | None = None) -> Any:
        name = _named(path)
        if name is None or dir_fd is not None or not self._scratch.must_stay(name):
            return original(path, dir_fd=dir_fd)
        return self._scratch.spare(name)

    def _link(self, original: Any, /, src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        """To the program, `best.pt` is gone once it has deleted it, and can be linked anew."""
        name, scratch = _named(dst), self._scratch
        if name is None or not scratch.was_spared(name) or Path(name).is_symlink():
            return original(src, dst, *args, **kwargs)
        base = Path(name).parent if original.__name__ == "symlink" else Path()
        source = base / os.fsdecode(src)
        if source.is_file():
            shutil.copyfile(source, name)  # through our `open`, and so to the scratch copy
        return None

    def _remove_folder(self, original: Any, /, path: Any, *, dir_fd: int | None = None) -> Any:
        name = _named(path)
        if name is not None and dir_fd is None and Path(name).is_dir():
            left = [str(entry) for entry in Path(name).iterdir()]
            if left and all(map(self._scratch.was_spared, left)):
                return self._scratch.spare(name)
        return original(path, dir_fd=dir_fd)

    def _remove_tree(self, original: Any, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        """A folder with such weights stays whole, since they need the files beside them."""
        name = _named(path)
        if name is not None and kwargs.get("dir_fd") is None:
            files = (Path(top, file) for top, _, names in os.walk(name) for file in names)
            if any(self._scratch.must_stay(str(file)) for file in files):
                return self._scratch.spare(name)
        return original(path, *args, **kwargs)

    def _make_folder(self, original: Any, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(path, *args, **kwargs)
        except FileExistsError:
            folder = Path(os.fsdecode(path)).absolute()
            # To the program, a folder that we spared is gone.
            if not any(self._scratch.was_spared(str(f)) for f in (folder, *folder.parents)):
                raise
