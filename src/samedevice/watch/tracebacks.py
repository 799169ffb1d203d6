"""Tracebacks as they would read without samedevice."""

from types import TracebackType

from torch.overrides import handle_torch_function

from samedevice.watch.stack import OWN_FOLDER

_HAND_OVER = handle_torch_function.__code__


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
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
