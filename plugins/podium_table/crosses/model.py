"""The "crosses_lr" model: a linear model over fields and their crosses, scored by table lookups."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from types import MappingProxyType
from typing import override

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium.examples import Examples
from podium.features import Feature
from podium.models import Data, Knob, Model, Recipe, Settings, Trained
from podium.onnx_graph import Graph
from podium.settings import PositiveInt, PositiveInts, SettingTypes
from podium_table.crosses.binning import FieldBinner, compute_bin_edges
from podium_table.encoders import TargetMean

FREQUENCY_BIN_COUNT = 3


@dataclass(frozen=True)
class _FrequencyBins:
    """An extra field that bins a cross's values by frequency, which is all that is known of an unseen value.

    Attributes:
        field_index: The index of the cross among the fields.
        row_bins: [N] each training row's bin, from a count that excludes the row.
        code_bins: [levels] each value's bin, for other rows.
    """

    field_index: int
    row_bins: Array
    code_bins: Array

    @classmethod
    def from_codes(cls, field_index: int, codes: Array, levels: int) -> _FrequencyBins:
        counts = np.bincount(codes, minlength=levels)
        other_counts = counts[codes] - 1
        edges = compute_bin_edges(other_counts, [FREQUENCY_BIN_COUNT])[0]
        return cls(field_index, *(np.searchsorted(edges, x).astype(np.int32) for x in (other_counts, counts)))


@dataclass
class LookupModel(Trained):
    """A fitted model whose score is `intercept` plus one row of `table` for each field.

    Attributes:
        binner: Maps features to fields.
        table: [total levels, outputs] the fields' weights, concatenated.
        intercept: [outputs].
        rounds: The number of steps taken on the regularization path.
    """

    binner: FieldBinner
    table: Array
    intercept: Array
    rounds: int | None = None

    @property
    def _offsets(self) -> Array:
        return np.cumsum(self.binner.sizes) - self.binner.sizes

    @override
    def predict(self, data: Data) -> Array:
        scores = np.tile(self.intercept, (len(data.x), 1))
        for codes, offset in zip(self.binner.transform(data.x), self._offsets, strict=True):
            scores += self.table[offset:][codes]
        return scores

    @override
    def export(self) -> LookupModel:
        return self

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model of tensor `x` [N, F] to `graph`, and return the float64 scores [N, outputs]."""
        entries = graph.op("Gather", self.table, graph.op("Add", self.binner.emit(graph, x), self._offsets))
        total = graph.op("ReduceSum", graph.cast(entries, np.float64), [1], keepdims=0)
        return graph.op("Add", total, self.intercept)


class CrossesLR(Model):
    """Sparse logistic or linear regression over codes, their crosses, and binned numbers.

    The setting `bins` lists the bin counts of each number, and `rounds` limits the regularization path.
    """

    defaults = MappingProxyType({"bins": (4, 16, 64)})
    setting_types: SettingTypes = {"bins": PositiveInts, "rounds": PositiveInt}
    knobs = (Knob("bins", ([6], [4, 16], [4, 16, 64], [4, 16, 64, 256])),)
    needs = "autocross"
    is_random = False

    @override
    def portfolio(self, examples: Examples) -> Sequence[Recipe]:
        return [
            Recipe(rank=12, share=0.1, finishes=True),
            Recipe({"bins": [6]}, 28, 0.05),
            Recipe({"bins": [4, 16, 64, 256]}, 30, 0.05),
        ]

    @override
    def accepts(self, feature: Feature, settings: Settings) -> bool:
        # A code's weight table makes its target encoding redundant.
        is_encoding = not feature.levels and "autocross" in feature.tags
        return not (is_encoding or isinstance(feature.source, TargetMean))

    @override
    def fit(self, train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
        from podium_table.crosses.solver import FieldRegression, Targets, select_best_on_path

        binner = FieldBinner.fit(train, settings["bins"])
        targets = Targets.from_values(train.examples, train.y, train.weight)
        codes = binner.transform(train.x)
        frequency_fields = [
            _FrequencyBins.from_codes(index, codes[index], binner.sizes[index])
            for index in _find_counted_crosses(train, binner)
        ]
        initial = FieldRegression.from_targets(targets)
        for field_codes, levels in zip(codes, binner.sizes, strict=True):
            initial.add_field(field_codes, levels)
        for bins in frequency_fields:
            initial.add_field(bins.row_bins, FREQUENCY_BIN_COUNT)
        if valid:
            valid_targets = targets.transform(valid.examples, valid.y, valid.weight)
            valid_codes = binner.transform(valid.x)
            valid_bins = [bins.code_bins[valid_codes[bins.field_index]] for bins in frequency_fields]
            valid_codes = np.vstack([valid_codes, *valid_bins])

        def compute_loss(model: FieldRegression) -> float:
            # A refit has no validation rows, and takes the `rounds` steps that the folds took.
            return valid_targets.compute_losses(model.predict(valid_codes)).sum() if valid else 0

        path = islice(initial.fit_path(effort), settings.get("rounds"))
        best, step_count = select_best_on_path(path, compute_loss, effort)
        tables = [term.table for term in best.terms]
        for bins, table in zip(frequency_fields, tables[len(codes) :], strict=True):
            tables[bins.field_index] += table[:, bins.code_bins]
        table = np.hstack(tables[: len(codes)]).T * targets.scale
        intercept = targets.compute_intercept() * targets.scale + targets.center
        return LookupModel(binner, table.astype(np.float32, order="C"), intercept, step_count)


def _find_counted_crosses(train: Data, binner: FieldBinner) -> list[int]:
    """Return the field indices of the crosses, or [] if the task has a time: counts would leak the future."""
    if train.examples.time is not None:
        return []
    return [
        index
        for index, column in enumerate(binner.code_columns)
        if "autocross" in train.features[column].tags
    ]
