"""Poisson and Tweedie losses, which fit the ratio of a non-negative target to its baseline."""

from dataclasses import replace

import numpy as np

from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.expressions import Column, Expr, evaluate, maximum
from podium.models import Data, Settings, Trained
from podium_forecast.examples import ForecastExamples
from podium_forecast.features.columns import BASELINE, SCALE
from podium_forecast.models.conversion import ConvertedModel, FitFunction
from podium_models.losses import DEVIANCE_LOSSES
from podium_models.preprocessing.scaling import normalize_weights

DEFAULT_VARIANCE_POWER = 1.3
OFFSET = Column(BASELINE) / Column(SCALE)
EXPOSURE = maximum(OFFSET, 0) + 0.25
"""The denominator of the ratio, in units of the scale. It is positive even after a long run of zeros."""


def list_deviance_losses(examples: Examples) -> list[str]:
    """Return the deviance losses that suit `examples`, best first. They estimate the mean of counts."""
    assert isinstance(examples, ForecastExamples)
    loss = examples.metric.loss
    if not _is_applicable(examples):
        return []
    if loss in DEVIANCE_LOSSES:
        return [loss]
    return ["tweedie", "poisson"] if loss == "l2" and "intermittency" in examples.config.families else []


def _is_applicable(examples: Examples) -> bool:
    assert isinstance(examples, ForecastExamples)
    transforms = examples.config.target_transforms
    return all(x.power == 1 and not x.is_signed for x in transforms) and bool(examples.truth.any())


def check_deviance_loss(examples: Examples, loss: str) -> None:
    """Raise `InputError` if a target of `examples` is negative, always 0 or transformed."""
    if not _is_applicable(examples):
        raise InputError(
            f"loss = {loss!r} requires `power` = 1 and targets that are non-negative and not all 0. "
            'Choose "l2" or "huber".'
        )


def fit_deviance_model(
    fit: FitFunction,
    train: Data,
    valid: Data | None,
    settings: Settings,
    effort: Effort,
) -> Trained:
    """Train LightGBM with a logarithmic link.

    Args:
        fit: The `fit` method of the tabular LightGBM model.
        train: The training examples.
        valid: The examples for early stopping, if any.
        settings: LightGBM's settings, whose "loss" is "poisson" or "tweedie".
        effort: The deadline, threads and seed.

    Raises:
        InputError: If a target is negative, always 0 or transformed.
    """
    examples = train.examples
    loss = settings["loss"]
    check_deviance_loss(examples, loss)
    exposure = evaluate(EXPOSURE, examples.columns)
    ratio = np.maximum(examples.target + evaluate(OFFSET, examples.columns), 0) / exposure
    ratio_examples = replace(examples, target=ratio)
    is_metric = examples.metric.loss in DEVIANCE_LOSSES
    power = examples.metric.tweedie_power if is_metric else DEFAULT_VARIANCE_POWER
    power = settings.get("tweedie_variance_power", power) if loss == "tweedie" else 1

    def convert_data(data: Data, power: float) -> Data:
        """Weight the ratios so that an error costs its square, divided by the exposure to `power`."""
        row_exposure = exposure[data.rows]
        units = row_exposure * examples.columns[SCALE][data.rows]
        weight = normalize_weights(data) * row_exposure**2 / units**power
        return replace(data, y=ratio[data.rows], weight=weight / weight.mean(), examples=ratio_examples)

    parameters: Settings = {"tweedie_variance_power": power} if loss == "tweedie" else {}
    if not is_metric:
        parameters = {**parameters, "metric": "l1" if examples.metric.loss == "l1" else "l2"}
    valid = valid and convert_data(valid, power if is_metric else 0)
    # The full power gives the deviance's own weights, which neglect the large series of a squared error.
    train = convert_data(train, power if is_metric else power / 2)
    model = fit(train, valid, {**parameters, **settings}, effort)
    return ConvertedModel(model, _convert_ratio)


def _convert_ratio(ratio: Expr) -> Expr:
    return ratio * EXPOSURE - OFFSET
