"""One call into torch."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Runner = Callable[[Any, Args, Kwargs], Any]

_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in "add sub mul truediv div floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
) | {"__setitem__"}


def name_of(func: Any) -> str:
    """`add_` for the method and for every overload, `grad` for the property."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "fget", func.__self__).__name__
        return str(attribute) if name == "__get__" else f"{attribute}="
    return name.partition(".")[0]


def writes_first_argument(name: str) -> bool:
    return name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among a call's arguments or results, which nest only in lists and tuples."""
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if not isinstance(value, list | tuple) or not tensors_in(value):
        return value
    items = [map_tensors(change, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


@dataclass(frozen=True)
class Call:
    func: Any
    args: Args
    kwargs: Kwargs
    runner: Runner

    def run(self) -> Any:
        return self.runner(self.func, self.args, self.kwargs)

    @cached_property
    def name(self) -> str:
        return name_of(self.func)

    @cached_property
    def tensors(self) -> list[Tensor]:
        return tensors_in((*self.args, *self.kwargs.values()))

    @cached_property
    def targets(self) -> list[Tensor]:
        """The tensors that the call writes to."""
        if self.kwargs.get("out") is not None:
            return tensors_in([self.kwargs["out"]])
        return tensors_in(self.args[:1]) if writes_first_argument(self.name) else []

    def argument(self, position: int, *keywords: str) -> Any:
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[word] for word in keywords if word in self.kwargs), None)

    def with_tensors(self, change: Callable[[Tensor], Any]) -> "Call":
        kwargs = {key: map_tensors(change, value) for key, value in self.kwargs.items()}
        return replace(self, args=map_tensors(change, self.args), kwargs=kwargs)

    def with_keywords(self, **changes: Any) -> "Call":
        return replace(self, kwargs={**self.kwargs, **changes})


def rows_of(args: Args) -> list[Args]:
    """The arguments of a `_foreach_` or `_fused_` call, cut into a call for each position."""
    length = next((len(value) for value in args if isinstance(value, list | tuple)), 0)

    def cut(value: Any, position: int) -> Any:
        is_column = isinstance(value, list | tuple) or (isinstance(value, Tensor) and value.dim())
        return value[position : position + 1] if is_column and len(value) == length else value

    return [tuple(cut(value, position) for value in args) for position in range(length)]
