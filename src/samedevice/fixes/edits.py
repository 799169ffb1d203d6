"""The small edits that remove a cause. Each gives None where the code has another shape."""

import ast

from samedevice.findings.location import Location
from samedevice.findings.records import Edit
from samedevice.fixes.source import Source, find_node

_SHAPE_ATTRIBUTES = ("shape", "size", "dtype", "device")
_TAKES_NO_DEVICE = ("from_numpy", "frombuffer")


def append_call(location: Location, call: str) -> Edit | None:
    """`x` to `x.cpu()`."""
    if not (found := find_node(location)) or not isinstance(found[1], ast.expr):
        return None
    source, node = found
    text = source.text(node)
    is_atom = isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript)
    return Edit(source.locate(node), f"{text if is_atom else f'({text})'}.{call}")


def give_device(location: Location, operation: str, device: str) -> Edit | None:
    """`torch.zeros(n)` to `torch.zeros(n, device=x.device)`."""
    if not (found := find_node(location)) or not isinstance(call := found[1], ast.Call):
        return None
    source = found[0]
    is_factory = source.text(call.func).rpartition(".")[2] == operation
    if not is_factory:
        return None
    if operation in _TAKES_NO_DEVICE or operation.endswith("Tensor"):
        return append_call(location, f"to({device})")
    for keyword in call.keywords:
        if keyword.arg == "device":
            return Edit(source.locate(keyword.value), device)
    if call.lineno != call.end_lineno:
        return append_call(location, f"to({device})")
    text = source.text(call)[:-1].rstrip(", ")
    return Edit(source.locate(call), f"{text}, device={device})")


def device_in_scope(location: Location, tensors: list[str] | None) -> str | None:
    """An expression for the right device at `location`, given the names of tensors on it.

    If those are not known, a parameter whose shape the function asks for is taken for one.
    """
    if not (found := find_node(location)):
        return None
    source, node = found
    function = source.function(node)
    parameters = [a.arg for a in function.args.args if a.arg != "self"] if function else []
    measured = _measured(node)
    if function:
        measured += [name for name in _measured(function) if name in parameters]
    for name in (*measured, *parameters):
        if name in (tensors if tensors is not None else set(measured) & set(parameters)):
            return f"{name}.device"
    scopes = filter(None, (function, source.tree))
    return "device" if "device" in parameters or any(map(_assigns_device, scopes)) else None


def _measured(node: ast.AST) -> list[str]:
    """The names that this code treats as tensors, by asking for their shape."""
    return [
        inner.value.id
        for inner in ast.walk(node)
        if isinstance(inner, ast.Attribute)
        and inner.attr in _SHAPE_ATTRIBUTES
        and isinstance(inner.value, ast.Name)
        and inner.value.id != "self"
    ]


def _assigns_device(scope: ast.FunctionDef | ast.AsyncFunctionDef | ast.Module) -> bool:
    targets = [t for line in scope.body if isinstance(line, ast.Assign) for t in line.targets]
    return any(isinstance(target, ast.Name) and target.id == "device" for target in targets)


def _assignment(location: Location) -> tuple[Source, ast.Attribute, ast.expr, ast.stmt] | None:
    if not (found := find_node(location)):
        return None
    source, statement = found[0], found[0].statement(found[1])
    match statement:
        case ast.Assign(targets=[ast.Attribute() as target], value=value):
            return source, target, value, statement
        case ast.AnnAssign(target=ast.Attribute() as target, value=ast.expr() as value):
            return source, target, value, statement
    return None


def wrap_in_container(location: Location, container: str) -> Edit | None:
    """`self.layers = []` to `self.layers = nn.ModuleList()`."""
    if not (found := _assignment(location)):
        return None
    source, _, value, _ = found
    text = source.text(value)
    imported = {a.asname or a.name for n in ast.walk(source.tree) for a in _aliases(n)}
    prefix = "nn" if "nn" in imported else "torch.nn"
    inside = "" if text in ("[]", "{}", "list()", "dict()") else text
    return Edit(source.locate(value), f"{prefix}.{container}({inside})")


def _aliases(node: ast.AST) -> list[ast.alias]:
    return node.names if isinstance(node, ast.Import | ast.ImportFrom) else []


def register_buffer(location: Location) -> Edit | None:
    """`self.mask = m` to `self.register_buffer("mask", m, persistent=False)`."""
    if not (found := _assignment(location)):
        return None
    source, target, value, statement = found
    arguments = f'"{target.attr}", {source.text(value)}, persistent=False'
    return Edit(
        source.locate(statement), f"{source.text(target.value)}.register_buffer({arguments})"
    )


def keep_result(location: Location) -> Edit | None:
    """`x.to(device)` to `x = x.to(device)`."""
    if not (found := find_node(location)):
        return None
    source, node = found
    match source.parent(node), node:
        case ast.Expr(), ast.Call(func=ast.Attribute(ast.Name() | ast.Subscript() as tensor)):
            return Edit(source.locate(node), f"{source.text(tensor)} = {source.text(node)}")
    return None


def drop_call(location: Location) -> Edit | None:
    """`x.to(device)` to `x`."""
    match find_node(location):
        case source, ast.Call(func=ast.Attribute(value=receiver)) as node:
            return Edit(source.locate(node), source.text(receiver))
    return None


def host_copy_first(location: Location) -> Edit | None:
    """`x.numpy()` to `x.cpu().numpy()`."""
    match find_node(location):
        case source, ast.Call(func=ast.Attribute(value=receiver, attr="numpy")):
            return append_call(source.locate(receiver), "cpu()")
    return None
