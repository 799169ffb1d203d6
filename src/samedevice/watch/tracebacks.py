"""Tracebacks as they would read without samedevice."""

from types import TracebackType

from torch.overrides import handle_torch_function

from samedevice.watch.stack import OWN_FOLDER


def without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        if not code.co_filename.startswith(OWN_FOLDER):
            kept.append(traceback)
        elif kept and kept[-1].tb_frame.f_code is handle_torch_function.__code__:
            del kept[-2:]  # the hand-over to our mode, and the function that comes up again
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
