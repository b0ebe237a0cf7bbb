"""Targets of which only the order matters: event times with censoring, and the concordance index."""

import numpy as np
import pandas as pd

from podium.arrays import Array, sample_by_stride
from podium.errors import InputError
from podium.examples import SCORE
from podium.expressions import Expr
from podium.formulas import interpolate
from podium.metrics import Metric
from podium.parsing import to_text
from podium_table.labels import match_true_labels

MAX_KNOTS = 64


def read_events(frame: pd.DataFrame, name: str) -> Array:
    """Return column `name` of `frame` as [N] values: 1 for an observed event, and 0 for a censored time.

    Raises:
        InputError: If a cell is not 1, 0, true, false, yes or no.
    """
    texts = pd.Series(to_text(frame[name]), dtype="str")
    is_event = match_true_labels(texts)
    for text in texts[~is_event & ~texts.str.casefold().isin(["0", "false", "no"])]:
        raise InputError(
            f"{frame.attrs.get('source', 'train')}, column {name!r} holds {text!r}. "
            "The `event` column must be 1 for an observed event, and 0 for a censored time."
        )
    return is_event.astype(float)


def convert_to_ranks(times: Array, event: Array | None) -> tuple[Array, Expr]:
    """Convert a target to its expected quantile level under the Kaplan-Meier estimate.

    Args:
        times: [N] target values.
        event: [N], 0 where the true value is only known to be larger. None means no censoring.

    Returns:
        The levels [N] in (0, 1), and a strictly increasing expression of `SCORE` that maps them back.
    """
    event = np.ones(len(times)) if event is None else event
    distinct, indexes, counts = np.unique(times, return_inverse=True, return_counts=True)
    event_counts = np.bincount(indexes, event)
    survival = np.cumprod(1 - event_counts / np.cumsum(counts[::-1])[::-1])
    event_levels = 1 - (survival + np.append(1, survival[:-1])) / 2
    levels = np.where(event, event_levels[indexes], 1 - survival[indexes] / 2)
    knots = sample_by_stride(np.flatnonzero(event_counts), MAX_KNOTS)
    # The outer knots keep scores beyond the observed levels in order, instead of tied.
    spread = float(np.ptp(distinct)) or 1.0
    low_margin = distinct[0] / 2 if distinct[0] > 0 else 1e-3 * spread
    knot_levels = np.concatenate([[-1], event_levels[knots], [2]])
    knot_times = np.concatenate([[distinct[0] - low_margin], distinct[knots], [distinct[-1] + spread]])
    return levels, interpolate(SCORE, knot_levels, knot_times)


def concordance(
    truth: Array, prediction: Array, event: Array | None = None, weight: Array | None = None
) -> float:
    """Return Harrell's concordance index: the fraction of comparable pairs that are ordered correctly.

    A pair is comparable if one row had its event while the other was still without one. Tied predictions
    count half.

    Args:
        truth: [N] times of the event or of censoring.
        prediction: [N] predicted times, so that a larger value means a later event.
        event: [N], 1 for an observed event and 0 for a censored time. None means no censoring.
        weight: [N] row weights. A pair has the product of its rows' weights.

    >>> concordance(np.array([1.0, 2, 3]), np.array([2.0, 1, 3]), event=np.array([1, 0, 1]))
    0.5
    """
    row_count = len(truth)
    is_event = np.ones(row_count, bool) if event is None else event > 0
    weight = np.ones(row_count) if weight is None else weight
    time_ranks = 2 * np.unique(truth, return_inverse=True)[1] + ~is_event
    prediction_ranks = np.unique(prediction, return_inverse=True)[1]
    concordant = comparable = 0.0
    # Each pair is counted once, at the highest bit in which its time ranks differ.
    for bit in range(int(time_ranks.max(initial=0)).bit_length()):
        block_starts = (time_ranks >> (bit + 1)) * row_count
        keys = block_starts + prediction_ranks
        is_later = (time_ranks >> bit) & 1 == 1
        is_earlier = is_event & ~is_later
        order = np.argsort(keys[is_later])
        later_keys = keys[is_later][order]
        cumulative_weight = np.append(0, np.cumsum(weight[is_later][order]))
        start, below, through, end = (
            cumulative_weight[np.searchsorted(later_keys, bound[is_earlier])]
            for bound in (block_starts, keys, keys + 1, block_starts + row_count)
        )
        concordant += weight[is_earlier] @ (end - (below + through) / 2)
        comparable += weight[is_earlier] @ (end - start)
    return float(concordant / comparable) if comparable else np.nan


CONCORDANCE = Metric(concordance, greater_is_better=True, rank_target=True)
