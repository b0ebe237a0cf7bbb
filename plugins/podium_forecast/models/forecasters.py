"""The forecasting models: seasonal baselines, an autoregression, global trees and two networks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, override

import numpy as np
from pydantic import Field

from podium.arrays import Array
from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import DropoutRate, NonNegativeFloat, PositiveFloat, PositiveInt, SettingTypes
from podium_deep.settings import TRAINING_SETTING_TYPES
from podium_forecast.data.nan_statistics import fill_nan
from podium_forecast.examples import ForecastExamples
from podium_forecast.features.lags import SEASONAL_MEDIAN, SEASONAL_NAIVE
from podium_forecast.features.smoothing import POWERS, format_feature_name
from podium_forecast.models.autoregression import GatedRegression
from podium_forecast.models.deviance import check_deviance_loss, fit_deviance_model, list_deviance_losses
from podium_forecast.models.losses import (
    SMAPE,
    ForecastBoostingLoss,
    ForecastLoss,
    apply_label_weights,
    resolve_forecast_loss,
)
from podium_forecast.models.power import check_power, fit_power_model, list_other_powers
from podium_models.losses import DEVIANCE_LOSSES, resolve_loss
from podium_models.trees.lightgbm import LightGBM
from podium_models.trees.xgboost import XGBoost

BoxCoxPower = Annotated[float, Field(ge=0, le=1)]

SMALL_EXAMPLE_COUNT = 50_000
DEVIANCE_SETTINGS: dict[str, Any] = {
    "learning_rate": 0.07,
    "num_leaves": 47,
    "min_data_in_leaf": 150,
    "feature_fraction": 0.2,
}
"""Counts are noisy, so their leaves are larger."""


class ForecastModel(Model):
    """The base of models that apply only to forecasts.

    Attributes:
        family: The feature family that the model requires, if any.
    """

    family: str | None = None

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        if not isinstance(examples, ForecastExamples):
            return f"it requires kind = 'forecast', got {examples.task.kind!r}"
        if self.family and self.family not in examples.config.families:
            return f"it requires {self.family!r} in `features`, got {examples.config.families}"
        return None


@dataclass
class IdentityPredictor(Trained):
    """Predicts its only feature, or 0 (the baseline) where that is missing."""

    @override
    def predict(self, data: Data) -> Array:
        return fill_nan(data.x, 0)

    @override
    def export(self) -> Self:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model to `graph`, and return the name of its [N, 1] scores for the [N, 1] tensor `x`."""
        x = graph.cast(x, np.float64)
        return graph.op("Where", graph.op("IsNaN", x), 0.0, x)


class SeasonalNaive(ForecastModel):
    """Predicts the latest value at the same phase of the season."""

    family = "lags"
    feature = SEASONAL_NAIVE
    rank = 1
    setting_types: SettingTypes = {}

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=self.rank, finishes=True)]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return feature.name == self.feature and self.family in feature.tags

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        return IdentityPredictor()


class SeasonalMedian(SeasonalNaive):
    """Predicts the median of the values at the same phase of the season."""

    family = "profiles"
    feature = SEASONAL_MEDIAN
    rank = 0


class ExponentialSmoothing(ForecastModel):
    """Predicts the forecast of additive Holt-Winters models, at the Box-Cox power "box_cox"."""

    family = "smoothing"
    method = "ets"
    rank = 6
    is_random = False
    defaults: Settings = {"box_cox": 0.5}
    setting_types: SettingTypes = {"box_cox": BoxCoxPower}

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        if settings.get("box_cox", POWERS[0]) not in POWERS:
            raise InputError(f"box_cox = {settings['box_cox']} is not computed. Choose one of {POWERS}.")

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe({"box_cox": power}, self.rank, finishes=True) for power in POWERS]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        name = format_feature_name(self.method, settings.get("box_cox", self.defaults["box_cox"]))
        return feature.name == name and self.family in feature.tags

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        return IdentityPredictor()


class Theta(ExponentialSmoothing):
    """Predicts the forecast of the Theta method, at the Box-Cox power "box_cox"."""

    method = "theta"


class Autoregression(ForecastModel):
    """A robust linear model of the numeric features. The setting "ridge" is its L2 penalty."""

    defaults: Settings = {"ridge": 0.2}
    setting_types: SettingTypes = {"ridge": NonNegativeFloat, "loss": ForecastLoss}
    knobs = (Knob("ridge", [0.001, 0.01, 0.1, 0.5, 3.0]),)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        # Without the features that identify a date, a smaller penalty suffices.
        univariate = Recipe({"ridge": 0.02, "without": ["calendar", "others", "space"]}, 5.5, finishes=True)
        return [
            Recipe(rank=3),
            Recipe({"ridge": 1.5}, 30),
            *(_list_pooled_recipes(examples, {}) or [univariate]),
        ]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return not feature.levels

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        return GatedRegression.fit(train, settings["ridge"], resolve_forecast_loss(train.examples, settings))


def _list_pooled_recipes(examples: Examples, settings: Settings) -> list[Recipe]:
    """Return `settings` without the features that identify a series or a date, if smoothing is the baseline.

    Those are monthly and longer steps, where a series has few independent errors to memorize.
    """
    assert isinstance(examples, ForecastExamples)
    recipe = Recipe({**settings, "without": ["series", "space", "calendar"]}, 5.5)
    return [recipe] if examples.config.baseline == "smoothing" else []


def _consume_label_weights(train: Data, settings: Settings) -> tuple[Data, Settings]:
    """Apply the setting "label_weights" to `train`, and remove it from the booster's settings."""
    return apply_label_weights(train, settings), {k: v for k, v in settings.items() if k != "label_weights"}


class GlobalLightGBM(ForecastModel, LightGBM):
    """One LightGBM model for all series, targets and leads.

    Its "loss" may also be "smape", "poisson" or "tweedie".
    """

    stacks = False
    setting_types: SettingTypes = {
        "loss": ForecastBoostingLoss,
        "steady": bool,
        "box_cox": BoxCoxPower,
        "label_weights": NonNegativeFloat,
    }
    defaults: Settings = {
        **LightGBM.defaults,
        "feature_fraction": 0.3,
        "min_data_in_leaf": 50,
        "max_bin": 63,
        "learning_rate": 0.1,
        "alpha": 0.4,
    }

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        learning_rate, leaf_count = (0.08, 15) if len(examples) < SMALL_EXAMPLE_COUNT else (0.15, 63)
        metric_loss = resolve_forecast_loss(examples, {})
        # Huber's loss finds nearly the same median as the absolute one, in fewer and quicker rounds.
        base_settings = {
            "loss": "huber" if metric_loss == "l1" else metric_loss,
            "learning_rate": learning_rate,
            "num_leaves": leaf_count,
        }
        return [
            Recipe(base_settings, 5, 0.2),
            *_list_pooled_recipes(examples, base_settings | {"extra_trees": True}),
            *(
                Recipe(
                    base_settings | DEVIANCE_SETTINGS | {"loss": loss, "extra_trees": loss == "tweedie"},
                    rank,
                    0.2,
                )
                for loss, rank in zip(list_deviance_losses(examples), (4, 12), strict=False)
            ),
            *(
                Recipe(base_settings | {"box_cox": power, "loss": "huber", "seed": 1}, rank)
                for power, rank in zip(list_other_powers(examples), (16, 38), strict=False)
            ),
            Recipe(base_settings | {"extra_trees": True, "num_leaves": 2 * leaf_count + 1}, 14, 0.2),
            *[Recipe(base_settings | {"label_weights": 1}, 20)] * examples.metric.relative,
            Recipe(base_settings | {"loss": "huber" if metric_loss == "l2" else "l1"}, 35),
            Recipe(
                base_settings | {"loss": "l2", "learning_rate": learning_rate / 2, "recent_share": 0.6}, 45
            ),
        ]

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        check_power(examples, settings)
        settings = {name: value for name, value in settings.items() if name != "box_cox"}
        if settings.get("loss") in DEVIANCE_LOSSES:
            check_deviance_loss(examples, settings["loss"])
            # LightGBM's own check reads the scaled target, which has negative values.
            settings = {**settings, "loss": "l2"}
        super().check_settings(settings, examples)

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        train, settings = _consume_label_weights(train, settings)
        if settings.get("loss") in DEVIANCE_LOSSES and "objective" not in settings:
            # The logarithmic link takes the place of "box_cox".
            settings = {name: value for name, value in settings.items() if name != "box_cox"}
            return fit_deviance_model(super().fit, train, valid, settings, effort)
        return fit_power_model(self._fit_booster, train, valid, settings, effort)

    def _fit_booster(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        if (loss := resolve_forecast_loss(train.examples, settings)) != SMAPE:
            return super().fit(train, valid, {**settings, "loss": loss}, effort)
        from podium_forecast.models.lightgbm_smape import train_smape_booster

        return train_smape_booster(train, valid, settings, effort)


class GlobalXGBoost(ForecastModel, XGBoost):
    """One XGBoost model for all series, targets and leads."""

    setting_types: SettingTypes = {"loss": Literal["l2", "l1", "huber"], "label_weights": NonNegativeFloat}
    defaults: Settings = {**XGBoost.defaults, "colsample_bynode": 0.2, "min_child_weight": 20}

    def __init__(self) -> None:
        # Unlike the tabular model, it is a default without a GPU too.
        self.default = True

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        learning_rate, depth = (0.06, 4) if len(examples) < SMALL_EXAMPLE_COUNT else (0.15, 7)
        base_settings = {"loss": resolve_loss(examples, None), "eta": learning_rate, "max_depth": depth}
        return [
            Recipe(base_settings, 32),
            *[Recipe(base_settings | {"label_weights": 1}, 42)] * examples.metric.relative,
        ]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        train, settings = _consume_label_weights(train, settings)
        return super().fit(train, valid, settings, effort)


class NetworkModel(ForecastModel):
    """The base of the PyTorch forecasters, with their shared settings and search space."""

    requires = {"torch": "deep"}
    setting_types: SettingTypes = {
        **TRAINING_SETTING_TYPES,
        "width": PositiveInt,
        "dropout": DropoutRate,
        "limit": PositiveFloat,
        "loss": ForecastLoss,
        "label_weights": NonNegativeFloat,
    }
    defaults: Settings = {
        "dropout": 0.1,
        "batch_size": 512,
        "rate": 0.003,
        "decay": 0.1,
        "limit": 3.0,
        "checks": 2,
    }
    knobs = (
        Knob("dropout", [0.0, 0.1, 0.25, 0.4]),
        Knob("width", [32, 64, 128, 192]),
        Knob("decay", [0.0, 0.1, 0.5, 2.0]),
        Knob("rate", [0.001, 0.003, 0.006]),
    )


class GatedNetwork(NetworkModel):
    """The spatio-temporal gated network."""

    defaults: Settings = {**NetworkModel.defaults, "width": 128, "epochs": 10, "patience": 8}

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [
            Recipe(rank=7, share=0.18, finishes=True),
            Recipe({"dropout": 0.4, "width": 64, "epochs": 4, "seed": 1}, 25),
        ]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_forecast.models.gated import GatedModule
        from podium_forecast.models.network import train_network

        return train_network(GatedModule, train, valid, settings, effort, with_sequences=False)


class Seq2Seq(NetworkModel):
    """An encoder of the history, and a decoder that reads each step's covariates."""

    defaults: Settings = {**NetworkModel.defaults, "width": 64, "epochs": 8, "patience": 6, "clip": 1.0}

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [Recipe(rank=10, share=0.2, finishes=True)]

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_forecast.models.network import train_network
        from podium_forecast.models.seq2seq import EncoderDecoder

        return train_network(EncoderDecoder, train, valid, settings, effort, with_sequences=True)
