"""The signals that ask a process to end."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


def termination_signals() -> list[signal.Signals]:
    """SIGTERM, and a closed terminal's SIGHUP unless ``nohup`` has it ignored. Windows has no SIGHUP."""
    hangs_up = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGHUP] if hangs_up else [signal.SIGTERM]


@contextmanager
def exit_on_termination() -> Iterator[None]:
    """Make those signals unwind the stack as Ctrl-C does. Only the main thread can handle signals."""
    numbers = termination_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {each: signal.signal(each, lambda number, frame: sys.exit(128 + number)) for each in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
