"""The registry in which libraries tell PyTorch how to take their types apart."""

from collections.abc import Callable
from typing import Any

from torch.utils._pytree import SUPPORTED_NODES


def is_registered(cls: type) -> bool:
    return cls in SUPPORTED_NODES


def take_apart(value: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The direct children of a registered object, and a function that builds one from others."""
    definition = SUPPORTED_NODES[type(value)]
    children, context = definition.flatten_fn(value)
    return list(children), lambda others: definition.unflatten_fn(others, context)
