"""Reports a run's progress: log lines, and a live bar on a terminal."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from podium.engine.search.leaderboard import Leaderboard, TrialRecord

logger = logging.getLogger("podium")

TUNING_SCORE_LEGEND = (
    "Tuning scores guide the search, so they are optimistic. The validation score at the end uses other rows."
)


@dataclass
class Progress:
    """The console output and phase timings of one run.

    Attributes:
        clock: Returns the current time in seconds.
        start_time: The reading of `clock` at which the budget began.
        budget: The run's budget in seconds.
        console: Receives the lines.
        live: Displays the bar, if the console is interactive.
        timings: The seconds of each finished phase, by name.
        has_printed_legend: Whether `TUNING_SCORE_LEGEND` has been printed.
    """

    clock: Callable[[], float]
    start_time: float
    budget: float
    console: Console
    live: Live | None = None
    timings: dict[str, float] = field(default_factory=dict)
    has_printed_legend: bool = False

    @property
    def elapsed_seconds(self) -> float:
        """The time since `start_time`."""
        return self.clock() - self.start_time

    def end_phase(self, name: str) -> None:
        """Record the time since the end of the previous phase under `name`."""
        self.timings[name] = self.elapsed_seconds - sum(self.timings.values())

    def print_message(self, message: str) -> None:
        """Print `message` after the elapsed time."""
        self.console.print(Text(f"{self.elapsed_seconds:6.1f}s  {message}"), soft_wrap=True)

    def log_error(self, subject: str, error: BaseException) -> str:
        """Log `error` as a warning about `subject` (traceback at level DEBUG), and return its summary."""
        summary = f"{type(error).__name__}: {str(error).strip()[:300]}"
        logger.warning("%s: %s", subject, summary)
        logger.debug("Traceback of the previous warning:", exc_info=error)
        return summary

    def print_trial(self, record: TrialRecord, leaderboard: Leaderboard) -> None:
        """Print the status of `record`, or if it is done, its score and that of `leaderboard`'s ensemble."""
        prefix = f"{record.name:<18} {record.stage.name:<10} {record.fold_seconds:5.1f}s a fold  "
        if self.console.quiet or record.status != "done" or leaderboard.ensemble_predictions is None:
            self.print_message(prefix + record.status)
        else:
            score = leaderboard.compute_score(record.predictions)
            ensemble_score = leaderboard.compute_score(leaderboard.ensemble_predictions)
            if not self.has_printed_legend:
                self.print_message(TUNING_SCORE_LEGEND)
                self.has_printed_legend = True
            metric_name = leaderboard.examples.metric.name
            self.print_message(
                f"{prefix}tuning {metric_name}: trial {score:.5g}, ensemble {ensemble_score:.5g}"
            )

    def update_bar(self, running_labels: list[str]) -> None:
        """Redraw the bar, with the `running_labels` of the current jobs."""
        if self.live:
            row = Table.grid(padding=(0, 2))
            row.add_row(
                ProgressBar(self.budget, self.elapsed_seconds, width=24),
                f"{self.elapsed_seconds:.0f}/{self.budget:.0f}s",
                Text(", ".join(running_labels), no_wrap=True),
            )
            self.live.update(row, refresh=True)


@contextmanager
def open_progress(
    clock: Callable[[], float], start_time: float, budget: float, *, quiet: bool
) -> Iterator[Progress]:
    """Report progress on standard error.

    Args:
        clock: Returns the current time in seconds.
        start_time: The reading of `clock` at which the budget began.
        budget: The run's budget in seconds.
        quiet: Whether to print nothing. Warnings are still logged.
    """
    console = Console(stderr=True, quiet=quiet)
    if quiet or not (console.is_terminal or console.is_jupyter):
        yield Progress(clock, start_time, budget, console)
        return
    with Live(console=console, transient=True, auto_refresh=False) as live:
        yield Progress(clock, start_time, budget, console, live)


@contextmanager
def drop_repeated_warnings() -> Iterator[None]:
    """Log each distinct warning once in this context, since several stages of a run parse the same rows."""
    messages: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        is_repeated = (message := record.getMessage()) in messages
        messages.add(message)
        return not is_repeated

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)
