"""Group AUC, the calibration error, and the report's sections on clicks."""

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.errors import InputError
from podium.metrics import Metric
from podium.results import Section
from podium_table.metrics import auc

BIN_COUNT = 10
MAX_POSITIONS = 50


def group_auc(
    truth: Array,
    prediction: Array,
    group: Array | None = None,
    query: Array | None = None,
    weight: Array | None = None,
) -> float:
    """Return the mean of the groups' AUCs, weighted by impressions. Single-class groups are skipped.

    Args:
        truth: Labels [N], 0 or 1.
        prediction: Scores [N].
        group: User codes [N].
        query: Query codes [N], used if `group` is None.
        weight: Row weights [N].

    Returns:
        The AUC, or NaN if no group has both classes.
    """
    keys = query if group is None else group
    if keys is None or prediction.ndim > 1:
        raise InputError(
            "metric='group_auc' needs 2 classes and a user column, got predictions of shape "
            f"{prediction.shape} and {'no' if keys is None else 'a'} user column. "
            "Set `group` or `query`, or use auc."
        )
    order = np.lexsort((prediction, keys))
    is_first = np.diff(keys[order], prepend=-np.inf) != 0
    tie_starts = np.flatnonzero(is_first | (np.diff(prediction[order], prepend=-np.inf) != 0))
    row_weight = np.ones(len(order)) if weight is None else weight[order]
    positive, negative = (
        np.add.reduceat(row_weight * (truth[order] == label), tie_starts) for label in (1, 0)
    )
    group_index = np.cumsum(is_first[tie_starts]) - 1
    negatives_before = np.cumsum(negative) - negative
    negatives_below = negatives_before - negatives_before[is_first[tie_starts]][group_index] + negative / 2
    concordant, clicks, non_clicks = (
        np.bincount(group_index, values) for values in (positive * negatives_below, positive, negative)
    )
    has_both_classes = clicks * non_clicks > 0
    if not has_both_classes.any():
        return np.nan
    return float(
        np.average(
            concordant[has_both_classes] / (clicks * non_clicks)[has_both_classes],
            weights=(clicks + non_clicks)[has_both_classes],
        )
    )


def calibration(truth: Array, prediction: Array, weight: Array | None = None) -> float:
    """Return the mean absolute error between predicted and observed click rates, over ten quantile bins.

    Args:
        truth: Labels [N], 0 or 1.
        prediction: Probabilities [N].
        weight: Row weights [N].
    """
    if prediction.ndim > 1:
        raise InputError(f"metric='calibration' needs 2 classes, got {prediction.shape[1]}. Use logloss.")
    bins = _compute_calibration_bins(truth, prediction, weight)
    return float(np.average(abs(bins["predicted"] - bins["observed"]), weights=bins["weight"]))


def _compute_calibration_bins(truth: Array, prediction: Array, weight: Array | None) -> pd.DataFrame:
    row_weight = np.ones(len(truth)) if weight is None else weight
    bin_index = np.searchsorted(np.quantile(prediction, np.arange(1, BIN_COUNT) / BIN_COUNT), prediction)
    total, predicted, observed = (
        np.bincount(bin_index, row_weight * values) for values in (1, prediction, truth)
    )
    rates = {"predicted": predicted[total > 0], "observed": observed[total > 0]}
    return pd.DataFrame(
        {name: sums / total[total > 0] for name, sums in rates.items()} | {"weight": total[total > 0]}
    )


def build_click_sections(
    truth: Array, prediction: Array, weight: Array | None, users: Array | None, positions: Array | None
) -> list[Section]:
    """Return the report's sections on calibration and, if there are positions, on AUC by position.

    Args:
        truth: Labels [N], 0 or 1.
        prediction: Probabilities [N].
        weight: Row weights [N].
        users: User codes [N], for group AUC.
        positions: Display positions [N], with NaN for missing.
    """
    ratio = np.average(prediction, weights=weight) / max(np.average(truth, weights=weight), 1e-15)
    text = f"Predicted clicks are {ratio:.3f} times those observed. "
    text += f"The calibration error is {calibration(truth, prediction, weight):.4f}."
    if users is not None:
        text += f" Group AUC is {group_auc(truth, prediction, users, weight=weight):.4f}."
    sections = [
        Section(
            "Click rates",
            text,
            _compute_calibration_bins(truth, prediction, weight).drop(columns="weight"),
            "line",
        )
    ]
    return (
        sections
        if positions is None
        else [*sections, _build_position_section(truth, prediction, weight, positions)]
    )


def _build_position_section(
    truth: Array, prediction: Array, weight: Array | None, positions: Array
) -> Section:
    row_weight = np.ones(len(truth)) if weight is None else weight
    table_rows = []
    for position in np.unique(positions[~np.isnan(positions)])[:MAX_POSITIONS]:
        if row_weight[is_selected := positions == position].any():
            rates = [
                np.average(values[is_selected], weights=row_weight[is_selected])
                for values in (truth, prediction)
            ]
            table_rows.append(
                [
                    position,
                    is_selected.sum(),
                    *rates,
                    auc(truth[is_selected], prediction[is_selected], row_weight[is_selected]),
                ]
            )
    overall = group_auc(truth, prediction, np.nan_to_num(positions, nan=-1), weight=weight)
    return Section(
        "AUC by position",
        "Position bias cannot affect AUC within a position. "
        f"The mean by impressions (PAUC) is {overall:.4f}.",
        pd.DataFrame(table_rows, columns=["position", "rows", "observed", "predicted", "AUC"]),
    )


GROUP_AUC = Metric(group_auc, "probability", greater_is_better=True, loss="auc")
CALIBRATION = Metric(calibration, "probability", loss="logloss")
