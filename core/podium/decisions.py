"""Records what a job decided from the clock, so that a replay decides the same."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain, repeat

type Decision = bool | int | float | None
type RecordedDecisions = Mapping[str, Sequence[tuple[Decision, int]]]
"""By name, the decisions in order, run-length encoded as (value, count)."""

EXHAUSTED_TICK_MICROSECONDS = 1000


class Clock:
    """The time in seconds since 1970, with a record of the job's clock readings and decisions.

    A replay repeats named decisions whatever the number of readings. Readings outside a decision are
    recorded too, for plugins that act on `Effort.now` or `Effort.expired` directly.

    Args:
        ticks: The `ticks` of a recorded job, to replay. None reads the system clock.
        decisions: The `decisions` of that job.

    Attributes:
        ticks: Microseconds from 1970 to the first reading, and from each reading to the next.
        decisions: The decisions so far.
    """

    def __init__(
        self, ticks: Sequence[int] | None = None, decisions: RecordedDecisions | None = None
    ) -> None:
        self.ticks: list[int] = []
        self.decisions: dict[str, list[tuple[Decision, int]]] = {}
        self._replayed_ticks = None if ticks is None else iter(ticks)
        self._replayed_decisions = {name: _decode_runs(runs) for name, runs in (decisions or {}).items()}
        self._last_microseconds = 0
        self._is_deciding = False

    def __call__(self) -> float:
        if self._replayed_ticks is not None:
            tick = next(self._replayed_ticks, EXHAUSTED_TICK_MICROSECONDS)
        elif self._is_deciding:
            # A replay skips this reading, so recording it would shift every later one.
            return time.time()
        else:
            tick = time.time_ns() // 1000 - self._last_microseconds
        self.ticks.append(tick)
        self._last_microseconds += tick
        return self._last_microseconds / 1e6

    def decide[T: Decision](self, name: str, compute: Callable[[], T]) -> T:
        """Return the next replayed decision called `name`, or else `compute()`, and record it."""
        value = next(self._replayed_decisions.get(name, iter(())), ...)
        if value is ...:
            self._is_deciding = True
            try:
                value = compute()
            finally:
                self._is_deciding = False
        runs = self.decisions.setdefault(name, [])
        repeat_count = runs.pop()[1] if runs and runs[-1][0] == value else 0
        runs.append((value, repeat_count + 1))
        return value  # type: ignore[return-value]


def _decode_runs(runs: Sequence[tuple[Decision, int]]) -> Iterator[Decision]:
    return chain.from_iterable(repeat(value, count) for value, count in runs)
