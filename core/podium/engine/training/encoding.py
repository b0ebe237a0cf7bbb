"""A fold's feature matrices, computed once and shared by all trials on the stage."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from podium.arrays import Array, take_rows
from podium.correlation import compute_relevance
from podium.engine.context.feature_stage import FeatureStage
from podium.engine.context.job_limits import JobLimits, RecordedLimits
from podium.engine.context.job_store import MATRIX_KEY_PREFIX
from podium.engine.context.run_context import RunContext
from podium.engine.context.split import Split
from podium.engine.context.subsampling import count_units, sample_units
from podium.engine.context.training_cost import count_screened_features
from podium.examples import Examples
from podium.expressions import Evaluator
from podium.features import encode_features, evaluate_matrix
from podium.models import Settings

BYTES_PER_VALUE = 64
"""A job's memory for each value of its training matrix, including the copies that libraries make."""


@dataclass(frozen=True)
class EncodedFold:
    """The float32 matrices of one fold.

    Attributes:
        formulas_key: The store key of the features' fitted expressions.
        train_rows: [N], the example indexes of `train`: the fold's, or as many as fit in memory.
        train: [N, features].
        valid: [validation rows, features].
        parity: [parity rows, features].
    """

    formulas_key: str
    train_rows: Array
    train: Array
    valid: Array
    parity: Array


def estimate_fold_memory(stage: FeatureStage, split: Split, fold: int) -> int:
    """Return the bytes needed to train on all rows of `fold` of `split`, with the features of `stage`."""
    return BYTES_PER_VALUE * max(len(stage.known.features) * len(stage.get_fold(split, fold).train), 1)


def encode_fold(
    context: RunContext, stage_key: str, fold: int, limits: JobLimits | RecordedLimits
) -> EncodedFold:
    """Return a fold's matrices, from the store if an earlier job computed them.

    Args:
        context: The run's context.
        stage_key: The store key of the feature stage.
        fold: The fold's index.
        limits: Training rows that exceed its `memory` or its `max_rows` are subsampled.
    """
    stage = context.get_stage(stage_key)
    examples = stage.known.examples
    indexes = stage.get_fold(context.split, fold)
    rows = indexes.train
    fraction = limits.memory / estimate_fold_memory(stage, context.split, fold)
    if (fraction := min(fraction, (limits.max_rows or math.inf) / len(rows))) < 1:
        rows = sample_units(examples, rows, max(1, int(fraction * count_units(examples, rows))))
    name = f"{stage_key}-{fold}-{len(rows)}"
    if MATRIX_KEY_PREFIX + name not in context.store:
        formulas, train, valid = encode_features(
            stage.known.features, examples, rows, indexes.valid, _get_evaluator(examples)
        )
        parity_columns = take_rows(examples.columns, context.split.parity_rows) | stage.parity_columns
        parity = evaluate_matrix(formulas, parity_columns)
        encoded = EncodedFold(f"formulas-{name}", rows, train, valid, parity)
        context.store.put(encoded.formulas_key, formulas)
        context.store.put(MATRIX_KEY_PREFIX + name, encoded)
    return context.store.get(MATRIX_KEY_PREFIX + name)


def screen_features(
    context: RunContext, encoded: EncodedFold, examples: Examples, indexes: list[int], settings: Settings
) -> list[int]:
    """Return the ascending indexes of the features that are most associated with the training rows' target.

    Args:
        context: Its store shares the features' relevance between trials.
        encoded: The fold's matrices.
        examples: Supplies the target.
        indexes: The features to choose from.
        settings: "top_features" is the number to keep. By default, only very many features are screened.
    """
    count = settings.get("top_features") or count_screened_features(len(indexes))
    if count >= len(indexes):
        return indexes
    key = f"{MATRIX_KEY_PREFIX}relevance-{encoded.formulas_key}"
    if key not in context.store:
        target = examples.target[encoded.train_rows]
        context.store.put(key, compute_relevance(encoded.train, target, examples.width))
    relevance = context.store.get(key)[indexes]
    return sorted(indexes[index] for index in np.argsort(-relevance, kind="stable")[:count])


@lru_cache(maxsize=2)
def _get_evaluator(examples: Examples) -> Evaluator:
    """Return a cached evaluator, so that the folds of one stage share its category codes."""
    return Evaluator(examples.columns)
