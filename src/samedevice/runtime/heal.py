"""`heal(model)`: repair whatever a model runs, and nothing else.

The wrappers live on a generated subclass. On the instance they would make copies and DataParallel
replicas call the original, with its weights. Pickles of healed models name `rebuild`: keep it.
"""

import functools
import inspect
from collections.abc import Callable, Generator
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from samedevice.compat import modes
from samedevice.findings.ledger import Ledger
from samedevice.objects.hidden import hidden_members
from samedevice.runtime.blocks import warn
from samedevice.runtime.healer import Healer
from samedevice.watch.mode import Watch
from samedevice.watch.real import RealDevices
from samedevice.watch.roles import Handler

M = TypeVar("M", bound=nn.Module)

_BASE = "_samedevice_heals"


def heal(model: M) -> M:
    """Repair device and dtype faults inside `model` as they happen. Returns the same object.

    Every method of the model, and of each submodule whose class is not PyTorch's own, is covered.
    Each cause is warned about once, as a `FaultWarning`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`heal` takes an nn.Module, not a {type(model).__name__};"
            " `with samedevice.healing():` covers any code"
        )
    roots: list[nn.Module] = [model]
    roots += [m.value for m in hidden_members(model) if isinstance(m.value, nn.Module)]
    for root in roots:
        for module in root.modules():
            if module is model or not type(module).__module__.startswith("torch."):
                _swap_class(module)
    _healer_for.cache_clear()  # a newly healed model gets its own warnings
    return model


def rebuild(make: Callable[..., nn.Module], args: tuple[Any, ...]) -> nn.Module:
    module = make(*args)
    _swap_class(module)
    return module


@functools.cache
def _private_watch() -> Watch:
    """For when no other is on. It patches nothing, so code outside the model cannot notice it."""
    watch = Watch(Handler())
    watch.device = RealDevices(follow_results=False)
    return watch


@functools.lru_cache(maxsize=2)
def _healer_for(watch: Watch) -> Healer:
    return Healer(watch, Ledger(warn))


def _run_healed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return function(*args, **kwargs)
    watch = Watch.current or _private_watch()
    healer = _healer_for(watch)
    if watch.handler is healer and modes.is_active(watch):
        return function(*args, **kwargs)
    with watch.switched_on(), watch.handled_by(healer):
        return function(*args, **kwargs)


def _scoped(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return _run_healed(function, *args, **kwargs)

    @functools.wraps(function)
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        """Between two steps the caller's code runs, which is none of our business."""
        steps = function(*args, **kwargs)
        resume, given = steps.send, None
        while True:
            try:
                value = _run_healed(resume, given)
            except StopIteration as end:
                return end.value
            try:
                resume, given = steps.send, (yield value)
            except BaseException as error:
                resume, given = steps.throw, error

    return generator if inspect.isgeneratorfunction(function) else method


def _swap_class(module: Any) -> None:
    module.__class__ = _healed_class(module.__class__)


@functools.cache
def _healed_class(base: Any) -> Any:
    if _BASE in vars(base):
        return base
    names = {name for kind in base.__mro__ for name in vars(kind) if not name.startswith("__")}
    body: dict[str, Any] = {"__module__": base.__module__, "__qualname__": base.__qualname__}
    for name in (names - set(dir(nn.Module))) | {"forward", "__call__"}:
        member = inspect.getattr_static(base, name)
        if type(member) is FunctionType:
            body[name] = _scoped(member)
        elif type(member) is property and member.fget is not None:
            body[name] = member.getter(_scoped(member.fget))

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        make, args, *state = base.__reduce_ex__(module, max(protocol, 2))
        make, *args = (base if value is healed else value for value in (make, *args))
        return rebuild, (make, tuple(args)), *state

    body |= {_BASE: base, "__doc__": base.__doc__, "__reduce_ex__": reduce}
    healed = type(base)(base.__name__, (base,), body)
    return healed
