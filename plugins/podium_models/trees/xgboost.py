"""The "xgboost" model, and the conversion of its trees."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.models import ENGINE_SETTINGS, Data, Knob, Recipe, Scorer, Settings, Trained
from podium.settings import SettingTypes
from podium.trees import Forest, Tree
from podium_models.heuristics import BALANCE_KNOB
from podium_models.library_parameters import (
    add_alias_types,
    check_single_loss,
    replace_aliases,
    sample_examples,
    select_directions,
    wrap_library_errors,
)
from podium_models.links import (
    CHECKED_ROW_COUNT,
    OutputLink,
    check_probabilities,
    compute_target_offset,
)
from podium_models.tree_nodes import build_tree
from podium_models.trees.boosting import (
    DEFAULT_ROUNDS,
    MAX_ROUNDS,
    BoostingLoss,
    BoostingModel,
    EarlyStopping,
    suggest_learning_rate,
)
from podium_models.trees.compiled_predictions import predict_fastest
from podium_models.trees.gpu import has_gpu, should_use_gpu
from podium_models.trees.xgboost_settings import (
    ALIASES,
    LINK_FUNCTIONS,
    SHIFT_INVARIANT_OBJECTIVES,
    list_parameter_types,
    parse_validation_loss,
    select_objective,
)

if TYPE_CHECKING:
    from podium_models.trees.dask_arrays import DaskCluster

VALIDATION_INTERVAL = 5
_PER_FEATURE_PARAMETERS = ("monotone_constraints", "interaction_constraints")
"""Parameters that depend on the feature count, so that only a fit on the real features can check them."""
MIN_COMPILED_ROWS = 3000
_UNIT_DEPENDENT_SETTINGS = frozenset(["objective", "base_score", "eval_metric", "huber_slope"])
"""Settings that are in the target's unit. With any of them, the target is not rescaled."""


class XGBoost(BoostingModel):
    """The "xgboost" model. Its settings are XGBoost's parameters, and "loss", a `BoostingLoss`."""

    libraries = ("xgboost",)
    defaults: Settings = {
        "max_depth": 6,
        "colsample_bynode": 0.4,
        "subsample": 0.8,
        "min_child_weight": 1,
        "lambda": 2,
    }
    setting_types: SettingTypes = {"loss": BoostingLoss}
    averages_refits = True
    scale_factors: Mapping[str, float] = {"eta": 0.4}
    knobs = (
        Knob("eta", [0.01, 0.02, 0.03, 0.05, 0.08, 0.12]),
        BALANCE_KNOB,
        Knob("max_depth", [2, 3, 4, 6, 8, 10, 12]),
        Knob("colsample_bynode", [0.1, 0.2, 0.4, 0.7, 1.0]),
        Knob("min_child_weight", [0.1, 0.3, 1, 5, 20]),
        Knob("subsample", [0.5, 0.65, 0.8, 1.0]),
        Knob("lambda", [0.1, 0.5, 2, 10, 50]),
    )

    def __init__(self) -> None:
        # On a CPU it adds little to LightGBM, whose packaged build cannot use CUDA.
        self.default = has_gpu()

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        learning_rate = suggest_learning_rate(examples)
        if should_use_gpu(len(examples) * len(examples.roles)):
            return [Recipe({"eta": learning_rate / 2, "max_depth": 8}, 1, 0.35)]
        return [Recipe({"eta": learning_rate}, 55)]

    @override
    def get_setting_types(self) -> SettingTypes:
        return add_alias_types({**list_parameter_types(), **self.setting_types}, ALIASES)

    @override
    def normalize_settings(self, settings: Settings) -> Settings:
        return replace_aliases(settings, ALIASES)

    @override
    def check_settings(self, settings: Settings, examples: Examples) -> None:
        from xgboost import config_context
        from xgboost.core import XGBoostError

        check_single_loss(settings)
        if "early_stopping_rounds" in settings and _has_dropout(settings):
            raise InputError(
                f"early_stopping_rounds = {settings['early_stopping_rounds']} has no effect with rate_drop "
                "or one_drop. Remove it."
            )
        checked_keys = {*list_parameter_types(), "loss"} - {*_PER_FEATURE_PARAMETERS, "verbosity"}
        parameters = {key: value for key, value in settings.items() if key in checked_keys}
        sample = sample_examples(examples)
        trial_settings = {
            **self.defaults,
            **parameters,
            "rounds": 1,
            "validate_parameters": True,
            "verbosity": 1,
        }
        with wrap_library_errors("XGBoost", parameters, XGBoostError), config_context(verbosity=1):
            # The library warns from a C callback, through which an exception cannot propagate.
            with warnings.catch_warnings(record=True, action="always") as caught_warnings:
                trained = self.fit_local(sample, sample, trial_settings, Effort())
            for warning in caught_warnings:
                if "are not used" in str(warning.message):
                    raise ValueError(str(warning.message))
            if (width := trained.predict(sample).shape[1]) != examples.width:
                raise ValueError(
                    f"these settings give {width} values per row, expected {examples.width}. "
                    "Give quantile_alpha or expectile_alpha one value."
                )

    @override
    def can_distribute(self, train: Data, settings: Settings) -> bool:
        return not select_objective(train, settings)["objective"].startswith("rank:")

    @override
    def fit_local(
        self, train: Data, valid: Data | None, settings: Settings, effort: Effort
    ) -> TrainedXGBoost:
        import xgboost

        parameters = _build_parameters(train, settings, effort)
        supports_gpu = xgboost.build_info()["USE_CUDA"] and not settings.keys() & {"tree_method", "updater"}
        if supports_gpu and should_use_gpu(train.x.size):
            parameters.setdefault("device", "cuda")
        objective = parameters["objective"]
        offset, scale = _fit_target_scale(train, objective, settings)
        query = train.examples.query if objective.startswith("rank:") else None

        def build_matrix(data: Data, reference: Any = None) -> Any:
            options = {"weight": data.weight} if query is None else {"qid": query[data.rows]}
            label = (data.y - offset) / scale
            if settings.get("tree_method") in ("exact", "approx"):
                return xgboost.DMatrix(data.x, label, nthread=effort.threads, **options)
            bin_count = settings.get("max_bin", 256)
            return xgboost.QuantileDMatrix(
                data.x, label, nthread=effort.threads, max_bin=bin_count, ref=reference, **options
            )

        if _has_dropout(settings):
            # Each round rescales earlier trees, so the first N trees are not the model after N rounds.
            valid = None
        train_matrix = build_matrix(train)
        valid_matrices = [build_matrix(valid, train_matrix)] if valid else []
        booster = xgboost.Booster(parameters, [train_matrix, *valid_matrices])
        learning_rate = float(parameters.get("eta", 0.3))
        stopping = EarlyStopping(train.examples, learning_rate, settings.get("early_stopping_rounds"))
        max_rounds = settings.get("rounds", MAX_ROUNDS if valid else DEFAULT_ROUNDS)
        interval = min(VALIDATION_INTERVAL, stopping.stopping_rounds)
        for round_count in range(1, max_rounds + 1):
            booster.update(train_matrix, round_count - 1)
            if valid and (round_count in (1, max_rounds) or round_count % interval == 0):
                stopping.record_loss(round_count, parse_validation_loss(booster.eval(valid_matrices[0])))
            if (valid and stopping.has_stalled(round_count)) or effort.should_stop("boosting_round"):
                break
        best_round = stopping.best_round if valid else round_count
        booster = booster[:best_round]
        if "device" in parameters:
            booster.set_param({"device": "cpu"})  # The rows to predict are in host memory.
        return TrainedXGBoost(booster, train.examples.problem, objective, offset, scale, best_round)

    @override
    def fit_distributed(
        self, cluster: DaskCluster, train: Data, round_count: int, settings: Settings, effort: Effort
    ) -> Trained:
        from xgboost import dask

        parameters = _build_parameters(train, settings, effort)
        objective = parameters["objective"]
        offset, scale = _fit_target_scale(train, objective, settings)
        x, y, weight = map(cluster.scatter_rows, (train.x, (train.y - offset) / scale, train.weight))
        matrix = dask.DaskQuantileDMatrix(
            cluster.client, x, y, weight=weight, max_bin=settings.get("max_bin")
        )
        booster = dask.train(cluster.client, parameters, matrix, round_count)["booster"]
        return TrainedXGBoost(booster, train.examples.problem, objective, offset, scale, round_count)


@dataclass
class TrainedXGBoost(Trained):
    """A trained XGBoost model.

    Attributes:
        booster: The `xgboost.Booster`, truncated to `rounds`.
        problem: "regression", "binary" or "multiclass".
        objective: XGBoost's objective name.
        offset: The amount that was subtracted from the target.
        scale: The amount that the target was then divided by.
        rounds: The number of boosting rounds.
    """

    booster: Any
    problem: str
    objective: str
    offset: float
    scale: float
    rounds: int = 1
    tolerance = 2e-5
    """XGBoost sums its trees in float32, so it is less exact than the export."""

    @override
    def predict(self, data: Data) -> Array:
        if self.problem == "regression" and self.objective in LINK_FUNCTIONS:
            return self._predict_with_library(data.x, "value") * self.scale + self.offset
        predict_type = "value" if self.problem == "regression" else "margin"
        predict = partial(self._predict_with_library, predict_type=predict_type)
        logits = predict_fastest(data.x, MIN_COMPILED_ROWS, self._predict_with_kernels, predict)
        if self.problem == "regression":
            return logits * self.scale + self.offset
        if self.problem == "multiclass" or self.objective in LINK_FUNCTIONS:
            sample = slice(CHECKED_ROW_COUNT)
            check_probabilities(logits[sample], self._predict_with_library(data.x[sample], "value"))
        return logits

    @override
    def export(self) -> Scorer:
        learner = self._learner
        weights = learner["gradient_booster"]["model"].get("weight_drop") or [1.0] * len(self._trees)
        trees = [
            replace(tree, values=self.scale * weight * tree.values)
            for tree, weight in zip(self._trees, weights, strict=True)
        ]
        function = LINK_FUNCTIONS.get(self.objective, "identity")
        # The base score is saved as a prediction, and the trees add to its margin.
        base = np.array(json.loads(learner["learner_model_param"]["base_score"]), np.float32).astype(float)
        if function != "identity":
            base = np.log(base if function == "exp" else base / (1 - base))
        forest = Forest(trees, len(base), base * self.scale + self.offset)
        return OutputLink(function).attach(forest) if self.problem == "regression" else forest

    @cached_property
    def _learner(self) -> Any:
        return json.loads(self.booster.save_raw("json"))["learner"]

    @cached_property
    def _trees(self) -> list[Tree]:
        model = self._learner["gradient_booster"]["model"]
        return list(map(_convert_tree, model["trees"], model["tree_info"], strict=True))

    def _predict_with_kernels(self, x: Array) -> Array:
        """Return the margins. The library gives the first round, which includes its rounded base margin."""
        sums = self.booster.inplace_predict(x, iteration_range=(0, 1), predict_type="margin").reshape(
            len(x), -1
        )
        if later_trees := self._trees[len(self._trees) // self.booster.num_boosted_rounds() :]:
            sums = Forest(later_trees, sums.shape[1]).sum_leaves(x, sums)
        return sums.astype(float)

    def _predict_with_library(self, x: Array, predict_type: str) -> Array:
        return self.booster.inplace_predict(x, predict_type=predict_type).reshape(len(x), -1).astype(float)


def _has_dropout(settings: Settings) -> bool:
    return bool(settings.get("rate_drop") or settings.get("one_drop"))


def _fit_target_scale(train: Data, objective: str, settings: Settings) -> tuple[float, float]:
    """Return an offset and a scale that standardize the target, since XGBoost sums in float32."""
    if objective not in SHIFT_INVARIANT_OBJECTIVES or "base_score" in settings:
        return 0.0, 1.0
    if settings.keys() & _UNIT_DEPENDENT_SETTINGS:
        return compute_target_offset(train), 1.0
    return float(np.median(train.y)), float(train.y.std()) or 1.0


def _build_parameters(train: Data, settings: Settings, effort: Effort) -> dict[str, Any]:
    objective = select_objective(train, settings)
    if objective["objective"] in SHIFT_INVARIANT_OBJECTIVES and settings.keys() & _UNIT_DEPENDENT_SETTINGS:
        objective.pop("base_score", None)  # The target is not centred, so the library estimates it.
    # "dart" is the tree booster, whose dropout parameters take effect under either name.
    podium_keys = {*ENGINE_SETTINGS, "loss", "objective", "booster", "early_stopping_rounds"}
    native_parameters = {name: value for name, value in settings.items() if name not in podium_keys}
    if any(directions := select_directions(train, settings)):
        native_parameters["monotone_constraints"] = tuple(directions)
    return {"verbosity": 0, "nthread": effort.threads, "seed": effort.seed, **objective, **native_parameters}


def _convert_tree(tree: dict[str, Any], target: int) -> Tree:
    conditions = np.array(tree["split_conditions"], np.float32).astype(float)
    converted = build_tree(
        np.array(tree["left_children"]),
        np.array(tree["right_children"]),
        np.array(tree["split_indices"]),
        np.nextafter(conditions, -np.inf),  # XGBoost goes left where x < threshold, not x <= threshold.
        np.array(tree["default_left"]),
        conditions[:, None],
    )
    return replace(converted, target=target)
