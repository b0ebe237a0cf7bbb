"""What the search tells the user and the listeners, besides its progress."""

from collections.abc import Mapping

from podium.engine.search.leaderboard import Leaderboard, TrialRecord
from podium.events import EventDispatcher, TrialEnd
from podium.examples import Examples
from podium.models import Model
from podium.python_calls import SubmissionOnly
from podium.registry import Registry


def report_trial_end(record: TrialRecord, leaderboard: Leaderboard, events: EventDispatcher | None) -> None:
    """Send the outcome of `record`, a trial of `leaderboard`, to the listeners of `events`."""
    if events and events.listeners:
        score = leaderboard.compute_score(record.predictions) if record.status == "done" else None
        seconds = sum(result.seconds for result in record.results.values())
        trial = record.trial
        events.end_trial(
            TrialEnd(record.name, trial.model, dict(trial.settings), record.status, score, seconds)
        )


def list_serving_warnings(examples: Examples, models: Mapping[str, Model], registry: Registry) -> list[str]:
    """Return a warning for each operator or model that no bundle can load.

    Args:
        examples: Supplies the results of the operators that have run.
        models: The applicable models, by name.
        registry: The plugins of the run.
    """
    reasons = {
        registry.describe("operators", name): result.reason
        for name, result in examples.operator_results.items()
        if isinstance(result, SubmissionOnly)
    }
    for name, model in models.items():
        if reason := model.find_serving_obstacle(name, registry):
            reasons[registry.describe("models", name)] = reason
    return [
        f"{subject} cannot be served, because {reason}. If the ensemble uses it, the run gives a submission "
        "only, and no model/ directory."
        for subject, reason in reasons.items()
    ]
