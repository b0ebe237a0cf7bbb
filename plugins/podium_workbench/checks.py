"""Checks of a task's input columns: target leaks, duplicates, entities across folds, and drift.

Each check takes the training `examples`, their `folds` and an `effort`, and yields one message per finding.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows, sample_by_stride, take_rows
from podium.effort import Effort
from podium.examples import Examples
from podium.folds import Fold
from podium.parsing import MISSING_SPELLINGS

SAMPLE_ROWS = 10_000
ADVERSARIAL_ROWS = 4000
MIN_ROWS = 50
MAX_COLUMNS = 300
MAX_CLASSES = 20
BIN_COUNT = 50
MAX_EXPLAINED_VARIANCE = {"regression": 0.95, "binary": 0.8, "multiclass": 0.9}
"""The fraction of the target's variance that one column may explain without being reported."""
MIN_DUPLICATE_FRACTION = 0.02
MIN_ENTITIES = 20
MAX_DRIFT_AUC = 0.6


def find_target_leaks(examples: Examples, folds: Sequence[Fold], effort: Effort) -> Iterator[str]:
    """Yield a message for each column of `examples` that alone nearly determines the target."""
    rows = _sample_indices(len(examples), SAMPLE_ROWS)
    targets = _build_target_matrix(examples, rows)
    for name, values in (
        take_rows(_get_input_columns(examples), rows).items() if len(rows) >= MIN_ROWS else ()
    ):
        if (fraction := _compute_explained_variance(_bin_values(values), targets)) > MAX_EXPLAINED_VARIANCE[
            examples.problem
        ]:
            yield (
                f"Column {name!r} alone explains {fraction:.0%} of the target. "
                "If it is not known when a prediction is needed, list it in `ignore`."
            )


def find_duplicate_rows(examples: Examples, folds: Sequence[Fold], effort: Effort) -> Iterator[str]:
    """Yield a message if more test rows occur in the training `examples` than shuffled columns would give."""
    train, test = _get_train_and_test(examples)
    if not test:
        return
    train_hashes = _hash_rows(train)
    rng = np.random.default_rng(0)
    shuffled = {name: rng.permutation(values) for name, values in test.items()}
    fraction, shuffled_fraction = (
        pd.Index(_hash_rows(rows)).isin(train_hashes).mean() for rows in (test, shuffled)
    )
    if fraction > MIN_DUPLICATE_FRACTION + 2 * shuffled_fraction:
        yield (
            f"{fraction:.0%} of the test's rows also occur in training. "
            "A test score will reward memorisation, and overstate the performance on new rows."
        )


def find_entities_across_folds(examples: Examples, folds: Sequence[Fold], effort: Effort) -> Iterator[str]:
    """Yield a message for each entity key that `folds` share, although the test's entities are new."""
    fold = folds[-1]
    _, test = _get_train_and_test(examples)
    if examples.group is not None and np.isin(examples.group[fold.valid], examples.group[fold.train]).any():
        yield (
            f"The validator puts a value of group={examples.task.group!r} in both training and validation. "
            "Choose another validator."
        )
    for name, values in _get_input_columns(examples).items():
        if (
            name == examples.task.time
            or not _is_entity_key(values)
            or _compute_seen_fraction(values[fold.valid], values[fold.train]) < 0.6
        ):
            continue
        if test and (seen_fraction := _compute_seen_fraction(test[name], values)) < 0.2:
            reason = f"only {seen_fraction:.0%} of the test's rows have a value that training has"
        elif not test and _is_target_determined_by_entity(examples, values):
            reason = "its rows have much the same target"
        else:
            continue
        yield (
            f"Values of {name!r} straddle the folds, and {reason}. "
            f'To validate on new ones, set group = "{name}".'
        )


def find_drift(examples: Examples, folds: Sequence[Fold], effort: Effort) -> Iterator[str]:
    """Yield a message if adversarial validation separates the test from the training `examples`."""
    train, test = _get_train_and_test(examples)
    # In a task with a `time`, dates are expected to differ.
    names = [
        n
        for n in test
        if not (examples.task.time and (n == examples.task.time or examples.roles[n] == "time"))
    ]
    if not names or (size := min(len(examples), count_rows(test), ADVERSARIAL_ROWS)) < MIN_ROWS:
        return
    train_sample, test_sample = (
        take_rows(rows, _sample_indices(count_rows(rows), size)) for rows in (train, test)
    )
    x = np.column_stack(
        [_encode_ordinal(np.concatenate([train_sample[name], test_sample[name]])) for name in names]
    )
    auc, gains = _fit_adversarial_classifier(x, np.repeat([0, 1], size))
    if auc > MAX_DRIFT_AUC + 1 / np.sqrt(size):
        top_columns = [
            repr(names[index]) for index in np.argsort(-gains)[:3] if gains[index] >= 0.2 * gains.max()
        ]
        yield (
            f"A model tells the test from training with AUC {auc:.2f}, mostly by {', '.join(top_columns)}. "
            "Validation may not reflect the test: consider `time`, `group` or `ignore`."
        )


def _fit_adversarial_classifier(x: Array, is_test: Array) -> tuple[float, Array]:
    """Return the validation AUC, on every third row, and each column's gain."""
    import lightgbm

    is_valid = np.arange(len(x)) % 3 == 0
    parameters = {
        "objective": "binary",
        "metric": "auc",
        "num_leaves": 8,
        "learning_rate": 0.3,
        "max_bin": 63,
    }
    parameters |= {"min_data_in_leaf": 10, "num_threads": 1, "force_col_wise": True, "verbose": -1}
    data = lightgbm.Dataset(x[~is_valid], is_test[~is_valid])
    booster = lightgbm.train(
        parameters, data, 20, valid_sets=[data.create_valid(x[is_valid], is_test[is_valid])]
    )
    return booster.best_score["valid_0"]["auc"], booster.feature_importance("gain")


def _get_input_columns(examples: Examples) -> Rows:
    """Return the columns that a request supplies, without those that the domain derives."""
    input_names = {column.name for column in examples.inputs}
    names = [name for name in examples.named("number", "category", "time", "text") if name in input_names]
    return {name: _normalize_spellings(examples.columns[name]) for name in names[:MAX_COLUMNS]}


def _normalize_spellings(values: Array) -> Array:
    """Return `values` as models read them: "TRUE" equals "True", and "NA" is missing."""
    if values.dtype != object:
        return values
    codes, distinct = pd.factorize(values)
    canonical = dict.fromkeys(MISSING_SPELLINGS, "") | {
        change_case(word): word for word in ("true", "false") for change_case in (str.title, str.upper)
    }
    return np.array([canonical.get(value, value) for value in distinct], object)[codes]


def _get_train_and_test(examples: Examples) -> tuple[Rows, Rows]:
    train = _get_input_columns(examples)
    test = examples.test_sample
    return train, {name: _normalize_spellings(test[name]) for name in train} if test and count_rows(
        test
    ) else {}


def _sample_indices(count: int, max_count: int) -> Array:
    return np.random.default_rng(0).permutation(count)[:max_count]


def _build_target_matrix(examples: Examples, rows: Array) -> Array:
    """Return ranks [N, 1] for a regression, which resist outliers; else one-hot frequent classes."""
    target = examples.target[rows]
    if not examples.classes:
        return pd.Series(target).rank().to_numpy()[:, None]
    return 1.0 * (target[:, None] == np.argsort(-np.bincount(target.astype(int)))[:MAX_CLASSES])


def _bin_values(values: Array) -> Array:
    codes, distinct = pd.factorize(values, use_na_sentinel=False)
    if values.dtype == object or len(distinct) <= BIN_COUNT:
        return codes
    edges = np.nanquantile(
        values, np.linspace(0, 1, min(BIN_COUNT, len(values) // 8) + 1)[1:-1], method="lower"
    )
    return np.where(np.isnan(values), BIN_COUNT, edges.searchsorted(values))


def _compute_explained_variance(codes: Array, targets: Array) -> float:
    """Return the R² of predicting `targets` by the leave-one-out mean of each code."""
    centred = targets - targets.mean(axis=0)
    other_counts = np.bincount(codes)[codes, None] - 1
    totals = np.column_stack([np.bincount(codes, column) for column in centred.T])[codes]
    errors = centred - (totals - centred) / np.maximum(other_counts, 1)
    return float(1 - (errors**2).sum() / (centred**2).sum()) if centred.any() else 0.0


def _hash_rows(rows: Rows) -> Array:
    return pd.util.hash_pandas_object(pd.DataFrame(rows, copy=False), index=False).to_numpy()


def _is_entity_key(values: Array) -> bool:
    distinct = pd.unique(sample_by_stride(values, SAMPLE_ROWS))
    is_discrete = values.dtype == object or bool((distinct == np.floor(distinct)).all())
    return is_discrete and len(distinct) >= MIN_ENTITIES


def _compute_seen_fraction(values: Array, known_values: Array) -> float:
    return float(pd.Index(values, values.dtype).isin(pd.unique(known_values)).mean())


def _is_target_determined_by_entity(examples: Examples, values: Array) -> bool:
    """Return whether `values` explain the target as identities, beyond their magnitude."""
    targets = _build_target_matrix(examples, np.arange(len(examples)))
    explained_by_magnitude = (
        0 if values.dtype == object else _compute_explained_variance(_bin_values(values), targets)
    )
    codes, distinct = pd.factorize(values)
    return (
        len(distinct) > 2 * BIN_COUNT
        and _compute_explained_variance(codes, targets) > 0.4 + explained_by_magnitude
    )


def _encode_ordinal(values: Array) -> Array:
    """Return `values` as numbers. Categories are ordered by frequency and then by name."""
    if values.dtype != object:
        return np.clip(values, -1e30, 1e30)
    codes = pd.factorize(values, sort=True)[0]
    return np.bincount(codes)[codes] + codes / (codes.max() + 1)
