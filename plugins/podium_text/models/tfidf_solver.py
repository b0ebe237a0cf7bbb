"""Fits the "tfidf" model: the shared linear model, with a further sparse block for the terms."""

from dataclasses import dataclass
from typing import override

import numpy as np
from scipy.sparse import hstack

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Data, Scorer, Settings, Trained
from podium.onnx_graph import Graph
from podium_models.linear import MAX_STANDARD_SCORE, Objective, TrainedLinear, fit_regularization_path
from podium_models.preprocessing.design_matrix import DesignMatrix
from podium_text.features.step import find_text_steps
from podium_text.features.target_encoding import TermColumns

DEFAULT_ROUNDS = 3
"""The divisor of the strongest L2 penalty, where no validation rows select one."""


@dataclass(frozen=True)
class TermScorer:
    """The exportable form of `TermCoefficients`.

    Attributes:
        features: Scores the ordinary features.
        tables: The coefficients [id_count, outputs] of each text column's or pair's terms.
    """

    features: Scorer
    tables: dict[TermColumns, Array]

    def emit(self, graph: Graph, x: str) -> str:
        """Add the model of tensor `x` [N, F] to `graph`, and return the scores [N, outputs]."""
        scores = self.features.emit(graph, x)
        for terms, table in self.tables.items():
            scores = graph.op("Add", scores, terms.emit_product(graph, table))
        return scores


@dataclass
class TermCoefficients(Trained):
    """A fitted "tfidf" model.

    Attributes:
        features: The coefficients of the ordinary features.
        tables: The coefficients [id_count, outputs] of each text column's or pair's terms.
        rounds: The divisor of the strongest L2 penalty that gave these coefficients.
    """

    features: TrainedLinear
    tables: dict[TermColumns, Array]
    rounds: int | None = None

    @override
    def predict(self, data: Data) -> Array:
        term_scores = (
            terms.multiply_table(table, data.examples.columns, data.rows)
            for terms, table in self.tables.items()
        )
        return sum(term_scores, self.features.predict(data))

    @override
    def export(self) -> TermScorer:
        return TermScorer(self.features.export(), self.tables)


class _TermObjective(Objective):
    """Terms are multiplied by `emphasis`, which gives them a weaker penalty than the features."""

    def __init__(self, design: DesignMatrix, data: Data, emphasis: float) -> None:
        super().__init__(design, data)
        self.emphasis = emphasis
        self.terms = [step.term_columns for step in find_text_steps(data.examples)]
        matrix = hstack([terms.build_matrix(data.examples.columns, data.rows) for terms in self.terms], "csr")
        # Most ids of shared terms occur in no row, and would only slow the optimizer.
        self.used_ids = np.flatnonzero(np.bincount(matrix.indices, minlength=matrix.shape[1]))
        block = matrix[:, self.used_ids] * np.float32(emphasis)
        hessian_scale = 1.0 if self.is_value else float(self.targets.var(axis=0).mean())
        self.sparse = hstack([self.sparse, block], "csr")
        self.counts = np.vstack([self.counts, hessian_scale * (block.power(2).T @ self.weight)])

    @override
    def build_model(self, values: Array, rounds: int | None) -> TermCoefficients:
        features, effects = np.split(self.unscale_coefficients(values), [len(values) - len(self.used_ids)])
        ends = np.cumsum([terms.id_count for terms in self.terms])
        table = np.zeros((ends[-1], values.shape[1]), np.float32)
        table[self.used_ids] = effects * self.emphasis
        tables = dict(zip(self.terms, np.split(table, ends[:-1]), strict=True))
        return TermCoefficients(TrainedLinear(self.design, features), tables, rounds)


def fit_term_regression(train: Data, valid: Data | None, settings: Settings, effort: Effort) -> Trained:
    """Fit the "tfidf" model. The parameters and the result are those of `Model.fit`."""
    design = DesignMatrix.fit(train, settings["ramps"], most_levels=0, limit=MAX_STANDARD_SCORE)
    objective = _TermObjective(design, train, settings["emphasis"])
    return fit_regularization_path(objective, valid, {"rounds": DEFAULT_ROUNDS, **settings}, effort)
