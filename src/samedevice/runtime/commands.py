"""Reaches the Pythons that a program starts with `subprocess`, as launchers of ranks do."""

import base64
import inspect
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from samedevice.compat.patches import Patches
from samedevice.runtime import ranks

_STARTUP = str(Path(__file__).with_name("startup"))
_SETTINGS, _PREFIX = "SAMEDEVICE_SETTINGS", "SAMEDEVICE_PREFIX"
_POPEN = inspect.signature(subprocess.Popen.__init__)


def follow_commands(patches: Patches, settings: Callable[[], object]) -> None:
    """Give each command the `settings()` of that moment, for `inherited_settings` to read."""

    def start(original: Any, process: subprocess.Popen[Any], /, *args: Any, **kwargs: Any) -> None:
        call = _POPEN.bind(process, *args, **kwargs)
        given: Mapping[Any, Any] | None = call.arguments.get("env")
        variables = {
            os.fsdecode(name): os.fsdecode(value)
            for name, value in (os.environ if given is None else given).items()
        }
        if _SETTINGS in variables:  # an inner block has been here
            original(process, *args, **kwargs)
            return
        call.arguments["env"] = variables | {
            "PYTHONPATH": os.pathsep.join(filter(None, (_STARTUP, variables.get("PYTHONPATH")))),
            _SETTINGS: base64.b64encode(pickle.dumps(settings())).decode(),
            _PREFIX: sys.prefix,
        }
        original(*call.args, **call.kwargs)
        if _rank_in(os.environ) not in (None, _rank_in(variables)) and _rank_in(variables):
            ranks.launched.append(process)

    patches.wrap(subprocess.Popen, "__init__", start)


def _rank_in(variables: Mapping[str, str]) -> str | None:
    return variables.get("RANK") or variables.get("LOCAL_RANK")


def inherited_settings() -> Any:
    """Also leaves the environment as the program had meant it to be."""
    os.environ.pop(_PREFIX, None)
    paths = [
        path for path in os.environ.pop("PYTHONPATH", "").split(os.pathsep) if path != _STARTUP
    ]
    if any(paths):
        os.environ["PYTHONPATH"] = os.pathsep.join(paths)
    return pickle.loads(base64.b64decode(os.environ.pop(_SETTINGS)))
