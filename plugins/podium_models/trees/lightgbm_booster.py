"""Trains a LightGBM booster round by round, and converts its trees for export."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, override

import numpy as np

from podium.arrays import Array, find_runs
from podium.effort import Effort
from podium.errors import InputError
from podium.models import Data, Scorer, Settings, Trained
from podium.trees import Forest, PackedTrees, Tree
from podium_models.library_parameters import is_set_by_task
from podium_models.links import (
    CHECKED_ROW_COUNT,
    LinkFunction,
    OutputLink,
    check_probabilities,
    compute_target_offset,
)
from podium_models.losses import compute_validation_loss
from podium_models.trees.boosting import DEFAULT_ROUNDS, MAX_ROUNDS, EarlyStopping
from podium_models.trees.compiled_predictions import predict_fastest
from podium_models.trees.lightgbm_dart import train_dart
from podium_models.trees.lightgbm_datasets import reuse_dataset
from podium_models.trees.lightgbm_parameters import (
    RANKING_OBJECTIVES,
    SHIFT_INVARIANT_OBJECTIVES,
    build_parameters,
    get_boosting_type,
    normalize_parameters,
)
from podium_models.trees.rate_schedule import RateSchedule

MIN_COMPILED_ROWS = 500
ZERO_THRESHOLD = float(np.float32(1e-35))
"""LightGBM reads any feature value within this distance of 0 as 0."""
REFIT_CHECKPOINT_COUNT = 8
_RESCORED_OBJECTIVES = ("regression", "regression_l1", "huber", "quantile", "binary", "multiclass")
"""The objectives whose raw scores `compute_validation_loss` can evaluate."""
_LINK_FUNCTIONS: dict[str, LinkFunction] = {
    "poisson": "exp",
    "gamma": "exp",
    "tweedie": "exp",
    "cross_entropy": "sigmoid",
    "cross_entropy_lambda": "softplus",
    "multiclassova": "log_sigmoid",
}


@dataclass(frozen=True)
class CustomLoss:
    """A loss that LightGBM lacks.

    Attributes:
        compute_derivatives: Maps the raw training scores, [N], to weighted gradients and Hessians, each [N].
        compute_validation_loss: Maps the raw validation scores to a loss, where lower is better.
    """

    compute_derivatives: Callable[[Array], tuple[Array, Array]]
    compute_validation_loss: Callable[[Array], float]


def train_booster(
    train: Data, valid: Data | None, settings: Settings, effort: Effort, custom_loss: CustomLoss | None = None
) -> TrainedLightGBM:
    """Train LightGBM in this process.

    Args:
        train: The training rows.
        valid: The rows for early stopping, or None to train `settings["rounds"]` rounds.
        settings: The model's settings, which may hold aliases.
        effort: Gives the deadline, seed and thread count.
        custom_loss: Replaces the setting "loss". The setting "objective" overrides it.

    Returns:
        The model at its best round.

    Raises:
        InputError: The objective or the metric is invalid, or a setting cannot be exported.
    """
    import lightgbm

    settings = normalize_parameters(settings)
    loss = None if "objective" in settings else custom_loss
    parameters = build_parameters(train, settings, effort, has_custom_loss=bool(loss))
    offset = select_target_offset(train, parameters)
    dataset = _build_dataset(train, parameters, None, offset)
    objective = (lambda scores, _: loss.compute_derivatives(scores)) if loss else None
    is_classifier = bool(train.examples.classes)
    if get_boosting_type(settings) == "dart":
        booster = train_dart(dataset, parameters, settings.get("rounds", DEFAULT_ROUNDS), effort, objective)
        return TrainedLightGBM(
            booster, max(1, booster.current_iteration()), effort.threads, is_classifier, offset
        )
    dataset = reuse_dataset(dataset)
    booster = lightgbm.Booster(parameters, dataset)
    if valid is not None:
        booster.add_valid(_build_dataset(valid, parameters, dataset, offset), "valid")
    metric = loss and (lambda scores, _: ("custom", loss.compute_validation_loss(scores), False))
    learning_rate = parameters.get("learning_rate", 0.1)
    stopping = EarlyStopping(train.examples, learning_rate, settings.get("early_stopping_round"))
    max_rounds = settings.get("rounds", MAX_ROUNDS if valid else DEFAULT_ROUNDS)
    adapts_rate = not loss and _can_adapt_rate(train, settings, effort)
    schedule = RateSchedule(learning_rate, settings.get("rounds"), effort if adapts_rate else None)
    for round_count in range(1, max_rounds + 1):
        has_converged = booster.update(fobj=objective) and not parameters.get("extra_trees")
        schedule.record_round()
        if schedule.rate != learning_rate:
            learning_rate = schedule.rate
            booster.reset_parameter({"learning_rate": learning_rate})
        if valid:
            if not (evaluations := booster.eval_valid(metric)):
                raise InputError(f"metric = {parameters['metric']!r} is not a LightGBM metric. Remove it.")
            value, higher_is_better = evaluations[0][2:4]
            stopping.record_loss(round_count, -value if higher_is_better else value)
        if (
            has_converged
            or ("rounds" in settings and schedule.count_nominal_rounds(round_count) >= max_rounds)
            or (valid and stopping.has_stalled(round_count))
            or effort.should_stop("boosting_round")
        ):
            break
    best_round = min(stopping.best_round if valid else round_count, booster.current_iteration())
    best_round = max(1, best_round)
    nominal_rounds = schedule.count_nominal_rounds(best_round)
    return TrainedLightGBM(booster, nominal_rounds, effort.threads, is_classifier, offset, best_round)


def _can_adapt_rate(train: Data, settings: Settings, effort: Effort) -> bool:
    """Return whether the learning rate may follow the deadline. The task's own values are kept."""
    fixed_keys = (
        key
        for key in settings.keys() & {"learning_rate", "rounds"}
        if is_set_by_task(train.examples, settings, key, normalize_parameters)
    )
    return get_boosting_type(settings) == "gbdt" and effort.cluster is None and not any(fixed_keys)


def select_target_offset(train: Data, parameters: Settings) -> float:
    """Return the amount to subtract from the target of `train`, which LightGBM stores as float32.

    It is 0 unless the objective in `parameters` gives the same trees for a shifted target.
    """
    if parameters["objective"] not in SHIFT_INVARIANT_OBJECTIVES or parameters.get("reg_sqrt"):
        return 0.0
    return compute_target_offset(train)


@dataclass
class TrainedLightGBM(Trained):
    """A trained LightGBM model.

    Attributes:
        booster: The `lightgbm.Booster`.
        rounds: The number of its rounds to use, unless `iteration_count` is set.
        threads: The thread count for prediction.
        is_classifier: Whether `predict` returns logits.
        offset: The amount that was subtracted from the target.
        iteration_count: The rounds to use. It is below `rounds` if the deadline raised the learning rate.
    """

    booster: Any
    rounds: int = 1
    threads: int = 1
    is_classifier: bool = False
    offset: float = 0.0
    iteration_count: int | None = None

    @override
    def predict(self, data: Data) -> Array:
        if not self.is_classifier:
            return self._predict_scores(data.x) + self.offset
        logits = self._link.apply(self._predict_scores(data.x, raw_score=True))
        if self._header["objective"].split()[0] not in RANKING_OBJECTIVES:
            sample = slice(CHECKED_ROW_COUNT)
            check_probabilities(logits[sample], self._predict_with_library(data.x[sample]))
        return logits

    @override
    def export(self) -> Scorer:
        return replace(self._link, offset=self.offset).attach(self._forest)

    @override
    def select_refit_rounds(self, valid: Data) -> int:
        objective = self._header["objective"].split()[0]
        is_sum = self._link == OutputLink("identity", 1.0) and objective in _RESCORED_OBJECTIVES
        # Without further trees there is no choice, and with an adapted rate trees do not equal rounds.
        if not is_sum or not self.rounds == self.iteration_count < self.booster.current_iteration():
            return self.rounds
        counts = np.linspace(self.rounds / 2, self.booster.current_iteration(), REFIT_CHECKPOINT_COUNT)
        scores = np.full((len(valid.x), 1), self.offset)
        losses = {}
        for start, stop in pairwise([0, *np.union1d(np.ceil(counts).astype(int), self.rounds).tolist()]):
            terms = self.booster.predict(valid.x, start, stop - start, True, num_threads=self.threads)
            scores = scores + terms.reshape(len(valid.x), -1)
            losses[stop] = compute_validation_loss(valid, scores)
        return min(losses, key=losses.__getitem__)

    def _predict_scores(self, x: Array, raw_score: bool = False) -> Array:
        predict = partial(self._predict_with_library, raw_score=raw_score)
        if "average_output" in self._header or not (raw_score or self._link == OutputLink("identity", 1.0)):
            return predict(x)
        return predict_fastest(x, MIN_COMPILED_ROWS, lambda rows: self._forest.sum_leaves(rows), predict)

    @cached_property
    def _forest(self) -> Forest:
        # The text format holds every double exactly, and parses much faster than the JSON dump.
        text = self.booster.model_to_string(self.iteration_count or self.rounds).split("end of trees")[0]
        width = self.booster.num_model_per_iteration()
        return Forest(_parse_trees(text, width), width)

    def _predict_with_library(self, x: Array, raw_score: bool = False) -> Array:
        scores = self.booster.predict(
            x,
            raw_score=raw_score,
            num_iteration=self.iteration_count or self.rounds,
            num_threads=self.threads,
        )
        return scores.reshape(len(x), -1)

    @cached_property
    def _header(self) -> dict[str, str]:
        """The fields before the first tree of the saved model. A custom loss has no objective."""
        lines = self.booster.model_to_string(num_iteration=1).split("\n\n")[0].splitlines()
        return {"objective": "custom"} | dict(line.partition("=")[::2] for line in lines)

    @cached_property
    def _link(self) -> OutputLink:
        """The map from the sum of the trees to logits, or to the library's prediction of a value."""
        objective, *options = self._header["objective"].split()
        function = "signed_square" if "sqrt" in options else _LINK_FUNCTIONS.get(objective, "identity")
        scale = 1 / self.rounds if "average_output" in self._header else 1.0
        for option in options:
            if option.startswith("sigmoid:"):
                scale *= float(option.removeprefix("sigmoid:"))
        return OutputLink("identity" if self.is_classifier and function == "sigmoid" else function, scale)


def _build_dataset(data: Data, parameters: dict[str, Any], reference: Any, offset: float) -> Any:
    import lightgbm

    query_sizes = None
    if parameters["objective"] in RANKING_OBJECTIVES and data.examples.query is not None:
        query_sizes = find_runs(data.examples.query[data.rows])[1]
    initial_scores = None
    if data.initial_scores is not None:
        initial_scores = data.initial_scores.ravel(order="F") - offset
    return lightgbm.Dataset(
        data.x,
        data.y - offset,
        weight=data.weight,
        group=query_sizes,
        init_score=initial_scores,
        reference=reference,
        params=parameters,
    )


def _parse_trees(text: str, width: int) -> PackedTrees:
    def parse_field(name: str, dtype: type = np.int32) -> Array:
        return np.fromstring(" ".join(re.findall(f"\n{name}=(.*)", text)).strip(), dtype, sep=" ")

    threshold = parse_field("threshold", float)
    threshold[threshold == -ZERO_THRESHOLD] = np.nextafter(-ZERO_THRESHOLD, -1)  # That value reads as 0.
    decision_type = parse_field("decision_type")
    # Bits 2 and 3 hold the missing value type. Where training had no NaN, LightGBM reads NaN as 0.
    missing_left = np.where(decision_type >> 2 == 2, decision_type & 2 > 0, threshold >= 0)
    nodes = Tree(
        parse_field("split_feature"),
        threshold,
        parse_field("left_child"),
        parse_field("right_child"),
        missing_left,
        parse_field("leaf_value", float),
    )
    leaf_counts = parse_field("num_leaves")
    return PackedTrees(nodes, leaf_counts, np.arange(len(leaf_counts)) % width)
