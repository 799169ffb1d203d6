"""Compilers work below Python, where every tensor is on the CPU. So compiled code runs eagerly."""

from contextlib import ExitStack
from typing import Any

import torch

from samedevice.compat import seams
from samedevice.compat.modes import suspended
from samedevice.compat.tensors import python_source_of
from samedevice.virtual.machine import Machine
from samedevice.virtual.operators import Judge
from samedevice.virtual.tags import seen
from samedevice.watch.calls import tensors_in


def simulate_compilers(machine: Machine) -> None:
    watch, stances = machine.watch, ExitStack()

    def compile_nothing(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch.handler.unchecked("torch.compile (the code ran eagerly)")
        stances.enter_context(torch.compiler.set_stance("force_eager"))
        return original(*args, **kwargs)

    def run_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not watch.is_on or torch.jit.is_tracing():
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

    watch.patches.on_undo(stances.close)
    watch.patches.wrap(torch, "compile", compile_nothing)
    watch.patches.wrap(torch.export, "export", export)
    for seam in (seams.SCRIPT_FUNCTION_CALL, seams.SCRIPT_METHOD_CALL):
        watch.patches.wrap(*seam, run_script)
