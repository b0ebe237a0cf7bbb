"""The setting "box_cox": a global model's own Box-Cox power, so that one ensemble holds several.

The power applies to the ratio of the target to its baseline, which the graph computes from the baseline and
the scale. Near the baseline, the transformed target equals the scaled target.
"""

from dataclasses import replace
from functools import partial

from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.expressions import Column, Expr, evaluate, maximum
from podium.formulas import apply_box_cox, clip, invert_box_cox
from podium.models import Data, Settings, Trained
from podium_forecast.examples import MAX_SCALED_TARGET, ForecastExamples
from podium_forecast.features.columns import BASELINE, SCALE
from podium_forecast.models.conversion import ConvertedModel, FitFunction

MIN_RATIO = 1e-3


def get_task_power(examples: Examples) -> float | None:
    """Return the Box-Cox power that all targets share, or None if they differ or a target is negative."""
    assert isinstance(examples, ForecastExamples)
    first, *others = transforms = examples.config.target_transforms
    is_shared = all(box_cox.power == first.power for box_cox in others)
    return first.power if is_shared and not any(box_cox.is_signed for box_cox in transforms) else None


def list_other_powers(examples: Examples) -> list[float]:
    """Return the powers to try besides the task's, farthest first.

    A transform keeps the median but biases the mean, so a metric of squared errors gets none.
    """
    task_power = get_task_power(examples)
    if task_power is None or examples.metric.loss != "l1":
        return []
    return sorted({0.0, 0.5, 1.0} - {task_power}, key=lambda power: -abs(power - task_power))


def check_power(examples: Examples, settings: Settings) -> None:
    """Raise `InputError` if the setting "box_cox" of `settings` cannot apply to `examples`."""
    if "box_cox" in settings and get_task_power(examples) is None:
        raise InputError(f"box_cox = {settings['box_cox']} requires non-negative targets. Remove it.")


def fit_power_model(
    fit: FitFunction, train: Data, valid: Data | None, settings: Settings, effort: Effort
) -> Trained:
    """Train a model on the target at the Box-Cox power in the setting "box_cox", if there is one.

    Args:
        fit: Trains the model. It does not receive "box_cox".
        train: The training examples.
        valid: The examples for early stopping, if any.
        settings: The model's settings.
        effort: The deadline, threads and seed.
    """
    examples = train.examples
    task_power = get_task_power(examples)
    settings = dict(settings)
    power = settings.pop("box_cox", task_power)
    if task_power is None or power == task_power:
        return fit(train, valid, settings, effort)
    target = _convert_power(task_power, task_power, power, Column("y"))
    converted = replace(examples, target=evaluate(target, examples.columns | {"y": examples.target}))

    def convert_data(data: Data) -> Data:
        return replace(data, y=converted.target[data.rows], examples=converted)

    model = fit(convert_data(train), valid and convert_data(valid), settings, effort)
    return ConvertedModel(model, partial(_convert_power, task_power, power, task_power))


def _convert_power(task_power: float, source_power: float, target_power: float, values: Expr) -> Expr:
    """Convert scaled `values` between two powers. The baseline and the scale are at `task_power`."""
    # To first order, `unit` doubles a forecast. Adding `task_power` keeps it positive at a baseline of 0.
    unit = maximum(Column(BASELINE) * task_power + float(task_power < 1), 0) / Column(SCALE) + task_power
    ratio = clip(invert_box_cox(values / unit, source_power), MIN_RATIO, 1 / MIN_RATIO)
    return clip(unit * apply_box_cox(ratio, target_power), -MAX_SCALED_TARGET, MAX_SCALED_TARGET)
