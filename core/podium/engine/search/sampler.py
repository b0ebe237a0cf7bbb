"""Proposes the hyperparameters of a model's next trial, once its portfolio is exhausted."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import override

import numpy as np

from podium.models import Knob, Model, Settings
from podium.samplers import Sampler

ORDERED_KNOB_COUNT = 4
"""The most important knobs, each of which is changed alone before TPE changes all of them together."""
TRIALS_PER_COST_STEP = 8
"""After each this many trials, a knob in `Model.scale_factors` may take its next more expensive value."""


class TPESampler(Sampler):
    """Changes the most important knobs one at a time, and then samples from Optuna's TPE."""

    @override
    def sample_settings(
        self, model: Model, tried: Sequence[Settings], losses: Sequence[float], fixed: Settings
    ) -> Settings | None:
        best = tried[int(np.argmin(np.nan_to_num(losses, nan=np.inf)))]
        seen = [{**model.defaults, **settings} for settings in tried]
        center = {**model.defaults, **best}
        knobs = [_limit_cost(knob, model, seen) for knob in model.knobs if knob.name not in fixed]

        def generate_changes() -> Iterator[Settings]:
            yield from _generate_single_changes(knobs[:ORDERED_KNOB_COUNT], center, seen)
            # A new seed makes every proposal distinct, and decorrelates it from the blend's members.
            seed = {"seed": len(tried)} if model.is_random and "seed" not in fixed else {}
            yield _sample_tpe(knobs, seen, losses) | seed
            for values in product(*(knob.values for knob in knobs)):
                yield {knob.name: value for knob, value in zip(knobs, values, strict=True)}

        return next(
            ({**best, **change} for change in generate_changes() if {**center, **change} not in seen), None
        )


def _limit_cost(knob: Knob, model: Model, seen: Sequence[Settings]) -> Knob:
    """Return `knob` without the values that cost much more than the first trial's, early in the search."""
    if (factor := model.scale_factors.get(knob.name)) is None:
        return knob
    by_cost = Knob(knob.name, sorted(knob.values, reverse=factor < 1))
    stop = _find_index(by_cost, seen[0]) + 2 + len(seen) // TRIALS_PER_COST_STEP
    return Knob(knob.name, by_cost.values[:stop])


def _generate_single_changes(
    knobs: Sequence[Knob], center: Settings, seen: Sequence[Settings]
) -> Iterator[Settings]:
    """Yield a neighboring value of each knob that no pair of trials has yet varied alone."""
    for knob in knobs:
        others = [{name: value for name, value in settings.items() if name != knob.name} for settings in seen]
        if all(others.count(settings) == 1 for settings in others):
            center_index = _find_index(knob, center)
            for index in (center_index + 1, center_index - 1):
                if 0 <= index < len(knob.values):
                    yield {knob.name: knob.values[index]}


def _sample_tpe(
    knobs: Sequence[Knob], seen: Sequence[Settings], losses: Sequence[float]
) -> dict[str, object]:
    """Return TPE's value for each knob. It searches the values' indexes, since neighbors are similar."""
    import optuna

    distributions: dict[str, optuna.distributions.BaseDistribution] = {
        knob.name: optuna.distributions.IntDistribution(0, len(knob.values) - 1) for knob in knobs
    }
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        # The study is rebuilt from the history, so a resumed run proposes the same settings.
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(n_startup_trials=0, seed=len(seen)))
    finally:
        optuna.logging.set_verbosity(verbosity)
    study.add_trials(
        optuna.trial.create_trial(
            params={knob.name: _find_index(knob, settings) for knob in knobs},
            distributions=distributions,
            value=loss,
        )
        for settings, loss in zip(seen, losses, strict=True)
        if math.isfinite(loss)
    )
    indexes = study.ask(distributions).params
    return {knob.name: knob.values[indexes[knob.name]] for knob in knobs}


def _find_index(knob: Knob, settings: Settings) -> int:
    """Return the index of the value of `knob` that is nearest to its value in `settings`."""
    values = list(knob.values)
    value = settings.get(knob.name, knob.default)
    if value in values:
        return values.index(value)
    if isinstance(value, int | float) and all(isinstance(other, int | float) for other in values):
        return int(np.abs(np.array(values) - value).argmin())
    return len(values) // 2
