"""The signals that ask a process to end."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def termination_signals() -> list[signal.Signals]:
    """SIGTERM, SIGHUP unless ``nohup`` has it ignored, and what else a scheduler sends and would end the process."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    names = ("SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGXCPU", "SIGBREAK")  # no system has them all
    others = [getattr(signal, name) for name in names if hasattr(signal, name)]
    fatal = [number for number in others if signal.getsignal(number) == signal.SIG_DFL]
    return [signal.SIGTERM, *([signal.SIGHUP] if hangs_up else []), *fatal]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Handle these signals within the block. Only the main thread may set handlers, so elsewhere this does nothing."""
    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers} if in_main_thread else {}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


def exit_on_termination() -> AbstractContextManager[None]:
    """Make the termination signals unwind the stack, as Ctrl-C does."""
    return handling(termination_signals(), lambda number, frame: sys.exit(128 + number))
