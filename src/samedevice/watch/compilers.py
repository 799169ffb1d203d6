"""Compiled code is beyond the watch, and a fault ends its tracing. So it runs eagerly."""

from contextlib import ExitStack
from typing import Any

import torch

from samedevice.compat.scripting import dynamo_is_loaded
from samedevice.watch.mode import Watch


def run_compiled_code_eagerly(watch: Watch) -> None:
    stance, is_set = ExitStack(), False

    def set_stance() -> None:
        nonlocal is_set
        if not is_set:
            is_set = True
            stance.enter_context(torch.compiler.set_stance("force_eager"))

    def compile_nothing(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        watch.handler.unchecked("torch.compile (the code ran eagerly)")
        set_stance()
        return original(*args, **kwargs)

    watch.patches.on_undo(stance.close)
    watch.patches.wrap(torch, "compile", compile_nothing)
    if dynamo_is_loaded():  # else nothing is compiled yet, and loading it takes seconds
        set_stance()
