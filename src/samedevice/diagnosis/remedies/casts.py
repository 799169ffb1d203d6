"""Edits for faults of dtype."""

import ast
from typing import Any

import torch
from torch import Tensor, nn

from samedevice.compat.tensors import dtype_name
from samedevice.diagnosis.case import Case
from samedevice.diagnosis.remedies.offers import Offers, offer
from samedevice.diagnosis.remedies.uses import RunningLine, failing_line, operands, running_lines
from samedevice.diagnosis.scene import resolve
from samedevice.fixes import edits, losses
from samedevice.fixes.edits import Edits
from samedevice.fixes.scope import Scope
from samedevice.fixes.source import Source, called_name, find_node, keyword_of, root_name
from samedevice.fixes.statements import imported
from samedevice.objects.walk import is_a
from samedevice.watch.history import Kind, history_of

_METHODS = {
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.int32: "int",
    torch.int64: "long",
    torch.bool: "bool",
}
_TAKE_CLASSES = ("cross_entropy", "nll_loss", "embedding", "one_hot")
_PRODUCTS = frozenset({"matmul", "mm", "bmm", "mv", "dot", "einsum", "tensordot", "inner"})
_LAYERS = ("linear", "conv1d", "conv2d", "conv3d")


def cast(case: Case) -> Offers:
    """Where the dtype came in, or where it is refused."""
    wanted, event = case.fault.dtype, case.event(dtype=True)
    if wanted not in _METHODS or event is None or event.by_module:
        return ()
    if isinstance(case.tensor, nn.Parameter):
        return ()
    name, call = dtype_name(wanted), f"{_METHODS[wanted]}()"
    is_narrowing = case.tensor.dtype is torch.float64 and wanted is torch.float32
    if not case.fault.curable and not is_narrowing:
        text = f"cast it to {name} (right only if these whole numbers are classes)"
        return offer(text, _at_use(case, call), unsafe=True) if _holds_classes(case) else ()
    offers: Offers = ()
    found = find_node(case.line(dtype=True)) if event.kind is not Kind.BATCHED else None
    if found and (change := _at_origin(*found, case.tensor.dtype, wanted)):
        is_the_maker = called_name(found[1]) == event.operation or isinstance(found[1], ast.BinOp)
        offers = offer(f"cast it to {name} here", change, is_a_guess=not is_the_maker)
    at_use = offer(f"cast it to {name} where it is used", _at_use(case, call))
    if wanted.is_floating_point and wanted is not torch.float32 and (peer := _peer(case)):
        # A model's code must serve every precision that it is given.
        following = _at_use(case, f"to({peer}.dtype)")
        return offer(f"cast it to the dtype of `{peer}`", following) + at_use + offers
    # Other lines may count on an integer, or on more digits than a half-precision float has.
    is_alike = case.tensor.is_floating_point() == wanted.is_floating_point and wanted.itemsize >= 4
    return offers + at_use if is_alike else at_use + offers


def _peer(case: Case) -> str | None:
    """A tensor of the wanted dtype that the user's innermost line can name, if it is a model's."""
    line = _users_line(case)
    model = line.variables.get("self") if line else None
    if line is None or not isinstance(model, nn.Module):
        return None
    scope = Scope(line.source, line.node)
    peers = {scope.spelling(node): resolve(node, line.variables) for node in scope.references()}
    peers["next(self.parameters())"] = next(model.parameters(), None)
    fits = (name for name, t in peers.items() if is_a(t, Tensor) and t.dtype is case.fault.dtype)
    return next(fits, None)


def _users_line(case: Case) -> RunningLine | None:
    return next((line for line in running_lines(case) if not line.location.package), None)


def _holds_classes(case: Case) -> bool:
    tensor = case.tensor.detach()
    is_target = case.fault.dtype is torch.int64 and case.fault.call.name.startswith(_TAKE_CLASSES)
    return is_target and tensor.is_floating_point() and bool((tensor == tensor.round()).all())


def _at_origin(source: Source, node: ast.AST, found: torch.dtype, wanted: torch.dtype) -> Edits:
    if not isinstance(node, ast.Call | ast.BinOp):
        return ()
    # A cast to an integer may be there to round, so it stays.
    replaces = found.is_floating_point == wanted.is_floating_point and wanted is not torch.bool
    torch_name, missing = imported(source, "torch")
    has_dtype = keyword_of(node, "dtype") is not None
    if isinstance(node, ast.Call) and replaces:
        if edits.receiver_of(node, _METHODS.get(found, "")):
            return edits.replace_call(source, node, f"{_METHODS[wanted]}()")
        if (has_dtype or called_name(node) in ("tensor", "as_tensor")) and not missing:
            return edits.set_keyword(source, node, "dtype", f"{torch_name}.{dtype_name(wanted)}")
    return edits.append_call(source, node, f"{_METHODS[wanted]}()")


def _at_use(case: Case, call: str) -> Edits:
    """On the user's innermost line that names the culprit, or a tensor that it was made from."""
    typed = case.event(dtype=True)

    def is_related(value: Any) -> bool:
        history = history_of(value) if is_a(value, Tensor) else None
        return history is not None and history.typed is typed and value.dtype == case.tensor.dtype

    if (line := _users_line(case)) is None:
        return ()
    if line.location == case.scene.site:
        nodes = operands(case, line, is_related)
    else:
        nodes = [use.node for use in line.uses(is_related)]
    return tuple(edit for node in nodes for edit in edits.append_call(line.source, node, call))


def fill_that_fits(case: Case) -> Offers:
    """For a mask's `-1e9`, which only has to be huge."""
    found = find_node(case.scene.site)
    if not found or not isinstance(call := found[1], ast.Call) or len(call.args) != 2:
        return ()
    source, fill = found[0], call.args[1]
    tensor = edits.receiver_of(call, "masked_fill", "masked_fill_")
    name, missing = imported(source, "torch")
    is_literal = isinstance(getattr(fill, "operand", fill), ast.Constant)
    if tensor is None or not root_name(tensor) or not is_literal or missing or not name:
        return ()
    end = "min" if ast.unparse(fill).startswith("-") else "max"
    change = edits.rewrite(source, fill, f"{name}.finfo({source.text(tensor)}.dtype).{end}")
    return offer("take the number from the tensor's dtype", change)


def exact_product(case: Case) -> Offers:
    """float64 holds every integer up to 2**53, where float32 stops at 2**24."""
    line, dtype = failing_line(case), case.tensor.dtype
    if line is None or dtype not in (torch.int32, torch.int64):
        return ()
    match line.node:
        case ast.BinOp(left=left, op=ast.MatMult(), right=right):
            factors = [left, right]
        case ast.Call(func=ast.Attribute(value=owner, attr=name), args=args) if name in _PRODUCTS:
            factors = [owner, *args] if ast.unparse(owner) != "torch" else list(args)
            factors = [factor for factor in factors if not isinstance(factor, ast.Constant)]
        case ast.Call(func=ast.Attribute(attr=name), args=[first, second]) if name in _LAYERS:
            factors = [first, second]
        case _:
            return ()
    change = edits.compute_as(line.source, line.node, factors, "double()", f"{_METHODS[dtype]}()")
    return offer("compute it in float64, which is exact up to 2**53, and cast it back", change)


def with_logits(case: Case) -> Offers:
    found = find_node(case.scene.site)
    text = "drop the sigmoid, and take the loss from the logits (it rounds a little differently)"
    return offer(text, losses.use_logits(*found) if found else (), unsafe=True)
