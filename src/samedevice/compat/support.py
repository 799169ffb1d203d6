"""Turns the lack of something that we rely on in torch into a clear error. Imports no torch."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

TESTED = "2.9 to 2.16"


class UnsupportedTorchError(ImportError):
    """The installed torch cannot run samedevice."""


@contextmanager
def relying_on_torch() -> Iterator[None]:
    """Surrounds our own imports and patches, where no code of the program runs."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        if not (lack := _missing_name(error)):
            raise
        version = getattr(sys.modules.get("torch"), "__version__", None)
        problem = f"torch {version} lacks `{lack}`" if version else f"torch is missing ({error})"
        raise UnsupportedTorchError(
            f"{problem}, which samedevice relies on; install a torch from {TESTED}, or a newer"
            " samedevice"
        ) from error


def _missing_name(error: AttributeError | ImportError) -> str | None:
    if isinstance(error, ImportError):
        home, name = error.name or "", getattr(error, "name_from", None)
    elif isinstance(error.obj, type):
        home, name = f"{error.obj.__module__}.{error.obj.__name__}", error.name
    else:
        home, name = getattr(error.obj, "__name__", ""), error.name
    if home.partition(".")[0] != "torch":
        return None
    return f"{home}.{name}" if name else home
