"""Cooperative preemption, by which a server scores requests ahead of the events that it is appending.

Threads share the interpreter lock, and scoring releases it at each kernel call. Without preemption points, a
request would therefore finish only after an append in progress.
"""

from collections.abc import Callable
from contextvars import ContextVar

PAUSE_FUNCTION: ContextVar[Callable[[], None] | None] = ContextVar("pause_function", default=None)
"""Set by a thread that has low priority, to the function that blocks while other threads have work."""


def allow_preemption() -> None:
    """Pause here if this thread has low priority and a request is being scored."""
    if pause := PAUSE_FUNCTION.get():
        pause()
