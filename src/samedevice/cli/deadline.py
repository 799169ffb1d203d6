"""Stops the program when its time is up, however it resists."""

import _thread
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PATIENCE = 10  # seconds

# Not SIGINT or SIGALRM, which programs and trainers take for themselves.
_SIGNAL: int = getattr(signal, "SIGVTALRM", None) or getattr(signal, "SIGBREAK", signal.SIGINT)


class TimeIsUp(SystemExit):
    """Runs `finally` blocks, passes `except Exception`, and prints no traceback."""


class Deadline:
    """`give_up` is called in another thread if the program goes on for `PATIENCE` seconds more."""

    def __init__(self, seconds: float | None, give_up: Callable[[], object]) -> None:
        self.has_passed = False
        self._seconds, self._give_up = seconds, give_up
        self._ended = threading.Event()
        self._process = os.getpid()

    @contextmanager
    def enforced(self) -> Iterator[None]:
        if self._seconds is None:
            yield
            return
        # The handler stays, since a signal may still be on its way when the program ends.
        signal.signal(_SIGNAL, self._stop)
        threading.Thread(target=self._wait, name="samedevice deadline", daemon=True).start()
        try:
            yield
        except TimeIsUp:
            pass
        finally:
            self._ended.set()

    def _stop(self, *_: object) -> None:
        if not self._ended.is_set() and os.getpid() == self._process:
            raise TimeIsUp(1)

    def _wait(self) -> None:
        if self._ended.wait(self._seconds):
            return
        self.has_passed = True
        for _ in range(PATIENCE):  # again and again, since a bare `except:` swallows it
            _interrupt_main_thread()
            if self._ended.wait(1):
                return
            for child in multiprocessing.active_children():
                child.terminate()
        self._give_up()


def _interrupt_main_thread() -> None:
    main = threading.main_thread().ident
    if hasattr(signal, "pthread_kill") and main is not None:
        signal.pthread_kill(main, _SIGNAL)  # this also ends a sleep or a wait
    else:
        _thread.interrupt_main(signal.Signals(_SIGNAL))
