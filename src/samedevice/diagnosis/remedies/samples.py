"""Edits to what a dataset returns."""

import ast

import numpy
from torch import Tensor

from samedevice.diagnosis.remedies.calls import loaded_onto_the_host
from samedevice.diagnosis.remedies.offers import Offers, offer
from samedevice.findings.location import Location
from samedevice.fixes import edits
from samedevice.fixes.source import called_name, find_node
from samedevice.objects.walk import Node

_STAY_ON_HOST = "keep the samples on cpu"
_TO_FLOAT32 = "to float32 (it holds 7 digits, and integers up to 2**24)"


def kept_on_the_host(line: Location | None) -> Offers:
    """For the line that puts a sample on the GPU. The loop is told to move the batch next."""
    if not (found := find_node(line)) or not isinstance(found[1], ast.Call):
        return ()
    if dropped := edits.drop_move(*found):
        return offer(_STAY_ON_HOST, dropped)
    copied = edits.append_call(*found, "cpu()")
    return loaded_onto_the_host(line) + offer(_STAY_ON_HOST, copied, is_a_guess=True)


def no_moves_around(line: Location) -> Offers:
    """In the method of a dataset that a forked worker runs, or else in its constructor too."""
    if not (found := find_node(line)):
        return ()
    source, node = found
    offers: Offers = ()
    for scope in filter(None, (source.function(node), source.class_of(node))):
        drops = (edits.drop_move(source, inner) for inner in ast.walk(scope))
        offers += offer(_STAY_ON_HOST, sum(drops, ()))
    return offers


def never_moved(lines: list[Location]) -> Offers:
    """For the lines that put a whole dataset on the GPU."""
    drops = [edits.drop_move(*found) if (found := find_node(line)) else () for line in lines]
    return offer(_STAY_ON_HOST, sum(drops, ()) if all(drops) else ())


def one_dtype(origin: Location | None, field: Node | None, batch: list[Tensor]) -> Offers:
    if not (found := find_node(origin)) or any(sample.is_complex() for sample in batch):
        return ()
    source, node = found
    array = None
    if called_name(node) in ("from_numpy", "tensor", "as_tensor") and isinstance(node, ast.Call):
        array = next(iter(node.args), None)
    elif field is not None and isinstance(field.value, numpy.ndarray):
        array = _returned(node, field)
    if array is None:
        return ()
    if any(sample.is_floating_point() for sample in batch):
        is_array = isinstance(node, ast.stmt)
        target, call = (
            (array, f"astype({source.quoted('float32')})") if is_array else (node, "float()")
        )
        text = f"cast every sample {_TO_FLOAT32}"
        return offer(text, edits.append_call(source, target, call), unsafe=True)
    # A sample that this run has not seen may hold fractions. Then NumPy refuses.
    call = f"astype({source.quoted('int64')}, casting={source.quoted('safe')})"
    return offer("cast every sample to int64", edits.append_call(source, array, call))


def fresh_array(origin: Location, field: Node) -> Offers:
    """For an array whose memory torch cannot take over."""
    found, array = find_node(origin), field.value
    part = _returned(found[1], field) if found and isinstance(array, numpy.ndarray) else None
    if found is None or part is None or not array.dtype.isnative:
        return ()
    if not array.dtype.hasobject:
        return offer("return a copy of the array", edits.append_call(found[0], part, "copy()"))
    change = edits.append_call(found[0], part, f"astype({found[0].quoted('float32')})")
    return offer(f"cast the array {_TO_FLOAT32}", change, unsafe=True)


def _returned(statement: ast.AST, field: Node) -> ast.expr | None:
    """The part of `return image, {"mask": mask}` that stands for `field` of the sample."""
    part = statement.value if isinstance(statement, ast.Return) else None
    for step in field.lineage():
        if step.parent is None:
            continue
        if isinstance(part, ast.Tuple | ast.List):
            items = dict(enumerate(part.elts))
        elif isinstance(part, ast.Dict):
            pairs = zip(part.keys, part.values, strict=True)
            items = {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}  # type: ignore[misc]
        else:
            return None
        part = items.get(step.key)
    return part
