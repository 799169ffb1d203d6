"""TorchScript and `torch.export` work below Python, where every tensor is on the CPU."""

from typing import Any

import torch
from torch import Tensor

from samedevice.compat import seams
from samedevice.compat.modes import suspended
from samedevice.compat.scripting import is_tracing, python_source_of
from samedevice.objects.walk import is_a, walk
from samedevice.virtual.machine import Machine, is_gpu
from samedevice.virtual.scripted import keep_source, run_as_script
from samedevice.virtual.tags import seen, tag_results
from samedevice.watch.calls import tensors_in
from samedevice.watch.history import HOST, UNSURE


def simulate_compilers(machine: Machine) -> None:
    watch = machine.watch

    def run_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not watch.is_on or is_tracing():
            return original(script, *args, **kwargs)
        if source := python_source_of(script):
            return run_as_script(source, *args, **kwargs)
        watch.handler.unchecked("the inside of TorchScript modules that were loaded or traced")
        histories = [seen(tensor) for tensor in tensors_in((*args, *kwargs.values()))]
        with suspended(watch):
            result = original(script, *args, **kwargs)
        if any(history.place is not HOST for history in histories):
            leader = max(histories, key=lambda history: is_gpu(history.place))
            for tensor in (node.value for node in walk(result) if is_a(node.value, Tensor)):
                # Lengths and the like may be on the host.
                place = leader.place if tensor.is_floating_point() else UNSURE
                tag_results(tensor, place, histories, "TorchScript")
        return result

    def export(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not watch.is_on:
            return original(module, *args, **kwargs)
        watch.handler.unchecked("torch.export (the graph was traced on the CPU)")
        with suspended(watch):  # a fake tensor on "cuda" would abort the process
            return original(module, *args, **kwargs)

    def load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if map_location is not None and torch.device(map_location).type == "cuda":
            return original(file, "cpu", *args, **kwargs).to(map_location)
        module = original(file, map_location, *args, **kwargs)
        if map_location is None:  # C++ saves a virtual GPU's module as the CPU's
            tag_results([*module.parameters(), *module.buffers()], UNSURE, [], "load")
        return module

    def create_module(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        scripted = original(module, *args, **kwargs)
        if not kwargs.get("is_tracing"):
            keep_source(module, scripted)
        return scripted

    # Not `torch.jit.script` itself, which looks up names in the frame of its caller.
    for seam in seams.CREATE_SCRIPT_MODULE:
        watch.patches.wrap(*seam, create_module)
    if hasattr(torch.jit, "load"):
        watch.patches.wrap(torch.jit, "load", load)
    watch.patches.wrap(torch.export, "export", export)
    for seam in (seams.SCRIPT_FUNCTION_CALL, seams.SCRIPT_METHOD_CALL):
        watch.patches.wrap(*seam, run_script)
