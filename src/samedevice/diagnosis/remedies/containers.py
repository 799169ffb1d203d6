"""Edits that register the layers or parameters in a plain container."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from samedevice.findings.location import Location
from samedevice.fixes.containers import keys_as_strings, wrap_in_containers
from samedevice.fixes.edits import Edits
from samedevice.fixes.source import find_node
from samedevice.objects.walk import Node, is_a

_DEEPEST = 4


def registered(origin: Location | None, attribute: Node, kind: str) -> Edits:
    """`kind` is `Module` or `Parameter`. Empty if the container holds anything else."""
    found, kinds = find_node(origin), _kinds_by_depth(attribute.value, kind)
    if not found or not kinds:
        return ()
    edits = wrap_in_containers(*found, attribute.key, kinds)
    keys = attribute.value if isinstance(attribute.value, Mapping) else ()
    if all(isinstance(key, str) for key in keys):
        return edits
    strings = keys_as_strings(*found, attribute.key)
    return edits and strings and edits + strings


def _kinds_by_depth(container: object, kind: str) -> list[str]:
    forms: list[str] = []
    level: list[Any] = [container]
    while len(forms) < _DEEPEST:
        if all(is_a(item, Mapping) for item in level):
            form, level = "Dict", [inner for item in level for inner in item.values()]
        elif all(is_a(item, (list, tuple)) for item in level):
            form, level = "List", [inner for item in level for inner in item]
        else:
            break
        if all(item is None or is_a(item, getattr(nn, kind)) for item in level):
            return [*(f"Module{outer}" for outer in forms), f"{kind}{form}"]
        forms.append(form)
    return []
