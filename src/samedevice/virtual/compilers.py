"""TorchScript and `torch.export` work below Python, where every tensor is on the CPU."""

from typing import Any

import torch

from samedevice.compat import seams
from samedevice.compat.modes import suspended
from samedevice.compat.scripting import is_tracing, python_source_of
from samedevice.virtual.machine import Machine
from samedevice.virtual.operators import Judge
from samedevice.virtual.tags import seen
from samedevice.watch.calls import tensors_in


def simulate_compilers(machine: Machine) -> None:
    watch = machine.watch

    def run_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not watch.is_on or is_tracing():
            return original(script, *args, **kwargs)
        if source := python_source_of(script):
            return source(*args, **kwargs)
        watch.handler.unchecked("the inside of TorchScript modules")
        for tensor in tensors_in((*args, *kwargs.values())):
            seen(tensor)
        with suspended(watch), Judge(refuses=False):
            return original(script, *args, **kwargs)

    def export(original: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not watch.is_on:
            return original(module, *args, **kwargs)
        watch.handler.unchecked("torch.export (the graph was traced on the CPU)")
        with suspended(watch):  # a fake tensor on "cuda" would abort the process
            return original(module, *args, **kwargs)

    def load(original: Any, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        if map_location is None or torch.device(map_location).type != "cuda":
            return original(file, map_location, *args, **kwargs)
        return original(file, "cpu", *args, **kwargs).to(map_location)

    if hasattr(torch.jit, "load"):
        watch.patches.wrap(torch.jit, "load", load)
    watch.patches.wrap(torch.export, "export", export)
    for seam in (seams.SCRIPT_FUNCTION_CALL, seams.SCRIPT_METHOD_CALL):
        watch.patches.wrap(*seam, run_script)
