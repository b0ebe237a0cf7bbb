"""The interface of hyperparameter samplers."""

from collections.abc import Sequence
from typing import Protocol

from podium.models import Model, Settings


class Sampler(Protocol):
    """A hyperparameter search strategy. Register it with `podium_samplers`, and select it with `sampler`.

    It must be a pure function of its arguments: a proposal may be requested and never run, and a resumed
    run starts with a new sampler.
    """

    def sample_settings(
        self, model: Model, tried: Sequence[Settings], losses: Sequence[float], fixed: Settings
    ) -> Settings | None:
        """Return untried settings, or None if the search space is exhausted.

        Args:
            model: Supplies the search space (`knobs`) and the defaults.
            tried: The settings of each of the model's T trials, without the defaults.
            losses: The T losses, relative to that of the run's first trial; lower is better. A trial that is
                running or has failed has infinity, but at least one loss is finite.
            fixed: The settings that the task gives. They override the result.
        """
