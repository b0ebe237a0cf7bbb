"""Runs the parsing of appended events at a lower priority than scoring."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from podium.preemption import PAUSE_FUNCTION

MAX_PAUSE_SECONDS = 0.015
"""The total pause of one append, so that a busy model still takes events."""
SWITCH_INTERVAL_SECONDS = 0.0001
"""A request passes through several threads before it is admitted, and each may wait this long."""
_DEFAULT_SWITCH_INTERVAL_SECONDS = sys.getswitchinterval()

type WaitFunction = Callable[[float], None]
"""Blocks while inference requests are in progress, for at most the given seconds."""


@contextmanager
def lower_priority(wait_for_scoring: WaitFunction) -> Iterator[None]:
    """Within a `with` block, call `wait_for_scoring` at each preemption point of this thread."""
    remaining_seconds = MAX_PAUSE_SECONDS

    def pause_thread() -> None:
        nonlocal remaining_seconds
        if remaining_seconds > 0:
            start_time = time.perf_counter()
            wait_for_scoring(remaining_seconds)
            remaining_seconds -= time.perf_counter() - start_time

    sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)
    try:
        with PAUSE_FUNCTION.set(pause_thread):
            pause_thread()
            yield
            pause_thread()
    finally:
        sys.setswitchinterval(_DEFAULT_SWITCH_INTERVAL_SECONDS)
