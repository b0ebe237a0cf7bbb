"""Ranks candidate features by LightGBM's split gain on a sample of the rows."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from podium.arrays import Array, compute_digest
from podium.features import FeatureSet, Trying, encode_features
from podium.onnx_graph import FLOAT32_MAX
from podium.precision import fit_shift
from podium_table.history.aggregation.specs import EventGroup
from podium_table.history.synthesis.formulas import FeatureFormula
from podium_table.history.synthesis.profiling import TableProfile
from podium_table.history.synthesis.proposals import batch_unseen, evaluate_candidates
from podium_table.screening_model import train_screening_model

SAMPLE_ROW_COUNT = 24_000
LARGE_SAMPLE_MIN_SECONDS = 12
"""With more time remaining than this, the sample is twice as large."""
BATCH_SIZE = 600
TREE_COUNT = 80
MAX_GROUPS = 12
"""Each event group adds an index to the bundle and a search to every request."""


class FeatureRanker:
    """Keeps the best candidates so far. Each batch is ranked with them and with the known features.

    Args:
        profile: The examples and their side tables.
        known: The features that models already have.
        trying: The folds and the effort.
        feature_count: The number of candidates to keep.
    """

    def __init__(self, profile: TableProfile, known: FeatureSet, trying: Trying, feature_count: int) -> None:
        self.profile = profile
        self.effort = trying.effort
        self.feature_count = feature_count
        train = max((train for train, _ in trying.folds), key=len)
        count = self.effort.decide(
            "history_sample_row_count",
            lambda: SAMPLE_ROW_COUNT * (2 if self.effort.remaining > LARGE_SAMPLE_MIN_SECONDS else 1),
        )
        self.rows = np.sort(np.random.default_rng(self.effort.seed).permutation(train)[:count])
        self._best_values: dict[FeatureFormula, Array] = {}
        self._seen: set[str] = set()
        self._known = list(encode_features(known.features, known.examples, self.rows, self.rows[:0])[1].T)

    def add_candidates(self, candidates: Iterable[FeatureFormula]) -> None:
        """Rank `candidates` in batches until the deadline, or until some are kept if later."""
        batches = batch_unseen(candidates, BATCH_SIZE, self._seen)
        while not (self._best_values and self.effort.should_stop("history_ranking")) and (
            batch := next(batches, None)
        ):
            columns = map(_round_to_float32, evaluate_candidates(self.profile, batch, self.rows))
            values_by_candidate = dict(zip(batch, columns, strict=True))
            if pool := _drop_redundant(self._best_values | values_by_candidate):
                gains = dict(zip(pool, self._compute_gains(list(pool.values())), strict=True))
                self._best_values = {
                    candidate: pool[candidate] for candidate in _sort_by_gain(gains)[: self.feature_count]
                }

    @property
    def candidates(self) -> list[FeatureFormula]:
        """The kept candidates, best first."""
        return list(self._best_values)

    def _compute_gains(self, columns: list[Array]) -> Array:
        examples = self.profile.examples
        booster = train_screening_model(
            examples,
            (np.stack([*columns, *self._known]).T, self.rows),
            self.effort,
            round_count=max(TREE_COUNT // examples.width, 8),
            target_offset=examples.target[self.rows].mean(),
            learning_rate=0.12,
            num_leaves=15,
            min_data_in_leaf=int(np.clip(len(self.rows) // 50, 2, 100)),
            feature_fraction=max(0.15, min(1, 20 / len(columns))),
            max_bin=31,
            bin_construct_sample_cnt=3000,
        )
        return booster.feature_importance("gain")[: len(columns)]


def _round_to_float32(values: Array) -> Array:
    """Return `values` as float32, shifted like the models' inputs so that large ones stay distinct."""
    shift = fit_shift(values)
    return np.clip(shift.apply(values) if shift else values, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def _sort_by_gain(gains: dict[FeatureFormula, float]) -> list[FeatureFormula]:
    """Return the candidates by descending gain, keeping those within the top `MAX_GROUPS` groups."""
    group_gains: dict[EventGroup, float] = defaultdict(float)
    for candidate, gain in gains.items():
        for group in candidate.groups:
            group_gains[group] += gain
    kept = set(sorted(group_gains, key=group_gains.__getitem__, reverse=True)[:MAX_GROUPS])
    return sorted(
        (candidate for candidate in gains if kept.issuperset(candidate.groups)),
        key=gains.__getitem__,
        reverse=True,
    )


def _drop_redundant(values_by_candidate: dict[FeatureFormula, Array]) -> dict[FeatureFormula, Array]:
    """Return the candidates that are neither constant nor equal to an earlier one."""
    earliest: dict[str, FeatureFormula] = {}
    for candidate, values in values_by_candidate.items():
        if _has_variation(values):
            earliest.setdefault(compute_digest(values), candidate)
    return {candidate: values_by_candidate[candidate] for candidate in earliest.values()}


def _has_variation(values: Array) -> bool:
    missing = np.isnan(values)
    return not missing.all() and bool(missing.any() or values.min() < values.max())
