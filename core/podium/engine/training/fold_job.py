"""The job that trains one fold of one trial."""

import time
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from importlib import import_module
from typing import override

import numpy as np
from threadpoolctl import threadpool_limits

from podium.arrays import Array
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.context.run_context import RunContext
from podium.engine.context.tree_kernels import LATENCY_LIMIT_KEY, load_run_kernels
from podium.engine.training.distillation import add_synthetic_rows
from podium.engine.training.encoding import encode_fold, screen_features
from podium.engine.training.parity import measure_export, measure_feature_seconds
from podium.engine.training.transforms import TargetTransform, choose_features, choose_rows
from podium.engine.training.trial import TEACHERS_SETTING, FoldResult, InferenceCost, Trial
from podium.expressions import Expr
from podium.models import Data, Scorer
from podium.onnx_graph import Graph

MAX_NOISY_VALID_ROWS = 2000
"""With more validation rows in a fold, its audit rows would barely change the rounds of a refit."""


@dataclass(frozen=True)
class FoldModel(Scorer):
    """One fold's exported model, whose outputs are probabilities or target values.

    Attributes:
        scorer: Emits the raw scores.
        formulas_key: The store key of the fitted expressions of the stage's features.
        feature_indexes: The features that are the columns of its matrix.
        transform: Converts the raw scores.
        has_hidden_factors: Whether `scorer` emits further columns for a stack.
    """

    scorer: Scorer
    formulas_key: str
    feature_indexes: list[int]
    transform: TargetTransform
    has_hidden_factors: bool

    @override
    def emit(self, graph: Graph, x: str) -> str:
        return self.transform.emit_inverse(graph, self.scorer.emit(graph, x), self.has_hidden_factors)

    def emit_from_columns(self, graph: Graph, formulas: Sequence[Expr]) -> str:
        """Add the model and its features to `graph`. `formulas` is the value of `formulas_key`."""
        features = _select_formulas(formulas, self.feature_indexes)
        return self.emit(graph, graph.matrix(features) if features else "")


@dataclass(frozen=True)
class FoldTrainer:
    """The function of a fold job. It saves a `FoldModel` in the store, and returns a `FoldResult`.

    Attributes:
        trial: The model, settings and stage.
        fold: The fold's index, which may be `Split.refit_fold`.
        limits: The job's limits, or its record in a replay.
        rounds: The trees or epochs of a refit, which has no validation rows for early stopping.
        measures_export: Whether to also check and time the export.
    """

    trial: Trial
    fold: int
    limits: JobLimits | RecordedLimits
    rounds: int | None
    measures_export: bool

    def __call__(self, context: RunContext) -> FoldResult:
        trial = self.trial
        model = context.registry.get("models", trial.model)
        with warnings.catch_warnings(action="ignore"):
            for module in model.requires:
                import_module(module)
        stage = context.get_stage(trial.stage_key)
        split = context.split
        encoding_start_time = time.time()
        encoded = encode_fold(context, trial.stage_key, self.fold, self.limits)
        start_time = time.time()
        start_cpu_time = time.process_time()
        examples = stage.known.examples
        valid_rows = stage.get_fold(split, self.fold).valid
        settings = {**model.defaults, **trial.settings, **({"rounds": self.rounds} if self.rounds else {})}
        seed = (context.seed * 1_000_003 + settings.get("seed", 0) * 1009) % (2**31 - 1000)
        feature_indexes = choose_features(stage.known.features, model, settings, seed)
        feature_indexes = screen_features(context, encoded, examples, feature_indexes, settings)
        features = [stage.known.features[index] for index in feature_indexes]
        transform = TargetTransform.from_settings(settings, examples, encoded.train_rows)

        def build_data(x: Array, rows: Array, mask: Array | None = None) -> Data:
            x = x if len(feature_indexes) == x.shape[1] else x[:, feature_indexes]
            if mask is not None and not mask.all():
                x = x[mask]
                rows = rows[mask]
            target = transform.compute_target(examples, rows)
            return Data(x, features, target, transform.compute_weight(examples, rows), rows, examples)

        is_training = choose_rows(examples, encoded.train_rows, settings, seed + self.fold)
        is_audit = split.audit[encoded.train_rows]
        if not len(valid_rows):
            stopping_data = None
        elif stage.member_keys and is_audit.any() and (is_training & ~is_audit).any():
            # The members stopped early on the tuning rows, so their scores are optimistic there; and the
            # stack is evaluated on this fold's tuning rows. It therefore stops on other folds' audit rows.
            stopping_data = build_data(encoded.train, encoded.train_rows, is_audit)
            is_training &= ~is_audit
        else:
            stopping_data = build_data(encoded.valid, valid_rows, ~split.audit[valid_rows])
        train_data = build_data(encoded.train, encoded.train_rows, is_training)
        effort = context.create_effort(self.limits, seed + self.fold)
        if settings.pop(TEACHERS_SETTING, None):
            formulas = _select_formulas(context.store.get(encoded.formulas_key), feature_indexes)
            train_data = add_synthetic_rows(context, trial, self.fold, train_data, formulas)
        fit_start_time = time.time()
        with _allow_blas_threads(effort.threads):
            trained = model.fit(train_data, stopping_data, settings, effort)
        fit_seconds = time.time() - fit_start_time

        parity_data = build_data(encoded.parity, split.parity_rows)
        expected = transform.invert_scores(trained.predict(parity_data))
        predictions = expected[:0]
        refit_rounds = None
        if stopping_data:
            valid_data = build_data(encoded.valid, valid_rows)
            predictions = transform.invert_scores(trained.predict(valid_data))
            # A stack stops early on other rows than its validation rows.
            is_noisy = len(valid_rows) <= MAX_NOISY_VALID_ROWS and not stage.member_keys
            refit_rounds = trained.select_refit_rounds(valid_data) if is_noisy else None
        if non_finite_count := np.count_nonzero(~np.isfinite(predictions)):
            raise ValueError(
                f"Model {trial.model!r} predicted NaN or an infinity {non_finite_count} times in fold "
                f"{self.fold + 1}, expected finite values."
            )
        has_hidden_factors = expected.shape[1] > examples.width
        fold_model = FoldModel(
            trained.export(), encoded.formulas_key, feature_indexes, transform, has_hidden_factors
        )
        context.store.put(trial.get_model_key(self.fold), fold_model)
        seconds = time.time() - start_time
        cpu_seconds = time.process_time() - start_cpu_time
        cost = None
        if self.measures_export:
            cost = _measure_cost(context, fold_model, parity_data, expected, trained.tolerance)
        return FoldResult(
            trial=trial,
            fold=self.fold,
            valid_predictions=predictions,
            parity_predictions=expected,
            rounds=trained.rounds,
            tolerance=trained.tolerance,
            seconds=seconds,
            cost=cost,
            limits=RecordedLimits.from_effort(effort, self.limits.max_rows),
            requested_rounds=self.rounds,
            cpu_seconds=cpu_seconds,
            overhead_seconds=start_time + seconds - encoding_start_time - fit_seconds,
            refit_rounds=refit_rounds,
        )


def _select_formulas(formulas: Sequence[Expr], indexes: list[int]) -> list[Expr]:
    return [formulas[index] for index in indexes]


def _measure_cost(
    context: RunContext, model: FoldModel, data: Data, expected: Array, tolerance: float
) -> InferenceCost:
    """Check and time the export of `model`. Under a latency limit, also time its features."""
    load_run_kernels(context)
    cost = measure_export(model, data, expected, tolerance)
    if not model.feature_indexes or LATENCY_LIMIT_KEY not in context.store:
        return cost
    formulas = _select_formulas(context.store.get(model.formulas_key), model.feature_indexes)
    return replace(cost, feature_seconds=measure_feature_seconds(formulas, data.examples.feed(data.rows[:1])))


def _allow_blas_threads(thread_count: int) -> AbstractContextManager[object]:
    """Return a context in which NumPy uses `thread_count` threads. A worker's default is one."""
    return threadpool_limits(thread_count, "blas") if thread_count > 1 else nullcontext()
