"""Finds the test, if there is one, that asserts that the running code raises."""

import ast
import functools
import linecache
import re
from collections.abc import Iterator
from types import FrameType
from typing import Any

from samedevice.findings.location import Location
from samedevice.fixes.source import find_node
from samedevice.watch.stack import launch, locate, program_frames

# raises, assertRaisesRegex, assert_raises and so on, and the classes of what they return.
_ASSERTS = re.compile(r"raises", re.IGNORECASE)
_MAY_ASSERT = re.compile(r"raises\w*\s*\(|expectedFailure|assert False|\bfail\(", re.IGNORECASE)
_FAILS = re.compile(r"assert False\b|(\w+\.)?fail\(")
_EXPECTED_KINDS = ("expected_exceptions", "expected_exception", "expected")


def is_asserted(error: Exception) -> bool:
    """Whether a test is waiting for this error. One without a message fits any pattern."""
    for frame in program_frames():
        if _has_assertions(frame.f_code.co_filename):
            guards = _guards(locate((frame.f_code, frame.f_lasti)))
            if any(_awaits(guard, error, frame) for guard in guards):
                return True
    starters = map(locate, launch.stack)  # of this thread or worker
    guards_outside = (g for line in starters if _has_assertions(line.path) for g in _guards(line))
    return any(_awaits(guard, error, None) for guard in guards_outside)


@functools.lru_cache(maxsize=4096)
def _has_assertions(path: str) -> bool:
    return bool(_MAY_ASSERT.search("".join(linecache.getlines(path))))


@functools.lru_cache(maxsize=1024)
def _guards(line: Location) -> tuple[ast.expr, ...]:
    return tuple(_find_guards(line))


def _find_guards(line: Location) -> Iterator[ast.expr]:
    """What may catch an error at `line`: its own call, its context managers, its decorators."""
    if not (found := find_node(line)):
        return
    source, node = found
    if isinstance(node, ast.Call) and len(node.args) > 1:  # raises(Error, function, ...)
        yield node
    inner: ast.AST = node
    for outer in source.ancestors(node):
        if isinstance(outer, ast.With | ast.AsyncWith) and isinstance(inner, ast.stmt):
            yield from (item.context_expr for item in outer.items)
        elif isinstance(outer, ast.Try) and inner in outer.body and _must_raise(outer):
            for handler in outer.handlers:
                yield ast.Call(ast.Name("raises"), [handler.type] if handler.type else [], [])
        elif isinstance(outer, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from outer.decorator_list
            return
        elif isinstance(outer, ast.Lambda):
            return
        inner = outer


def _must_raise(attempt: ast.Try) -> bool:
    """`raises`, spelled out: the test fails if the block runs to its end."""
    return bool(_FAILS.match(ast.unparse((attempt.orelse or attempt.body)[-1])))


def _awaits(guard: ast.expr, error: Exception, frame: FrameType | None) -> bool:
    if isinstance(guard, ast.IfExp):  # raises(Error) if is_bad else nullcontext()
        chosen = _value(guard.test, frame)
        branches = [guard.body, guard.orelse]
        if isinstance(chosen, bool):
            branches = [guard.body if chosen else guard.orelse]
        return any(_awaits(branch, error, frame) for branch in branches)
    if isinstance(guard, ast.Call):
        if not _ASSERTS.search(_last_name(guard.func)):
            return False
        expected = _value(guard.args[0], frame) if guard.args else None
        return _admits(expected, error) and _fits(_pattern(guard, frame), error)
    if _last_name(guard) == "expectedFailure":
        return True
    manager = _value(guard, frame)  # as when the expectation is a parameter of the test
    if not _ASSERTS.search(type(manager).__name__):
        return False
    return all(_admits(getattr(manager, name, None), error) for name in _EXPECTED_KINDS)


def _admits(expected: Any, error: Exception) -> bool:
    """Also true if we cannot tell, since the error then only stands as it would on CUDA."""
    kinds = expected if isinstance(expected, tuple) and expected else (expected,)
    return any(not isinstance(one, type) or isinstance(error, one) for one in kinds)


def _pattern(call: ast.Call, frame: FrameType | None) -> Any:
    given = [keyword.value for keyword in call.keywords if keyword.arg == "match"]
    if "regex" in _last_name(call.func).lower():
        given += call.args[1:2]
    return _value(given[0], frame) if given else None


def _fits(pattern: Any, error: Exception) -> bool:
    if not (isinstance(pattern, str) and error.args):
        return True
    try:
        return bool(re.search(pattern, str(error)))
    except re.error:
        return True


def _last_name(node: ast.expr) -> str:
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _value(node: ast.expr, frame: FrameType | None) -> Any:
    """What a name, or a tuple of names, stands for. None where that would take running code."""
    match node:
        case ast.Constant(value=constant):
            return constant
        case ast.Name(id=name) if frame is not None:
            scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
            return next((scope[name] for scope in scopes if name in scope), None)
        case ast.Attribute(value=owner, attr=name):
            return getattr(_value(owner, frame), "__dict__", {}).get(name)
        case ast.Tuple(elts=items):
            return tuple(_value(item, frame) for item in items)
    return None
