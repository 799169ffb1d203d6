"""Tracebacks as they would read without samedevice."""

import dis
import os
from types import TracebackType

from torch.overrides import handle_torch_function

from samedevice.watch.stack import OWN_FOLDER

_HAND_OVER = handle_torch_function.__code__
# We refuse with `raise`, and torch refuses in a call. Nothing is meant to fail in these.
_SLIPS = ("LOAD_", "UNPACK_", "IMPORT_", "BINARY_SUBSCR")
# These packages index and unpack the user's own objects.
_LIBRARY = tuple(f"{OWN_FOLDER}{name}{os.sep}" for name in ("data", "objects"))


def is_our_bug(traceback: TracebackType | None) -> bool:
    """Whether the error is a slip in our code, and no refusal that passes through it."""
    if traceback is None:
        return False
    while traceback.tb_next is not None:
        traceback = traceback.tb_next
    code = traceback.tb_frame.f_code
    if not code.co_filename.startswith(OWN_FOLDER) or code.co_filename.startswith(_LIBRARY):
        return False
    return dis.opname[code.co_code[traceback.tb_lasti]].startswith(_SLIPS)


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    if is_our_bug(traceback):
        return traceback
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if [entry.tb_frame.f_code for entry in kept[-2:]] == [code, _HAND_OVER]:
            del kept[-2:]  # the function handed itself to our mode, and here it runs for real
        if not code.co_filename.startswith(OWN_FOLDER) and code.co_name != "redispatch_function":
            kept.append(traceback)
        traceback = traceback.tb_next
    result = None
    for entry in reversed(kept):
        result = TracebackType(result, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return result


def strip_chain(error: BaseException) -> None:
    """Take our frames out of an exception and of those that it was raised from."""
    pending: list[BaseException | None] = [error]
    seen = set()
    while pending:
        if (current := pending.pop()) is not None and id(current) not in seen:
            seen.add(id(current))
            current.__traceback__ = without_our_frames(current.__traceback__)
            pending += [current.__cause__, current.__context__]
