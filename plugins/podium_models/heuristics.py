"""Heuristics that several models use to choose their settings and features."""

import numpy as np

from podium.examples import Examples
from podium.features import Feature
from podium.models import Knob

MAX_ORDINAL_LEVELS = 32
MANY_CLASSES = 12
MAX_PLAIN_ROWS = 100_000
MAX_SMALL_ROWS = 3000
MIN_MEDIUM_ROWS = 10_000
LOSS_KEYS = {"loss", "objective", "loss_function"}
MIN_SKEWNESS = 0.8
MIN_SAMPLED_COLUMNS = 12
TREE_FEATURE_TAGS = ["search", "autocross"]
"""The tags of features that were selected for tree models."""


def check_row_limit(examples: Examples, max_row_count: int) -> str | None:
    """Return a reason to skip a model on over `max_row_count` examples, unless the task lists its models."""
    if examples.task.models is None and len(examples) > max_row_count:
        return (
            f"{len(examples):,} examples exceed its limit of {max_row_count:,}; list it in `models` to run it"
        )
    return None


def has_few_rows(examples: Examples) -> bool:
    """Return whether `examples` has under 50 rows per column, so that models need more regularization."""
    return len(examples) < 50 * len(examples.roles)


def has_many_classes(examples: Examples) -> bool:
    """Return whether a booster, with one tree for each class, costs far more than a network or a kernel."""
    return examples.width >= MANY_CLASSES


def is_plain_table(examples: Examples) -> bool:
    """Return whether `examples` resemble the tables on which bench/trial_store learns recipes and ranks."""
    task = examples.task
    return (
        task.kind == "table"
        and examples.time is None
        and examples.query is None
        and not (task.tables or has_many_classes(examples))
        and len(examples) < MAX_PLAIN_ROWS
    )


def suits_kernel(examples: Examples) -> bool:
    """Return whether a kernel may lead on `examples`. Trees do on large, noisy or categorical tables."""
    max_row_count = 12_000 if examples.problem == "binary" else 50_000
    return len(examples) < max_row_count and bool(examples.named("number"))


def has_many_columns(examples: Examples) -> bool:
    """Return whether a sample of the columns of `examples` is likely to keep most of the signal."""
    return len(examples.roles) >= MIN_SAMPLED_COLUMNS


def has_imbalanced_classes(examples: Examples) -> bool:
    """Return whether `examples` has a class with under half of an equal share of the rows."""
    if not examples.classes:
        return False
    return bool(np.bincount(examples.target.astype(int)).min() < 0.5 * len(examples) / len(examples.classes))


def has_skewed_target(examples: Examples) -> bool:
    """Return whether `examples` are a table's, with a positive, right-skewed target and a symmetric loss."""
    if examples.task.kind != "table" or examples.classes or examples.metric.loss not in ("l2", "l1"):
        return False
    # A loss that the task names, such as Poisson, may not accept the transformed target.
    if any(settings.keys() & LOSS_KEYS for settings in examples.task.settings.values()):
        return False
    target = examples.target
    return bool(
        target.min() > 0 and np.mean((target - target.mean()) ** 3) > MIN_SKEWNESS * target.std() ** 3
    )


BALANCE_KNOB = Knob("balance", (0.0, 0.5, 1.0), default=0.0, applies=has_imbalanced_classes)
POWER_KNOB = Knob("power", (0.0, 0.4, 1.0), default=1.0, applies=has_skewed_target)
COLUMN_SHARE_KNOB = Knob("column_share", (0.6, 0.8, 1.0), default=1.0, applies=has_many_columns)
ROW_SHARE_KNOB = Knob("row_share", (0.8, 1.0), default=1.0)


def is_high_cardinality(feature: Feature) -> bool:
    """Return whether `feature` is a high-cardinality category code, whose order carries no information."""
    return feature.levels > MAX_ORDINAL_LEVELS


def suggest_training_settings(examples: Examples, epoch_multiplier: int = 1) -> dict[str, int]:
    """Suggest a network's training length: more rows get fewer epochs and larger batches.

    Args:
        examples: The training examples.
        epoch_multiplier: Multiplies the epoch count.

    Returns:
        The settings "epochs" and "batch_size".
    """
    row_count = len(examples)
    epochs = min(40, max(3, round(16 * (row_count / 12_000) ** -0.5)))
    batch_size = 64 if row_count < 700 else 128 if row_count < 2000 else 256 if row_count < 50_000 else 512
    return {"epochs": epoch_multiplier * epochs, "batch_size": batch_size}
