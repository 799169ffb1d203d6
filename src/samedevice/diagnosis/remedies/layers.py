"""Edits that move a model, or move it in time."""

import ast
from collections.abc import Sequence

from samedevice.diagnosis.remedies.destinations import Destinations
from samedevice.diagnosis.remedies.offers import Offers, offer
from samedevice.findings.location import Location
from samedevice.fixes import classes, edits, statements
from samedevice.fixes.source import Source, called_name, find_node, names_read, root_name


def moved_when_built(lines: Sequence[Location], destinations: Destinations) -> Offers:
    """`lines` are the one that builds the layer, and then its callers."""
    offers: Offers = ()
    in_a_branch: Offers = ()
    for depth, line in enumerate(lines):
        if not (found := find_node(line)) or not isinstance(found[1], ast.Call):
            break
        source, call = found
        for to in destinations.at(source, call, for_a_layer=True):
            change = to.preparation + edits.append_call(source, call, to.move)
            is_a_guess = to.is_a_guess or depth > 0
            offers += offer(f"move it with `.{to.move}`", change, is_a_guess=is_a_guess)
        if not statements.is_returned(source, call):
            break
        if isinstance(source.parent(source.statement(call)), ast.If):
            # The caller can move whichever model another run chooses.
            in_a_branch, offers = in_a_branch + offers, ()
    return offers + in_a_branch


def built_once(origin: Location | None) -> Offers:
    found = find_node(origin)
    text = "build it once in `__init__` (it starts to train, and older checkpoints lack its keys)"
    return offer(text, classes.build_in_constructor(*found) if found else (), unsafe=True)


def moved_before(move: Location | None, copy: Location | None) -> Offers:
    """Hoist the model's move above the line that copies from it."""
    mover, copier = find_node(move), find_node(copy)
    if not mover or not copier or mover[0] is not copier[0] or not _moves_a_variable(*mover):
        return ()
    source, statement = mover[0], mover[0].statement(mover[1])
    change = statements.hoist(source, statements.with_its_guard(source, statement), copier[1])
    return offer("move the model before the copy is taken", change)


def moved_before_the_optimizer(move: Location | None) -> Offers:
    if not (found := find_node(move)) or not (model := _moves_a_variable(*found)):
        return ()
    source, statement = found[0], found[0].statement(found[1])
    guarded = statements.with_its_guard(source, statement)
    hoisted = statements.hoist_above_optimizer(source, guarded, model)
    reloaded = statements.reload_optimizer(source, statement, model)
    return (
        *offer("move the model before its optimizer is built", hoisted),
        *offer("load the state again, which moves it to its parameters", reloaded),
    )


def added_before_the_optimizer(layer: Location | None) -> Offers:
    if not (found := find_node(layer)):
        return ()
    source, statement = found[0], found[0].statement(found[1])
    model = root_name(statement.targets[0]) if isinstance(statement, ast.Assign) else None
    change = statements.hoist_above_optimizer(source, statement, model) if model else ()
    return offer("add it before the optimizer is built (it starts to train)", change, unsafe=True)


def _moves_a_variable(source: Source, move: ast.AST) -> str | None:
    """`model`, if the whole statement is `model.to(...)` or `model = model.to(...)`."""
    receiver, statement = edits.receiver_of(move, "to", "cuda"), source.statement(move)
    if receiver is None or getattr(statement, "value", None) is not move:
        return None
    name = ast.unparse(receiver)
    is_rebinding = isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == name
    return name if root_name(receiver) and (is_rebinding or type(statement) is ast.Expr) else None


def saved_in_place(move: Location | None) -> Offers:
    """For `torch.save(model.cpu().state_dict(), path)`."""
    if not (found := find_node(move)) or not isinstance(call := found[1], ast.Call):
        return ()
    source = found[0]
    reads_state = getattr(source.parent(call), "attr", None) == "state_dict"
    if not reads_state or all(called_name(outer) != "save" for outer in source.ancestors(call)):
        return ()
    text = "save without moving the model (the file then holds GPU tensors)"
    return offer(text, edits.replace_call(source, call, None), unsafe=True)


def moved_back(move: Location | None, destinations: Destinations) -> Offers:
    """After the line that needs the model on the host: this one, or the next that reads it."""
    if not (found := find_node(move)):
        return ()
    source, statement = found[0], found[0].statement(found[1])
    model = edits.receiver_of(found[1], "cpu", "to")
    if model is None or not (root := root_name(model)):
        return ()
    if getattr(statement, "value", None) is found[1]:
        block = source.block(statement)
        later = block[block.index(statement) + 1 :]
        readers = (line for line in later if any(name.id == root for name in names_read(line)))
        statement = next(readers, statement)
    # What an assignment keeps may be the model itself, which a later line needs on the host.
    is_done = (
        isinstance(statement, ast.Expr | ast.With)
        and getattr(statement, "value", None) is not found[1]
    )
    offers: Offers = ()
    for to in destinations.at(source, statement, for_a_layer=True) if is_done else ():
        change = statements.insert_after(source, statement, f"{source.text(model)}.{to.move}")
        text = f"move it back with `.{to.move}`"
        offers += offer(text, change and to.preparation + change, is_a_guess=to.is_a_guess)
    return offers


def kept_trainable(move: Location | None, is_parameter: bool) -> Offers:
    if not (found := find_node(move)) or not isinstance(call := found[1], ast.Call):
        return ()
    source = found[0]
    if not is_parameter:
        text = "call `.requires_grad_()` after the move (it starts to train)"
        return offer(text, edits.require_grad_last(source, call), unsafe=True)
    inside = edits.move_inside(source, call)
    in_constructor = getattr(source.function(call), "name", None) == "__init__"
    dropped = edits.replace_call(source, call, None) if in_constructor and inside else ()
    effect = "(it starts to train, and older checkpoints lack its key)"
    return (
        *offer(f"leave the move to the model's own `.to()` {effect}", dropped, unsafe=True),
        *offer(f"move it inside `nn.Parameter(...)` {effect}", inside, unsafe=True),
    )
