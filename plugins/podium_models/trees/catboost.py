"""CatBoost's symmetric trees, on Podium's own encodings of categories."""

import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, override

import numpy as np
from pydantic import Field

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Scorer, Settings, Trained
from podium.monotone import list_directions
from podium.settings import Fraction, NonNegativeFloat, NonNegativeInt, PositiveInt, SettingTypes
from podium.trees import Forest, Tree
from podium_models.heuristics import (
    BALANCE_KNOB,
    POWER_KNOB,
    check_row_limit,
    has_few_rows,
    is_high_cardinality,
)
from podium_models.library_parameters import add_alias_types, is_set_by_task, replace_aliases
from podium_models.links import OutputLink
from podium_models.losses import BOOSTING_LOSSES, DEVIANCE_LOSSES, HUBER_DELTA, resolve_loss
from podium_models.preprocessing.scaling import TargetScale, normalize_weights
from podium_models.trees.boosting import suggest_learning_rate

LOSS_FUNCTIONS = {"l2": "RMSE", "l1": "MAE", "huber": f"Huber:delta={HUBER_DELTA}", "logloss": "Logloss"}
LOSS_BY_FUNCTION = {"RMSE": "l2", "MAE": "l1", "Logloss": "logloss", "MultiClass": "logloss"}
MAX_EARLY_SCORES = 5000
"""With more rows times classes, a multiclass fit is slow for its gain."""
MIN_ROWS_TO_SUBSAMPLE = 200
NATIVE_PARAMETERS = (
    "learning_rate",
    "depth",
    "l2_leaf_reg",
    "rsm",
    "subsample",
    "random_strength",
    "border_count",
)
ALIASES = {
    **dict.fromkeys(["iterations", "n_estimators", "num_boost_round", "num_trees"], "trees"),
    **dict.fromkeys(["od_wait", "early_stopping_rounds"], "patience"),
    **dict.fromkeys(["loss_function", "objective"], "loss"),
    **dict.fromkeys(["random_seed", "random_state"], "seed"),
    "eta": "learning_rate",
    "max_bin": "border_count",
    "max_depth": "depth",
    "colsample_bylevel": "rsm",
    "reg_lambda": "l2_leaf_reg",
}
"""CatBoost's names for these settings. It has no API that lists them."""


@dataclass
class TrainedCatBoost(Trained):
    """A trained CatBoost model.

    Attributes:
        booster: The `catboost.CatBoost`.
        scale: Maps its outputs to raw scores.
        link: Maps the scaled outputs to values, for a loss that is fitted on a logarithmic scale.
        rounds: Its tree count.
    """

    booster: Any
    scale: TargetScale
    link: OutputLink
    rounds: int | None

    @override
    def predict(self, data: Data) -> Array:
        from catboost import Pool

        scores = self.booster.predict(Pool(data.x, thread_count=1), "RawFormulaVal", thread_count=1)
        return self.link.apply(self.scale.inverse_transform(scores.reshape(len(data.x), -1)))

    @override
    def export(self) -> Scorer:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "model.json"
            self.booster.save_model(str(path), format="json")
            model = json.loads(path.read_bytes())
        width = len(self.scale.centre)
        trees = [_convert_tree(tree, width, self.scale.spread) for tree in model["oblivious_trees"]]
        bias = self.scale.inverse_transform(np.array(model["scale_and_bias"][1]))
        return self.link.attach(Forest(trees, width, bias))


def _convert_tree(tree: dict[str, Any], width: int, leaf_scale: float | Array) -> Tree:
    """Expand an oblivious tree to a full binary tree. The last split is the highest bit of a leaf index."""
    splits = (tree["splits"] or [])[::-1]
    node_count = 2 ** len(splits) - 1
    level_sizes = 2 ** np.arange(len(splits))
    feature = np.repeat([split["float_feature_index"] for split in splits], level_sizes)
    threshold = np.repeat(np.array([split["border"] for split in splits], np.float32), level_sizes)
    children = np.arange(1, 2 * node_count + 1)
    left, right = np.where(children < node_count, children, ~(children - node_count)).reshape(-1, 2).T
    values = np.reshape(tree["leaf_values"], (-1, width)) * leaf_scale
    missing_left = np.ones(node_count, bool)
    return Tree(feature, threshold, left, right, missing_left, values if width > 1 else values[:, 0])


@dataclass
class _DeadlineCallback:
    effort: Effort

    def after_iteration(self, info: object) -> bool:
        """Return whether CatBoost should continue."""
        return not self.effort.should_stop("boosting_round")


class CatBoost(Model):
    """The "catboost" model.

    Settings are "trees" (the maximum), "patience" (early stopping rounds), "loss" and `NATIVE_PARAMETERS`.
    """

    libraries = ("catboost",)
    supports_monotone = True
    defaults: Settings = {
        "trees": 3000,
        "patience": 40,
        "learning_rate": 0.1,
        "depth": 6,
        "l2_leaf_reg": 3.0,
        "rsm": 0.7,
        "subsample": 0.5,
        "random_strength": 0.0,
        "border_count": 128,
    }
    setting_types: SettingTypes = {
        "trees": PositiveInt,
        "rounds": PositiveInt,
        "patience": PositiveInt,
        "loss": Literal["l2", "l1", "huber", "quantile", "poisson", "tweedie", "logloss"],
        "learning_rate": Fraction,
        "depth": Annotated[int, Field(ge=1, le=16)],
        "l2_leaf_reg": NonNegativeFloat,
        "rsm": Fraction,
        "subsample": Fraction,
        "random_strength": NonNegativeFloat,
        "border_count": Annotated[int, Field(ge=1, le=65535)],
    }
    averages_refits = True
    scale_factors: Mapping[str, float] = {"learning_rate": 0.5}
    knobs = (
        Knob("learning_rate", (0.02, 0.04, 0.07, 0.1, 0.15)),
        BALANCE_KNOB,
        Knob("depth", (3, 4, 5, 6, 7, 8)),
        Knob("rsm", (0.15, 0.3, 0.7, 1.0)),
        Knob("l2_leaf_reg", (1.0, 3.0, 10.0, 30.0)),
        Knob("random_strength", (0.0, 1.0, 3.0)),
        Knob("border_count", (32, 128, 254)),
        POWER_KNOB,
    )

    @override
    def unsuitable(self, examples: Examples) -> str | None:
        return check_row_limit(examples, 1_000_000)

    @override
    def get_setting_types(self) -> SettingTypes:
        function_type = Literal["RMSE", "MAE", "Logloss", "MultiClass"]
        types = add_alias_types({**self.setting_types, "seed": NonNegativeInt}, ALIASES)
        return {**types, "loss_function": function_type, "objective": function_type}

    @override
    def normalize_settings(self, settings: Settings) -> Settings:
        normalized = replace_aliases(settings, ALIASES)
        if isinstance(normalized.get("loss"), str):
            normalized["loss"] = LOSS_BY_FUNCTION.get(normalized["loss"], normalized["loss"])
        return normalized

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        resolve_loss(examples, settings.get("loss"), BOOSTING_LOSSES)

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        learning_rate = suggest_learning_rate(examples)
        small = {"depth": 4, "rsm": 0.3} if has_few_rows(examples) else {}
        thorough = {
            "learning_rate": learning_rate,
            "random_strength": 1.0,
            "border_count": 254,
            "patience": 80,
        }
        return [
            Recipe(
                {"learning_rate": round(1.8 * learning_rate, 2), **small},
                18 if examples.width == 1 or len(examples) * examples.width < MAX_EARLY_SCORES else 40,
                0.25,
            ),
            Recipe(thorough | small, 62, 0.3),
        ]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        return not is_high_cardinality(feature)

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        import catboost

        settings = self.normalize_settings(settings)
        examples = train.examples
        loss = resolve_loss(examples, settings.get("loss"), BOOSTING_LOSSES)
        scale = TargetScale.fit(train)
        link = OutputLink()
        if loss in DEVIANCE_LOSSES:
            # Boosting starts from a log of 0, so the target is scaled to a mean of 1.
            scale = TargetScale(np.zeros(1), float(np.average(train.y, weights=train.weight)) or 1.0)
            link = OutputLink("exp")
        parameters = {
            **{name: settings[name] for name in NATIVE_PARAMETERS},
            "loss_function": _format_loss_function(loss, examples),
            "iterations": settings.get("rounds", settings["trees"]),
            "boosting_type": "Plain",
            "bootstrap_type": "Bernoulli" if examples.width > 1 else "MVS",
            "random_seed": effort.seed,
            "thread_count": effort.threads,
            "allow_const_label": True,
            "allow_writing_files": False,
            "logging_level": "Silent",
        }
        if examples.problem != "regression":
            parameters["leaf_estimation_iterations"] = 1
        if any(directions := list_directions(train.features, examples)):
            # Constraints turn shrinkage on by default, which CatBoost cannot combine with a baseline.
            parameters |= {"monotone_constraints": directions, "model_shrink_rate": 0}
        is_explicit = is_set_by_task(examples, settings, "subsample", self.normalize_settings)
        if len(train.y) < MIN_ROWS_TO_SUBSAMPLE and not is_explicit:
            parameters["subsample"] = 1.0
        booster = catboost.CatBoost(parameters).fit(
            _build_pool(train, scale, effort),
            eval_set=None if valid is None else _build_pool(valid, scale, effort),
            early_stopping_rounds=None if valid is None else settings["patience"],
            callbacks=[_DeadlineCallback(effort.share(0.9))],
        )
        if link.function == "exp":
            scale = TargetScale(np.full(1, np.log(scale.spread)), 1.0)
        return TrainedCatBoost(booster, scale, link, booster.tree_count_)


def _format_loss_function(loss: str, examples: Examples) -> str:
    metric = examples.metric
    functions = LOSS_FUNCTIONS | {
        "quantile": f"Quantile:alpha={metric.quantile_level}",
        "poisson": "Poisson",
        "tweedie": f"Tweedie:variance_power={metric.tweedie_power}",
    }
    return "MultiClass" if examples.width > 1 else functions[loss]


def _build_pool(data: Data, scale: TargetScale, effort: Effort) -> Any:
    """Return a `catboost.Pool` with standardized values, or with the prior logits as its baseline."""
    from catboost import Pool

    x = data.x
    y = data.y
    weight = normalize_weights(data)
    if data.examples.problem == "regression":
        return Pool(x, (y - scale.centre) / scale.spread, weight=weight, thread_count=effort.threads)
    absent_classes = np.setdiff1d(np.arange(len(data.examples.classes)), y)
    if len(absent_classes):  # CatBoost omits a class without rows, so each gets one of negligible weight.
        x = np.vstack([x, x[[0] * len(absent_classes)]])
        y = np.append(y, absent_classes)
        weight = np.append(weight, np.full(len(absent_classes), 1e-9))
    baseline = np.tile(scale.centre, (len(y), 1))
    return Pool(x, y.astype(int), weight=weight, baseline=baseline, thread_count=effort.threads)
