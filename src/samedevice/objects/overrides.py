"""Methods overridden on one module, so that its class remains as it was.

Pickles of adopted models name `Override`, `reduce_with_overrides` and `rebuild`: keep them.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

# `copy` and `pickle` look this method up on the instance.
_REDUCE_METHOD = "__reduce_ex__"


class Override:
    """A method of one instance. It pickles, and makes no cycle that would keep GPU memory alive."""

    __slots__ = ("_module", "function")

    def __init__(self, function: Callable[..., Any], module: nn.Module | None = None) -> None:
        self.function = function
        self.bind(module)

    def bind(self, module: nn.Module | None) -> None:
        self._module = None if module is None else weakref.ref(module)

    @property
    def owner(self) -> nn.Module | None:
        return self._module() if self._module else None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (owner := self.owner) is None:
            raise RuntimeError(
                "the adopted module that this method belongs to no longer exists. Keep it in a "
                "variable: `model = adopt(Net()); model.load_state_dict(...)`"
            )
        return self.function(owner, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return Override, (self.function, self.owner)


def override(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Make `function` a method of `module` and of its copies, unless the instance has one."""
    vars(module).setdefault(name, Override(function, module))
    vars(module).setdefault(_REDUCE_METHOD, Override(reduce_with_overrides, module))


def drop_overrides(module: nn.Module) -> None:
    for name in [name for name, value in vars(module).items() if type(value) is Override]:
        del vars(module)[name]


def reduce_with_overrides(module: nn.Module, protocol: int) -> Any:
    """Give a copy overrides of its own. With the original's, it would act on the original."""
    recipe = type(module).__reduce_ex__(module, max(protocol, 2))
    if isinstance(recipe, str) or len(recipe) < 3 or type(recipe[2]) is not dict:
        return recipe
    make, args, state, *rest = recipe
    unbound = {
        name: Override(value.function)
        for name, value in state.items()
        if type(value) is Override and value.owner is module
    }
    return rebuild, (make, args, [*unbound.values()]), state | unbound, *rest


def rebuild(
    make: Callable[..., nn.Module], args: tuple[Any, ...], unbound: list[Override]
) -> nn.Module:
    module = make(*args)
    for method in unbound:
        method.bind(module)
    return module
