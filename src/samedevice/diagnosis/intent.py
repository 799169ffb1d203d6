"""Tells a refusal that the program expects from one that it suffers."""

import ast
import functools
from types import FrameType

from samedevice.compat.frames import module_calls
from samedevice.findings.location import Location
from samedevice.fixes.source import find_node
from samedevice.watch.stack import is_program, live_frames, locate

_LONGEST_ATTEMPT = 2  # statements


def fallback_line(error: Exception) -> Location | None:
    """The failing line, if it is an attempt with a fallback: `try: x.numpy()`, `except: ...`.

    A `try` around a model, a loop or a long block only guards against surprises, and so does a
    handler that raises or just moves on.
    """
    inner: list[FrameType] = []
    for frame in live_frames():
        if is_program[frame.f_code.co_filename]:
            site = locate((frame.f_code, frame.f_lasti))
            kinds = frozenset(kind.__name__ for kind in type(error).__mro__)
            return site if not module_calls(inner) and _is_attempt(site, kinds) else None
        inner.append(frame)
    return None


@functools.lru_cache(maxsize=1024)
def _is_attempt(site: Location, caught: frozenset[str]) -> bool:
    if not (found := find_node(site)):
        return False
    statement = found[0].statement(found[1])
    attempt = found[0].parent(statement)
    if not isinstance(attempt, ast.Try) or statement not in attempt.body:
        return False
    for handler in attempt.handlers:
        names = (
            {n.id for n in ast.walk(handler.type) if isinstance(n, ast.Name)}
            if handler.type
            else caught
        )
        if names & caught:
            steps = [node for line in handler.body for node in ast.walk(line)]
            recovers = any(
                isinstance(node, ast.Assign | ast.AugAssign | ast.Return) for node in steps
            )
            raises = any(isinstance(node, ast.Raise) for node in steps)
            is_short = len(attempt.body) <= _LONGEST_ATTEMPT and not isinstance(statement, ast.For)
            return is_short and recovers and not raises
    return False
