"""The "lightgbm" model: its defaults, recipes and search space."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, override

from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.models import Data, Knob, Recipe, Settings, Trained
from podium.settings import SettingTypes
from podium_models.heuristics import (
    BALANCE_KNOB,
    MAX_SMALL_ROWS,
    POWER_KNOB,
    has_imbalanced_classes,
    has_many_classes,
    has_skewed_target,
    is_plain_table,
    suits_kernel,
)
from podium_models.library_parameters import can_rank, sample_examples
from podium_models.trees.boosting import BoostingLoss, BoostingModel, suggest_learning_rate
from podium_models.trees.initial_model import InitialModel, boost_from_model
from podium_models.trees.lightgbm_booster import (
    TrainedLightGBM,
    select_target_offset,
    train_booster,
)
from podium_models.trees.lightgbm_parameters import (
    PERIOD_COUNT,
    RANKING_OBJECTIVES,
    SHIFT_INVARIANT_OBJECTIVES,
    build_parameters,
    get_boosting_type,
    select_objective,
)
from podium_models.trees.lightgbm_quantiles import LightGBMQuantiles
from podium_models.trees.lightgbm_settings import TUNED_PARAMETER_TYPES, LightGBMParameters
from podium_models.trees.one_hot import fit_on_indicators, has_many_small_categories

if TYPE_CHECKING:
    from podium_models.trees.dask_arrays import DaskCluster

MIN_LARGE_ROWS = 300_000
MAX_SMALL_HISTORY_ROWS = 30_000
MIN_TABLE_LEARNING_RATE = 0.07
"""On a small table, a lower rate takes longer and scores the same."""
MAX_UNSCREENED_COLUMNS = 1000


class LightGBM(LightGBMParameters, LightGBMQuantiles, BoostingModel):
    """The "lightgbm" model. Settings are LightGBM's parameters, "loss" (a `BoostingLoss`) and "steady".

    "steady" multiplies a split's gain by the fraction of its feature's variance that lies within short time
    periods. A feature that is constant within periods would otherwise be used to memorize them.

    "boost_from" names a model that is trained first, in the same fold. The trees start from its scores.
    "one_hot" replaces the codes of categories with 3 to 10 values by indicators.
    """

    libraries = ("lightgbm",)
    preload = ("lightgbm",)
    pilot_settings: Settings = {"rounds": 50, "learning_rate": 0.2, "num_leaves": 31}
    defaults: Settings = {
        "num_leaves": 31,
        "feature_fraction": 0.5,
        "min_data_in_leaf": 20,
        "lambda_l2": 3.0,
        "bagging_fraction": 1.0,
        "extra_trees": False,
        "max_bin": 255,
    }
    setting_types: SettingTypes = {
        **TUNED_PARAMETER_TYPES,
        "loss": BoostingLoss,
        "steady": bool,
        "boost_from": InitialModel,
        "one_hot": bool,
    }
    stacks = True
    averages_refits = True
    scale_factors: Mapping[str, float] = {"learning_rate": 0.4}
    knobs = (
        Knob("learning_rate", [0.01, 0.02, 0.03, 0.05, 0.08, 0.12]),
        BALANCE_KNOB,
        Knob("num_leaves", [4, 7, 14, 31, 63, 127, 255]),
        Knob("feature_fraction", [0.1, 0.2, 0.35, 0.5, 0.7, 1.0]),
        Knob("bagging_fraction", [0.5, 0.8, 1.0]),
        Knob("feature_fraction_bynode", [0.2, 0.35, 0.6, 1.0], default=1.0),
        Knob("min_data_in_leaf", [2, 5, 10, 20, 50, 120, 300]),
        Knob("extra_trees", [False, True]),
        Knob("lambda_l2", [0.01, 0.3, 3.0, 20.0, 100.0]),
        Knob("max_bin", [63, 255, 1023]),
        POWER_KNOB,
    )

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        learning_rate = suggest_learning_rate(examples)
        shallow = {
            "num_leaves": 7,
            "feature_fraction": 0.35,
            "min_data_in_leaf": 5,
            "learning_rate": 1.5 * learning_rate,
        }
        randomized = {
            "extra_trees": True,
            "num_leaves": 63,
            "feature_fraction": 0.7,
            "min_data_in_leaf": 5,
            "learning_rate": learning_rate,
        }
        deep = {
            "num_leaves": 127,
            "feature_fraction": 0.35,
            "bagging_fraction": 0.8,
            "learning_rate": learning_rate / 2,
        }
        is_small = is_plain_table(examples) and len(examples) < MAX_SMALL_ROWS
        recipes = [
            Recipe(shallow, 34 if is_small else 22),
            Recipe(randomized, 36 if is_small else 26),
            Recipe(deep, 48),
            *_build_baseline_recipes(examples, learning_rate),
        ]
        if is_plain_table(examples):
            recipes += _build_table_recipes(examples, max(learning_rate, MIN_TABLE_LEARNING_RATE))
        if has_many_small_categories(examples):
            sparse = {"one_hot": True, "num_leaves": 20, "feature_fraction": 0.12, "min_data_in_leaf": 5}
            recipes.append(Recipe(sparse | {"lambda_l2": 1.0, "learning_rate": 1.5 * learning_rate}, 6, 0.3))
        if len(examples.roles) > MAX_UNSCREENED_COLUMNS:
            # By default such a table is screened to 200 features, which may be too many or too few.
            recipes.append(Recipe(shallow | {"top_features": 30, "feature_fraction": 0.7}, 2))
            recipes.append(Recipe(shallow | {"top_features": 5000, "max_bin": 15}, 30, 0.3))
        if can_rank(examples):
            recipes.append(Recipe({"learning_rate": learning_rate, "loss": "rank"}, 8, 0.3))
        if examples.problem == "regression" and examples.metric.loss in ("l2", "l1", "rank"):
            recipes.append(Recipe({"learning_rate": learning_rate, "loss": "huber"}, 40))
        return recipes

    @override
    def list_stack_recipes(self, examples: Examples) -> Sequence[Recipe]:
        # Trees approximate a weighted sum of scores badly, so they only correct a linear model's.
        settings: dict[str, object] = {"num_leaves": 7, "min_data_in_leaf": 50, "feature_fraction": 0.8}
        if "linear" not in examples.task.exclude and not examples.task.monotone:
            settings["boost_from"] = "linear"
        return [Recipe(settings | {"learning_rate": suggest_learning_rate(examples)}, 20)]

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        super().check_settings(settings, examples)
        if "boost_from" in settings and not _can_boost_from_model(sample_examples(examples), settings):
            raise InputError(
                f"boost_from = {settings['boost_from']!r} needs trees that add to a value or a logit, so it "
                "excludes `monotone`, other boosting types and objectives with a link function. Remove it."
            )

    @override
    def can_distribute(self, train: Data, settings: Settings) -> bool:
        is_ranking = select_objective(train, settings)["objective"] in RANKING_OBJECTIVES
        is_composite = "boost_from" in settings or settings.get("one_hot")
        return not is_ranking and get_boosting_type(settings) != "dart" and not is_composite

    @override
    def fit_local(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        if settings.get("one_hot"):
            fit = partial(self.fit_local, settings={**settings, "one_hot": False}, effort=effort)
            return fit_on_indicators(fit, train, valid)
        if "boost_from" not in settings or not _can_boost_from_model(train, settings):
            return train_booster(train, valid, settings, effort)

        def fit_booster(train: Data, valid: Data | None) -> Trained:
            # The initial scores already include any offset of the target.
            return replace(train_booster(train, valid, settings, effort), offset=0.0)

        return boost_from_model(settings["boost_from"], fit_booster, train, valid, effort)

    @override
    def fit_distributed(
        self, cluster: DaskCluster, train: Data, round_count: int, settings: Settings, effort: Effort
    ) -> Trained:
        from lightgbm import DaskLGBMClassifier, DaskLGBMRegressor

        is_classifier = bool(train.examples.classes)
        estimator_class = DaskLGBMClassifier if is_classifier else DaskLGBMRegressor
        parameters = build_parameters(train, settings, effort)
        del parameters["num_threads"]  # Each worker uses its own.
        offset = select_target_offset(train, parameters)
        x, y, weight = map(
            cluster.scatter_rows, (train.x, train.y - offset if offset else train.y, train.weight)
        )
        estimator = estimator_class(client=cluster.client, n_estimators=round_count, **parameters)
        estimator.fit(x, y, sample_weight=weight)
        booster = estimator.booster_
        return TrainedLightGBM(booster, booster.current_iteration(), effort.threads, is_classifier, offset)


def _can_boost_from_model(train: Data, settings: Settings) -> bool:
    objective = select_objective(train, settings)["objective"]
    return (
        objective in (*SHIFT_INVARIANT_OBJECTIVES, "binary", "multiclass")
        and get_boosting_type(settings) == "gbdt"
        and not (
            train.examples.task.monotone or settings.keys() & {"reg_sqrt", "sigmoid", "monotone_constraints"}
        )
    )


def _allows_initial_model(examples: Examples, name: str) -> bool:
    task = examples.task
    return not task.monotone and name not in task.exclude and (task.models is None or name in task.models)


def _build_table_recipes(examples: Examples, learning_rate: float) -> list[Recipe]:
    """Return the recipes that add most to a blend on plain tables, each with `learning_rate`."""
    is_small = len(examples) < MAX_SMALL_ROWS
    # Sampling features for each split, not each tree, keeps their interactions where there are few.
    per_node = {
        "learning_rate": learning_rate,
        "feature_fraction": 1.0,
        "feature_fraction_bynode": 0.35,
        "bagging_fraction": 0.8,
        "min_data_in_leaf": 10,
    }
    dense = {"num_leaves": 6, "feature_fraction": 0.9, "min_data_in_leaf": 15, "bagging_fraction": 0.7}
    recipes = [
        Recipe(dense | {"learning_rate": learning_rate, "lambda_l2": 1.0}, 21 if is_small else 52),
    ]
    if _allows_initial_model(examples, "linear"):
        recipes.append(Recipe(per_node | {"boost_from": "linear", "num_leaves": 7}, 10 if is_small else 32))
    if _allows_initial_model(examples, "mlp"):
        recipes.append(Recipe(per_node | {"boost_from": "mlp"}, 30 if is_small else 42, 0.3))
    if has_skewed_target(examples):
        recipes.append(Recipe(per_node | {"power": 0.4}, 38))
    if has_imbalanced_classes(examples):
        recipes.append(Recipe(per_node | {"balance": 0.7, "num_leaves": 7}, 58))
    return recipes


def _build_baseline_recipes(examples: Examples, learning_rate: float) -> list[Recipe]:
    """Return the recipe that runs first, and any variants that suit the shape of `examples`."""
    baseline = {"learning_rate": learning_rate}
    if has_many_classes(examples):
        return [Recipe(baseline, 10, 0.35)]
    if len(examples.roles) > MAX_UNSCREENED_COLUMNS and len(examples) < MIN_LARGE_ROWS:
        # The cost of a round is then mostly its features times its bins times its leaves.
        return [Recipe({"learning_rate": 1.5 * learning_rate, "num_leaves": 14, "max_bin": 63}, 0, 0.35)]
    if len(examples) >= MIN_LARGE_ROWS and examples.time is None:
        # A round's cost is mostly a pass over the rows, so larger trees gain more in the same time.
        return [
            Recipe(baseline | {"num_leaves": 127, "feature_fraction": 0.8, "min_data_in_leaf": 100}, 0, 0.35)
        ]
    if is_plain_table(examples) and suits_kernel(examples):
        # Where boosting converges slowly, a kernel usually does better, so it gets the time first.
        quick = Recipe({"learning_rate": round(2.5 * learning_rate, 3)}, 0, 0.06)
        if len(examples) < MAX_SMALL_ROWS:
            return [quick]
        fine = {"num_leaves": 127, "min_data_in_leaf": 10, "learning_rate": round(1.5 * learning_rate, 3)}
        return [quick, Recipe(fine, 14, 0.25), Recipe(baseline, 33, 0.3)]
    if examples.time is None or examples.time_per is not None:
        return [Recipe(baseline, 0, 0.35)]
    return _build_timed_recipes(examples, learning_rate)


def _build_timed_recipes(examples: Examples, learning_rate: float) -> list[Recipe]:
    """Return the baseline recipe for time-ordered data, and its more regularized variants."""
    baseline = {"learning_rate": learning_rate}
    if examples.task.kind == "table" and examples.task.tables and len(examples) < MAX_SMALL_HISTORY_ROWS:
        # A few entities recur, and exact thresholds on their many aggregates would identify them.
        smooth = {
            "extra_trees": True,
            "num_leaves": 7,
            "feature_fraction": 0.25,
            "min_data_in_leaf": 60,
            "lambda_l2": 30.0,
            "max_bin": 63,
            "learning_rate": round(1.5 * learning_rate, 3),
        }
        return [Recipe(smooth, 0, 0.35), Recipe(smooth | {"without": ["date"]}, 7), Recipe(baseline, 20)]
    if len(examples) <= 50 * PERIOD_COUNT:
        return [Recipe(baseline, 0, 0.35)]
    # Rows of one period have correlated noise, so the effective sample size is below the row count.
    regularized = {
        "num_leaves": 20,
        "feature_fraction": 0.2,
        "min_data_in_leaf": 100,
        "lambda_l2": 100.0,
        "max_bin": 63,
    }
    slow = regularized | {"learning_rate": round(0.4 * learning_rate, 3), "without": ["date"]}
    steady = baseline | {"steady": True, "num_leaves": 63, "feature_fraction": 0.3, "max_bin": 63}
    # Side tables add many nearly redundant features, of which each tree needs few.
    first, later = (
        (baseline | regularized, baseline) if examples.task.tables else (baseline, baseline | regularized)
    )
    return [Recipe(first, 0, 0.35), Recipe(slow, 7, 0.5), Recipe(later, 45), Recipe(steady, 50)]
