"""
Stop a run on a signal, also when its env hangs.

1. The signal is noted, and the run stops by itself at a good moment.
2. If it has not after ``PATIENCE_SECONDS``, it is interrupted wherever it is, by an exception.
3. Compiled code never sees that exception, and a retry loop may swallow it. After as long again, a second thread saves
   the model and ends the process.
"""

import math
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from sb3_softrl.experiments.termination import handling, termination_signals

PATIENCE_SECONDS = 3.5


class StopRequest:
    """
    Ctrl-C or a termination signal. A second Ctrl-C interrupts at once, and a third even while ``shielded``.

    :param interruption: Makes the exception with which to interrupt the run.
    :param is_busy: Whether the run is doing something that is worth waiting for.
    :param save: Saves what can be saved of a run that can't be interrupted.
    """

    def __init__(
        self, interruption: Callable[[], BaseException], is_busy: Callable[[], bool], save: Callable[[], object]
    ) -> None:
        #: The first signal, or 0.
        self.number = 0
        self.shielded = False
        self._interruption, self._is_busy, self._save = interruption, is_busy, save
        self._time, self._ctrl_cs, self._overdue = math.inf, 0, False
        self._over = threading.Event()

    @property
    def age(self) -> float:
        """Seconds since the first signal; negative without one."""
        return time.monotonic() - self._time

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread gets signals, so elsewhere this does nothing."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                # Python writes each signal's number here, even while the main thread can't run the handler.
                reader, writer = map(stack.enter_context, socket.socketpair())
                writer.setblocking(False)
                watchdog = threading.Thread(target=self._watch, args=(reader,), daemon=True)
                watchdog.start()
                handlers = stack.enter_context(ExitStack())
                handlers.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer.fileno()))
                handlers.enter_context(handling([signal.SIGINT, *termination_signals()], self._on_signal))
                if hasattr(os, "register_at_fork"):  # the signals of a process that the env forks are not the run's
                    os.register_at_fork(after_in_child=handlers.close)
                stack.callback(watchdog.join)
                stack.callback(writer.send, b"\0")
                stack.callback(self._over.set)
            yield

    def _note(self, number: int) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()

    def _on_signal(self, number: int, frame: Any) -> None:
        self._note(number)
        self._ctrl_cs += number == signal.SIGINT
        insists = number == signal.SIGINT and self._ctrl_cs > (2 if self.shielded else 1)
        if (self._overdue or insists) and not self._over.is_set():
            self._overdue = False
            raise self._interruption()

    def _watch(self, signals: socket.socket) -> None:
        while number := signals.recv(1)[0]:
            if signal.getsignal(number) == self._on_signal:
                self._note(number)
                break
        if not self._outlasts_patience():
            return
        self._overdue = True
        if hasattr(signal, "pthread_kill"):  # only a signal to the main thread itself wakes it from a system call
            signal.pthread_kill(threading.main_thread().ident or 0, number)
        else:
            signal.raise_signal(number)
        if self._outlasts_patience():
            self._save()
            if not (number == signal.SIGINT and hasattr(sys, "ps1")):  # a notebook has more to lose than this run
                os._exit(128 + number)

    def _outlasts_patience(self) -> bool:
        since = time.monotonic()
        while not self._over.wait(0.02):
            if self._is_busy():
                since = time.monotonic()
            elif time.monotonic() - since > PATIENCE_SECONDS:
                return True
        return False
