"""Deferred handling of SIGINT and SIGTERM, so that a run stops between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NoReturn


def raise_for_signal(signal_number: int) -> NoReturn:
    """Raise the exception that corresponds to the default action of the signal `signal_number`."""
    raise KeyboardInterrupt if signal_number == signal.SIGINT else SystemExit(128 + signal_number)


class SignalHandler:
    def __init__(self) -> None:
        self.signal_number = 0
        """The number of the last signal received, or 0."""
        self._is_immediate = False

    @contextmanager
    def install(self) -> Iterator[None]:
        """Install the signal handlers within the context, in the main thread only. Ignored signals remain ignored."""
        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM):
                handler = signal.getsignal(number)
                if threading.current_thread() is threading.main_thread() and handler not in (None, signal.SIG_IGN):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, self._handle_signal)
            yield

    @contextmanager
    def raise_immediately(self) -> Iterator[None]:
        """Raise on a signal immediately within the context. Use it for long operations that change no state."""
        self._is_immediate = True
        try:
            if self.signal_number:
                raise_for_signal(self.signal_number)
            yield
        finally:
            self._is_immediate = False

    def _handle_signal(self, signal_number: int, _: Any) -> None:
        """Record `signal_number`. A second SIGINT raises immediately; a second SIGTERM is only recorded."""
        is_second_sigint, self.signal_number = self.signal_number == signal_number == signal.SIGINT, signal_number
        if self._is_immediate or is_second_sigint:
            self._is_immediate = False
            raise_for_signal(signal_number)
