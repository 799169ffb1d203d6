"""Edits that put a stray tensor on the right GPU: where it is made, or where it is used."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from samedevice.diagnosis.case import Case
from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.lines import is_method_of
from samedevice.diagnosis.owners import InLayer, find_owner
from samedevice.diagnosis.remedies.destinations import Destination, Destinations
from samedevice.diagnosis.remedies.offers import Offers, offer
from samedevice.diagnosis.remedies.uses import (
    RunningLine,
    failing_line,
    is_written,
    operands,
    running_lines,
)
from samedevice.diagnosis.scene import root_of
from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location
from samedevice.fixes import classes, edits, loops
from samedevice.fixes.edits import Edits
from samedevice.fixes.source import Source, called_name, find_node, keyword_of
from samedevice.fixes.statements import is_returned
from samedevice.objects.walk import is_a
from samedevice.watch.history import Event, Kind
from samedevice.watch.stack import locations

_RANDOM = frozenset({"rand", "randn", "randint", "randperm", "normal"})
_TAKE_NO_DEVICE = ("from_numpy", "frombuffer", "Tensor")
# A copy at the failing line would leave these rules' layers untrained, or their views stale.
_MENDED_BY_A_COPY = frozenset(
    {
        Rule.CPU_TENSOR_IN_FORWARD,
        Rule.TENSOR_WITHOUT_DEVICE,
        Rule.INPUT_NOT_MOVED,
        Rule.MOVED_TO_CPU,
        Rule.UNREGISTERED_TENSOR,
        Rule.WRONG_GPU,
    }
)


def made_in_place(origin: Location | None, made: Event, destinations: Destinations) -> Offers:
    """For a tensor that the call at `origin` makes or loads on the host."""
    if not (found := find_node(origin)) or not isinstance(call := found[1], ast.Call):
        return ()
    source, name = found[0], made.operation
    if name == "type":
        return offer("cast without leaving the device", edits.modern_cast(source, call))
    is_the_maker = called_name(call) == name and made.kind is not Kind.LOADED
    has_generator = keyword_of(call, "generator") is not None
    takes_device = is_the_maker and not name.endswith(_TAKE_NO_DEVICE) and not has_generator
    near: Offers = ()
    far: Offers = ()
    for to in destinations.at(source, call):
        if takes_device and to.device:
            text = "give it the device of a tensor that it will meet"
            text += "; a GPU then draws other random numbers" * (name in _RANDOM)
            change = edits.set_keyword(source, call, "device", to.device)
        else:
            text = f"move it with `.{to.move}`"
            change = edits.append_call(source, edits.end_of_chain(source, call), to.move)
        offered = _offer(text, change, to, is_a_guess=not is_the_maker)
        near, far = (near, far + offered) if to.is_last_resort else (near + offered, far)
    return near + _moved_by_the_caller(source, call, made, destinations) + far


def _moved_by_the_caller(
    source: Source, call: ast.Call, made: Event, destinations: Destinations
) -> Offers:
    """For a helper that makes and returns a tensor, and is given nothing that has a device."""
    function, lines = source.function(call), locations(made.stack)
    returns = [n.value for n in ast.walk(function or call) if isinstance(n, ast.Return)]
    if not returns or any(value is None or isinstance(value, ast.Tuple) for value in returns):
        return ()
    caller = find_node(lines[1]) if function and lines[1:] else None
    if caller is None or called_name(caller[1]) != getattr(function, "name", None):
        return ()
    offers = _moved_in_call(caller[0], [caller[1]], destinations)
    is_sure = is_returned(source, getattr(source.statement(call), "value", call))
    return tuple(replace(advice, is_a_guess=advice.is_a_guess or not is_sure) for advice in offers)


def is_an_early_copy(event: Event | None) -> bool:
    """Of a weight, before its model moved. A view would have followed the weight's updates."""
    move = event.root.moved if event and event.kind is Kind.DERIVED else None
    return event is not None and move is not None and move.by_module and event.serial < move.serial


def moved_where_made(origin: Location | None, destinations: Destinations) -> Offers:
    if not (found := find_node(origin)):
        return ()
    source, node = found[0], edits.end_of_chain(*found)
    offers: Offers = ()
    for to in destinations.at(source, node):
        change = edits.append_call(source, node, to.move)
        offers += _offer(f"move the copy with `.{to.move}`", change, to, is_a_guess=True)
    return offers


def _offer(text: str, change: Edits, to: Destination, is_a_guess: bool = False) -> Offers:
    return offer(text, change and to.preparation + change, is_a_guess=is_a_guess or to.is_a_guess)


def sent_to_the_right_gpu(origin: Location | None, destinations: Destinations) -> Offers:
    if not (found := find_node(origin)):
        return ()
    offers: Offers = ()
    if getattr(found[0].function(found[1]), "name", None) == "__init__":
        text = "register it as a buffer, which follows the model and its replicas"
        offers = offer(text, classes.register_buffer(*found))
    for to in destinations.at(*found):
        change = edits.retarget_move(*found, to.device) if to.device else ()
        offers += _offer(f"use `{to.device}`, where the tensors that it meets are", change, to)
    return offers


def returned_in_place(origin: Location | None, destinations: Destinations) -> Offers:
    """For a function that returns one tensor, and perhaps Nones."""
    if not (found := find_node(origin)):
        return ()
    source, statement = found[0], found[0].statement(found[1])
    value = statement.value if isinstance(statement, ast.Return) else None
    parts = value.elts if isinstance(value, ast.Tuple) else [value] if value else []
    tensors = [part for part in parts if not isinstance(part, ast.Constant)]
    offers: Offers = ()
    for to in destinations.at(source, statement) if len(tensors) == 1 else ():
        change = edits.append_call(source, tensors[0], to.move)
        offers += _offer(f"move it with `.{to.move}`", change, to)
    return offers


def with_moves_at_use(case: Case, cause: Cause) -> Offers:
    """The cause's own remedies, among those that move the culprit where it is used."""
    is_a_layer = isinstance(find_owner(case.tensor, case.registry), InLayer)
    is_a_copy = cause.rule is Rule.COPIED_BEFORE_MOVE and is_an_early_copy(case.event())
    if not (cause.rule in _MENDED_BY_A_COPY or is_a_copy) or is_a_layer or is_written(case):
        return cause.remedies
    destinations = Destinations(case.scene, case.registry, case.fault.device)

    def is_stray(value: Any) -> bool:
        if not is_a(value, Tensor) or value.device != case.tensor.device:
            return False
        mine, theirs = root_of(case.tensor), root_of(value)
        if mine is None or theirs is None:
            return value is case.tensor
        return mine is theirs or (mine.kind is Kind.BATCHED and mine.stack == theirs.stack)

    in_loop: Offers = ()
    in_call: Offers = ()
    caller = _caller_of_the_model(case)
    if caller and cause.rule in (Rule.INPUT_NOT_MOVED, Rule.TENSOR_WITHOUT_DEVICE, Rule.WRONG_GPU):
        strays = [use.node for use in caller.uses(is_stray)]
        in_loop = _moved_in_loop(caller, strays, destinations)
        in_loop += _whole_batch_moved(caller, is_stray, destinations)
        if caller.location != case.scene.site:
            in_call = _moved_in_call(caller.source, strays, destinations)
    if line := failing_line(case):
        in_call += _moved_in_call(line.source, operands(case, line, is_stray), destinations)
    if cause.rule is Rule.WRONG_GPU:
        return (*cause.remedies, *in_loop, *in_call)
    # A loop's variable comes first: its origin may be a whole dataset, which no GPU holds.
    return (*in_loop, *cause.remedies, *in_call)


def _caller_of_the_model(case: Case) -> RunningLine | None:
    """The innermost running line of the user's that is outside every model."""
    kinds = {type(module) for module in case.scene.running_modules}
    lines = (line for line in running_lines(case) if not line.location.package)
    return next((line for line in lines if not is_method_of(line.location, kinds)), None)


def _moved_in_call(source: Source, nodes: Sequence[ast.AST], destinations: Destinations) -> Offers:
    offers: Offers = ()
    for to in destinations.at(source, nodes[0])[:2] if nodes else ():
        change = tuple(edit for node in nodes for edit in edits.append_call(source, node, to.move))
        offers += _offer(f"move it with `.{to.move}` where it is used", change, to)
    return offers


def _moved_in_loop(line: RunningLine, nodes: list[ast.expr], destinations: Destinations) -> Offers:
    names = list(dict.fromkeys(node.id for node in nodes if isinstance(node, ast.Name)))
    spot = loops.spot_for_moves(line.source, line.node, names)
    if spot is None:
        return ()
    if spot.sibling_move:
        places = [Destination(spot.sibling_move, None)]
    else:
        places = destinations.at(line.source, spot.statement)[:2]
    offers: Offers = ()
    for to in places:
        text = f"{', '.join(names)} = {', '.join(f'{name}.{to.move}' for name in names)}"
        offers += _offer(f"move it with `.{to.move}` in the loop", spot.insert(text), to)
    return offers


def _whole_batch_moved(
    line: RunningLine, is_stray: Callable[[Any], bool], destinations: Destinations
) -> Offers:
    def is_batch(value: Any) -> bool:
        if type(value) not in (dict, list):
            return False
        items = list(value.values() if isinstance(value, dict) else value)
        return all(is_a(item, Tensor) for item in items) and any(map(is_stray, items))

    offers: Offers = ()
    for node, value in line.uses(is_batch)[:1]:
        name = node.id if isinstance(node, ast.Name) else None
        if name and (spot := loops.spot_for_moves(line.source, line.node, [name])):
            for to in destinations.at(line.source, spot.statement)[:2]:
                moved = f"[v.{to.move} for v in {name}]"
                if isinstance(value, dict):
                    moved = f"{{k: v.{to.move} for k, v in {name}.items()}}"
                change = spot.insert(f"{name} = {moved}")
                offers += _offer("move every tensor of the batch", change, to)
    return offers
