"""Output links and target offsets: the steps between a library's raw scores and `Trained.predict`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, override

import numpy as np

from podium.arrays import Array
from podium.errors import ExportError
from podium.expressions import Expr, exp, log, maximum
from podium.formulas import sigmoid
from podium.models import Data, Scorer, Trained
from podium.onnx_graph import Graph
from podium_models.losses import compute_probabilities
from podium_models.preprocessing.scaling import apply_formula, emit_formula

type LinkFunction = Literal["identity", "exp", "sigmoid", "softplus", "signed_square", "log_sigmoid"]
MAX_OFFSET_RATIO = 1e4
"""The target's minimum over its standard deviation, above which float32 rounds away 0.1% of the deviation."""
CHECKED_ROW_COUNT = 64
MAX_PROBABILITY_ERROR = 1e-5


@dataclass(frozen=True)
class OutputLink:
    """The map `function(raw * scale) + offset` of each raw score.

    Attributes:
        function: The name of the link function.
        scale: Multiplies the raw score.
        offset: Is added to the result, in the target's unit.
    """

    function: LinkFunction = "identity"
    scale: float = 1.0
    offset: float = 0.0

    def apply(self, raw: Array) -> Array:
        """Return the linked scores, [N, width] float64, of raw scores of that shape."""
        return raw if self == OutputLink() else apply_formula(self.build_formula, raw.astype(np.float64))

    def attach(self, scorer: Scorer) -> Scorer:
        """Return a scorer that applies this link to the output of `scorer`."""
        return scorer if self == OutputLink() else LinkedScorer(scorer, self)

    def build_formula(self, raw: Expr) -> Expr:
        """Return the link as an expression of one raw score."""
        return _FORMULAS[self.function](raw * self.scale) + self.offset


@dataclass(frozen=True)
class LinkedScorer:
    """Applies `link` to the output of the scorer `raw`."""

    raw: Scorer
    link: OutputLink

    def emit(self, graph: Graph, x: str) -> str:
        """Add nodes to `graph` that map the matrix `x`, [N, F], to linked scores, [N, width]."""
        return emit_formula(graph, self.link.build_formula, self.raw.emit(graph, x))


class OffsetModel(Trained):
    """Adds `offset` to the predictions of `trained`, which was fitted on the target minus `offset`."""

    def __init__(self, trained: Trained, offset: float) -> None:
        self.trained = trained
        self.link = OutputLink(offset=offset)
        self.rounds = trained.rounds
        self.tolerance = trained.tolerance

    @override
    def predict(self, data: Data) -> Array:
        return self.link.apply(self.trained.predict(data))

    @override
    def export(self) -> Scorer:
        return self.link.attach(self.trained.export())


def compute_target_offset(train: Data) -> float:
    """Return the amount to subtract from the target before a library rounds or squares it.

    Args:
        train: The training rows.

    Returns:
        0, unless the target is a regression's and is far from 0 for its standard deviation. The
        differences are then small and positive.
    """
    deviation = float(train.y.std())
    offset = float(train.y.min()) - deviation
    is_distant = train.examples.problem == "regression" and abs(offset) > MAX_OFFSET_RATIO * deviation
    return offset if is_distant else 0.0


def check_probabilities(logits: Array, library_probabilities: Array) -> None:
    """Check logits against the library's own `predict`, whose saturated probabilities have no exact logit.

    Args:
        logits: [N, width].
        library_probabilities: The same rows. One-versus-all probabilities are normalized to sum to 1.

    Raises:
        ExportError: They differ.
    """
    expected = library_probabilities.reshape(logits.shape).astype(np.float64)
    if logits.shape[1] > 1:
        expected = expected / expected.sum(axis=1, keepdims=True)
    if (error := np.abs(compute_probabilities(logits) - expected).max(initial=0)) > MAX_PROBABILITY_ERROR:
        raise ExportError(
            f"The probabilities of the logits differ from library_probabilities by {error:.2g}, "
            f"expected at most {MAX_PROBABILITY_ERROR}."
        )


def _compute_softplus(x: Expr) -> Expr:
    return maximum(x, 0) + log(exp(-abs(x)) + 1)


_FORMULAS: dict[LinkFunction, Callable[[Expr], Expr]] = {
    "identity": lambda x: x,
    "exp": exp,
    "sigmoid": sigmoid,
    "softplus": _compute_softplus,
    "signed_square": lambda x: x * abs(x),
    "log_sigmoid": lambda x: -_compute_softplus(-x),
}
