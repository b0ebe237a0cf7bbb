"""Run events, and the interface of the listeners that receive them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from podium.errors import InputError
from podium.registry import Registry
from podium.results import Result
from podium.task import Task

log = logging.getLogger("podium")


@dataclass(frozen=True)
class RunStart:
    """A run is about to read its data.

    Attributes:
        task: The validated task.
        output_directory: The run directory.
        seed: The run's seed.
        budget: The time budget, in seconds.
    """

    task: Task
    output_directory: Path
    seed: int
    budget: float


@dataclass(frozen=True)
class TrialEnd:
    """A trial of the search has finished, has been pruned or has failed.

    Attributes:
        name: The trial's name, such as "lightgbm-1".
        model: The registered name of its model.
        settings: Its hyperparameters, without the model's defaults.
        status: "done", "dropped" or "failed".
        score: For "done", the metric on the tuning rows. It guides the search, so it is optimistic.
        seconds: The training time of its finished folds.
    """

    name: str
    model: str
    settings: dict[str, Any]
    status: str
    score: float | None
    seconds: float


class Listener:
    """Observes a run. Register it with `podium_listeners`, and enable it with the task key `listeners`.

    Its methods run in the main process, and their time counts towards the budget. An exception from
    `on_run_start` stops the run. One from any other method is logged, so that no training is lost.
    """

    def on_run_start(self, event: RunStart) -> None:
        """Handle `event`, which precedes all others."""

    def on_trial_end(self, event: TrialEnd) -> None:
        """Handle `event`. A replay runs no search, so it has none."""

    def on_run_end(self, result: Result) -> None:
        """Handle the `result` of a run whose outputs are all in `result.folder`."""

    def on_run_error(self, error: BaseException) -> None:
        """Handle the `error` that stops the run."""


@dataclass
class EventDispatcher:
    """Sends a run's events to its listeners.

    Attributes:
        listeners: The started listeners, by a description for messages.
    """

    listeners: dict[str, Listener] = field(default_factory=dict)

    def end_trial(self, event: TrialEnd) -> None:
        """Send `event` to each listener."""
        self._notify_listeners(
            f"the end of trial {event.name}", lambda listener: listener.on_trial_end(event)
        )

    def end_run(self, result: Result) -> Result:
        """Send `result` to each listener, and return it."""
        self._notify_listeners("the end of the run", lambda listener: listener.on_run_end(result))
        return result

    def fail_run(self, error: BaseException) -> None:
        """Send `error` to each listener."""
        self._notify_listeners("the run's error", lambda listener: listener.on_run_error(error))

    def _notify_listeners(self, event_description: str, notify: Callable[[Listener], None]) -> None:
        for subject, listener in self.listeners.items():
            try:
                notify(listener)
            except Exception as error:
                log.warning("%s raised %r on %s. The run continues.", subject, error, event_description)


@contextmanager
def open_events(start: RunStart, registry: Registry) -> Iterator[EventDispatcher]:
    """Start the task's listeners, and report any exception from the block to them.

    Args:
        start: The first event.
        registry: Supplies the listeners.

    Raises:
        InputError: A listener is not registered, or fails to start.
    """
    dispatcher = EventDispatcher()
    try:
        for name in dict.fromkeys(start.task.listeners):
            listener = registry.get("listeners", name)
            subject = registry.describe("listeners", name)
            try:
                listener.on_run_start(start)
            except Exception as error:
                cause = str(error) if isinstance(error, InputError) else f"{error!r}."
                raise InputError(
                    f"{subject} cannot start: {cause} To run without it, remove it from `listeners`."
                ) from error
            dispatcher.listeners[subject] = listener
        yield dispatcher
    except BaseException as error:
        dispatcher.fail_run(error)
        raise
