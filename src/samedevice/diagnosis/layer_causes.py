"""Causes of a registered parameter or buffer on the wrong device."""

from torch import nn

from samedevice.diagnosis.cause import Cause
from samedevice.diagnosis.lines import construction_line, own_line
from samedevice.diagnosis.owners import InLayer, tensors_of
from samedevice.diagnosis.scene import Scene
from samedevice.diagnosis.wording import brief
from samedevice.findings.catalogue import Rule
from samedevice.findings.location import Location
from samedevice.findings.records import Help
from samedevice.fixes import edits
from samedevice.objects.hidden import module_paths
from samedevice.watch.history import CPU, Event, history_of
from samedevice.watch.registry import Registry
from samedevice.watch.stack import in_forward


def layer_cause(owner: InLayer, scene: Scene, registry: Registry) -> Cause:
    """Why a layer is on the host while its input is not."""
    model, layer = owner.lineage[0], owner.lineage[-1]
    history, move = history_of(owner.tensor), registry.move_of(layer)
    # The largest part of the model that lies wholly on the host.
    part = next((m for m in owner.lineage if all(t.is_cpu for t in tensors_of(m))), layer)
    moves = [m for module in owner.lineage if (m := registry.move_of(module)) and m.device != CPU]
    if moves and move is None:
        part = next(
            module
            for module in owner.lineage
            if registry.move_of(module) is None and module is not model
        )
    name = f"`{scene.name_of(model)}{module_paths(model).get(id(part), '')}`"
    if move is not None and move.device == CPU:
        return _sent_to_host(name, move.event)
    birth = registry.birth_of(part)
    origin = construction_line(part, birth, part is model) if birth else None
    if birth and in_forward(birth.stack) and next(part.parameters(), None) is not None:
        return built_in_forward(part, origin)
    if history and (move is not None or origin is None):
        origin = own_line(history.placed)
    headline = f"{name} is on cpu, but its input is on the GPU"
    device = edits.device_in_scope(origin, []) if origin else None
    edit = edits.append_call(origin, f"to({device})") if origin and device and not move else None
    if moves and (line := own_line(moves[-1].event)):
        return Cause(
            Rule.LAYER_ADDED_AFTER_MOVE,
            origin,
            f"{'replaced' if move else 'added'} after the model moved at {brief(line)}",
            Help("move the model after this line, or move the new part too", edit),
            "new layers and tensors start on cpu",
            headline=headline,
        )
    advice = Help("move it with `.to(device)`", edit)
    return Cause(
        Rule.MODEL_NOT_MOVED, origin, "built here and never moved", advice, headline=headline
    )


def built_in_forward(layer: nn.Module, origin: Location | None) -> Cause:
    name = type(layer).__name__
    return Cause(
        Rule.LAYER_BUILT_IN_FORWARD,
        origin,
        "built while the model runs, after it has moved and its optimizer was made",
        Help("build it once in `__init__`, and keep it as an attribute"),
        f"a new, untrained {name}",
        headline=f"a {name} that `forward` builds is not part of the model",
        caveat=lambda: "the layer ran with fresh weights, which nothing trains",
    )


def _sent_to_host(name: str, move: Event) -> Cause:
    return Cause(
        Rule.MOVED_TO_CPU,
        own_line(move),
        "moved to cpu here, and not back",
        Help("move it back afterwards, or save `state_dict()`, which needs no move"),
        "unlike a tensor, a module moves in place",
        headline=f"{name} is on cpu, but its input is on the GPU",
    )
