"""Runs the user's program as `python` would."""

import atexit
import builtins
import importlib.util
import linecache
import os
import pkgutil
import sys
import threading
import warnings
from contextlib import suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from samedevice.cli.usage import UsageError

INTERRUPTED = 130


@dataclass
class Program:
    """A script is read and compiled at once, so that a bad one is refused before torch loads."""

    name: str
    args: list[str]
    first_path: str
    code: CodeType | None = None
    module: str | None = None

    @classmethod
    def parse(cls, words: list[str], is_module: bool) -> "Program":
        words = words[1:] if words[:1] == ["--"] else words
        if not words:
            raise UsageError("name the script to run, or a module with -m")
        name, *args = words
        if is_module:
            return cls(name, args, str(Path.cwd()), module=name)
        if name == "-":
            return cls(name, args, "", _from_standard_input())
        path = Path(os.path.abspath(name))  # noqa: PTH100  # as Python does, keep symlinks
        if pkgutil.get_importer(str(path)) is not None:  # a folder or a zip file
            return cls(name, args, str(path), module="__main__")
        if path.suffix.lower() == ".ipynb":
            raise UsageError(
                f"{name} is a notebook; export it with `jupyter nbconvert --to script`"
            )
        try:
            source = path.read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {name}: {error.strerror}") from None
        return cls(name, args, str(path.resolve().parent), _compile(source, str(path), name))

    def run(self) -> int:
        """The exit status that `python` would give, after threads and exit handlers have run."""
        from samedevice.watch.stack import launch
        from samedevice.watch.tracebacks import is_our_bug, strip_chain

        launch.outermost = sys._getframe()
        _attribute_warnings_to_the_program()
        status = 0
        try:
            self._execute()
        except SystemExit as request:
            status = _exit_status(request.code)
        except UsageError:
            raise
        except BaseException as error:
            if is_our_bug(error):
                raise
            strip_chain(error)
            sys.excepthook(type(error), error, error.__traceback__)
            status = INTERRUPTED if isinstance(error, KeyboardInterrupt) else 1
        try:
            threading._shutdown()  # type: ignore[attr-defined]  # also ends executors' threads
        except KeyboardInterrupt:
            status = INTERRUPTED
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError, AttributeError):  # closed, or replaced by anything
                stream.flush()
        return status

    def _execute(self) -> None:
        sys.argv = [self.name, *self.args]
        if not sys.flags.safe_path:
            sys.path[0] = self.first_path
        elif self.module == "__main__":
            sys.path.insert(0, self.first_path)
        main, code = ModuleType("__main__"), self.code
        sys.modules["__main__"] = main
        if self.module is not None:
            spec, code = _find_module(self.module, self.name)
            vars(main).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent)
            if self.module != "__main__":
                sys.argv[0] = spec.origin or self.name
        assert code is not None
        if self.module is None:
            main.__loader__ = SourceFileLoader("__main__", code.co_filename)
        vars(main).update(__file__=code.co_filename, __cached__=None, __builtins__=builtins)
        exec(code, vars(main))


def _compile(source: bytes, path: str, name: str) -> CodeType:
    if source.startswith((b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"{name} is saved as UTF-16, which Python cannot run; save it as UTF-8")
    try:
        return compile(source, path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        raise _syntax_error(error, name) from None


def _syntax_error(error: Exception, name: str) -> UsageError:
    line = f":{number}" if (number := getattr(error, "lineno", None)) else ""
    return UsageError(f"{name}{line}: syntax error: {getattr(error, 'msg', error)}")


def _from_standard_input() -> CodeType:
    source = sys.stdin.buffer.read()
    code = _compile(source, "<stdin>", "<stdin>")
    lines = importlib.util.decode_source(source).splitlines(keepends=True)
    linecache.cache["<stdin>"] = (len(source), None, lines, "<stdin>")
    return code


def _find_module(module: str, name: str) -> tuple[ModuleSpec, CodeType]:
    try:
        if module == "__main__":
            spec = PathFinder.find_spec(module, sys.path[:1])
        else:
            spec = importlib.util.find_spec(module) if module[:1] not in ("", ".") else None
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # a parent package exists, and fails to import
        spec = None
    if spec is not None and spec.submodule_search_locations is not None:
        return _find_module(f"{module}.__main__", name)
    loader: Any = spec and spec.loader
    try:
        code = loader.get_code(module) if hasattr(loader, "get_code") else None
    except SyntaxError as error:
        raise _syntax_error(error, error.filename or name) from None
    if spec is None or code is None:
        missing = (
            f"{name} has no __main__.py"
            if module.endswith("__main__")
            else f"no module named {name}"
        )
        raise UsageError(missing)
    return spec, code


def _exit_status(code: object) -> int:
    if code is None or isinstance(code, int):
        return int(code or 0)
    print(code, file=sys.stderr)
    return 1


def _attribute_warnings_to_the_program() -> None:
    """A warning from C++ names the nearest Python frame, which is now one of ours."""
    from samedevice.watch.stack import OWN_FOLDER, program_frames

    show = warnings.showwarning

    def show_at_caller(message: Any, category: Any, filename: str, lineno: int, *rest: Any) -> None:
        if filename.startswith(OWN_FOLDER) and (frame := next(program_frames(), None)):
            filename, lineno = frame.f_code.co_filename, frame.f_lineno
        show(message, category, filename, lineno, *rest)

    warnings.showwarning = show_at_caller  # type: ignore[assignment]
