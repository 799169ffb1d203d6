"""What a pickle may name unasked.

A pickle never calls these itself: `bytearray(10**12)` and `numpy.ndarray(buffer=...)` are as
dangerous as foreign code. It calls a builder of ours, which checks its arguments first.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from samedevice.data.files.errors import LoadError

Builder = TypeVar("Builder", bound=Callable[..., Any])
_LARGEST_KEY = 1000

# By dotted name, what a pickle is handed. Then, by its id, the builder that is called in its place.
KNOWN: dict[str, Any] = {}
BUILDERS: dict[int, Callable[..., Any]] = {}


@dataclass(frozen=True)
class Function:
    """Stands in for a function, and cannot be called."""

    name: str


class Unfinished:
    """Stands in for an object that can be made only once its state is known."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self.finish = finish
        self.value: Any = None


def know(*classes: type) -> None:
    """Let a pickle hold these as values."""
    KNOWN.update({f"{cls.__module__}.{cls.__qualname__}": cls for cls in classes})


def builds(*targets: str | type) -> Callable[[Builder], Builder]:
    """Have `builder(reading, *args)` take the calls of these classes and named functions."""

    def register(builder: Builder) -> Builder:
        for target in targets:
            if isinstance(target, str):
                KNOWN[target] = Function(target)
            else:
                know(target)
            BUILDERS[id(KNOWN[target] if isinstance(target, str) else target)] = builder
        return builder

    return register


def expect(condition: object, what: str) -> None:
    if not condition:
        raise LoadError(f"it is damaged: {what} is not valid")


def are_sizes(values: Any) -> bool:
    return isinstance(values, tuple | list) and all(type(v) is int and v >= 0 for v in values)


def check_keys(keys: Any) -> None:
    """Hashing a tuple has no limit: a deep one overflows the stack, a shared one takes for ever."""
    for key in keys:
        if isinstance(key, tuple | slice):
            parts = [key]
            for part in parts:
                if isinstance(part, slice):
                    part = (part.start, part.stop, part.step)
                parts += (inner for inner in part if isinstance(inner, tuple | slice))
                if len(parts) > _LARGEST_KEY:
                    raise LoadError(f"a key in it is made of more than {_LARGEST_KEY} tuples")
