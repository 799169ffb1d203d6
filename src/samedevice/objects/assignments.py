"""Which attributes a class assigns, and when, read from its bytecode."""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from samedevice.objects.layout import per_type


@per_type
def assigned_in_init(cls: type) -> tuple[str, ...]:
    """The attributes that the constructors assign, in order, those of base classes first."""
    constructors = (vars(base).get("__init__") for base in _own_bases(cls))
    return tuple(dict.fromkeys(name for init in constructors for name in _assigned_by(init)))


@per_type
def assigned_later(cls: type) -> frozenset[str]:
    """The attributes, of any object, that the other methods assign."""
    methods = (
        m for base in _own_bases(cls) for name, m in vars(base).items() if name != "__init__"
    )
    return frozenset(name for method in methods for name in _assigned_by(method))


def _own_bases(cls: type) -> list[type]:
    return [base for base in reversed(cls.__mro__) if base not in nn.Module.__mro__]


def _assigned_by(member: Any) -> Iterator[str]:
    functions: list[Any] = [member.fget, member.fset] if type(member) is property else [member]
    for function in functions:
        if type(function) in (FunctionType, staticmethod, classmethod):
            yield from _assigned_in(getattr(inspect.unwrap(function), "__code__", None))


def _assigned_in(code: Any) -> Iterator[str]:
    if isinstance(code, CodeType):
        yield from (op.argval for op in dis.get_instructions(code) if op.opname == "STORE_ATTR")
        for constant in code.co_consts:
            yield from _assigned_in(constant)
