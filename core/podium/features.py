"""Features, and the interfaces of the operators and learners that build them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np

from podium.arrays import Array, Rows, count_rows
from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples
from podium.expressions import Code, Evaluator, Expr, Vocabulary
from podium.onnx_graph import FLOAT32_MAX
from podium.precision import Shifted, fit_shift
from podium.results import Section
from podium.settings import SettingTypes
from podium.steps import Step

TRAINING_PREFIX = "$training:"
"""With a column's name, it names an optional column whose values training rows read instead."""


@dataclass(frozen=True)
class Fitted:
    """A feature after fitting on the training rows of a fold.

    Attributes:
        expr: Computes the feature for any row that it was not fitted on.
        own: [M] values for the M training rows, each computed without that row's target. None uses `expr`.
    """

    expr: Expr
    own: Array | None = None


class Learner(Protocol):
    """A feature that depends on the target or on row counts, and is therefore fitted in each fold."""

    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        """Fit the feature on the training rows of one fold.

        Args:
            examples: All N examples. Read `examples.target` only at `rows`.
            rows: [M] indices of the training examples.
            evaluate: Returns the [N] values of an expression, for all examples.

        Returns:
            The fitted expression, with leak-free values for `rows`.
        """


@dataclass(frozen=True)
class Feature:
    """A column of the feature matrix.

    Attributes:
        name: A unique name that shows how the feature is computed, such as "log(price)".
        source: An expression, or a `Learner` that is fitted in each fold.
        tags: Labels by which models select features. The engine adds the operator's name.
        reads: The all-distinct or constant columns that a `Learner` reads. Requests omit them otherwise.
        origin: The operator and its plugin, for messages. The engine sets it for third-party operators.
    """

    name: str
    source: Expr | Learner
    tags: frozenset[str] = frozenset()
    reads: frozenset[str] = frozenset()
    origin: str = field(default="", compare=False, repr=False)

    @property
    def levels(self) -> int:
        """The number of codes of a categorical feature, or 0 for a numeric feature."""
        return self.source.levels if isinstance(self.source, Code) else 0

    def fit(self, examples: Examples, rows: Array, evaluate: Callable[[Expr], Array]) -> Fitted:
        """Fit `source` on the training indices `rows`. The arguments are those of `Learner.fit`."""
        if isinstance(self.source, Vocabulary):
            # A validation row's own code would reveal its value's sort position, which a test row lacks.
            return Fitted(self.source.restrict_to(evaluate(self.source)[rows]))
        if isinstance(self.source, Expr):
            return Fitted(self.source)
        if not self.origin:
            return self.source.fit(examples, rows, evaluate)
        # Every model fits the same features, so the error must stop the run and not be blamed on one model.
        try:
            fitted = self.source.fit(examples, rows, evaluate)
            _check_fitted(fitted, len(rows), evaluate)
        except Exception as error:
            raise InputError(
                f"{self.origin}, feature {self.name!r}, cannot be fitted: {error!r}. "
                "Fix its `fit`, or add the operator to the task's `exclude`."
            ) from error
        return fitted


def _check_fitted(fitted: Fitted, row_count: int, evaluate: Callable[[Expr], Array]) -> None:
    if not (isinstance(fitted, Fitted) and isinstance(fitted.expr, Expr)):
        raise TypeError(f"fit returned {fitted!r:.60}, expected Fitted(expr, own) with an expression")
    if fitted.own is not None and np.shape(fitted.own) != (row_count,):
        raise ValueError(f"own has shape {np.shape(fitted.own)}, expected ({row_count},)")
    evaluate(fitted.expr)


@dataclass
class Proposal:
    """The result of an operator.

    Attributes:
        features: The new features. A feature whose name already exists is ignored.
        columns: New columns that the features read, each with one row per example.
        steps: The steps that compute `columns` from a request.
        sections: Sections for the report.
        result: Any picklable value for models, which read it from `Examples.operator_results`.
    """

    features: list[Feature]
    columns: Rows = field(default_factory=dict)
    steps: list[Step] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    result: object = None


@dataclass(frozen=True)
class FeatureSet:
    """Examples with the features that have been built so far.

    Attributes:
        examples: The examples, with the columns and steps that operators have added.
        features: The features, in order of creation.
    """

    examples: Examples
    features: tuple[Feature, ...] = ()

    def add_proposal(self, proposal: Proposal, tag: str) -> FeatureSet:
        """Return a copy that includes `proposal`, whose features get `tag`, the operator's name."""
        known = {feature.name for feature in self.features}
        added = {f.name: replace(f, tags=f.tags | {tag}) for f in proposal.features if f.name not in known}
        examples = replace(
            self.examples,
            columns={**self.examples.columns, **proposal.columns},
            steps=[*self.examples.steps, *proposal.steps],
            sections=[*self.examples.sections, *proposal.sections],
            operator_results={**self.examples.operator_results, tag: proposal.result},
        )
        return FeatureSet(examples, (*self.features, *added.values()))


@dataclass(frozen=True)
class Trying:
    """The context in which an operator evaluates candidate features.

    Attributes:
        folds: (training indices, validation indices) of each fold, without the held-out rows.
        settings: The task's `[settings.NAME]` table for this operator.
        effort: The operator's deadline, thread count, memory limit and seed.
    """

    folds: list[tuple[Array, Array]]
    settings: dict[str, Any]
    effort: Effort


class Operator(ABC):
    """Builds features from the examples and from earlier features. Register it with `podium_operators`.

    Attributes:
        stage: When it runs. Stage 0 must be fast, and runs before the first model. Higher stages run as jobs
            in parallel with the models: 1 prepares columns (history, text), 2 searches for features, and 3
            crosses them.
        share: The maximum fraction of the time budget that it gets, for a stage above 0.
        default: Whether it runs when the task has no `operators` key.
        setting_types: The valid keys of `[settings.NAME]`, with their types. None accepts every key.
    """

    stage = 0
    share = 0.2
    default = True
    setting_types: SettingTypes | None = None

    def applies(self, examples: Examples) -> bool:
        """Return whether the operator is applicable to `examples`."""
        return True

    def select_rank(self, examples: Examples) -> float | None:
        """Return the `Recipe.rank` up to which recipes start before this operator's job, or None for none."""
        return None

    @abstractmethod
    def propose(self, known: FeatureSet, trying: Trying) -> Proposal:
        """Build features, and return the best so far by the deadline.

        Args:
            known: The examples, with the features of lower stages.
            trying: The folds, settings and limits. Read targets only at the rows of `trying.folds`.

        Returns:
            The new features, with the columns and steps that they need.
        """


def encode_features(
    features: Sequence[Feature],
    examples: Examples,
    train: Array,
    others: Array,
    evaluate: Evaluator | None = None,
) -> tuple[list[Expr], Array, Array]:
    """Fit features on the training rows, and compute their float32 matrices.

    A feature whose values float32 would merge is shifted first, in its expression and in both matrices.

    Args:
        features: The F features.
        examples: All examples.
        train: [M] indices of the examples to fit on.
        others: [V] indices of further examples to encode.
        evaluate: An evaluator on `examples.columns`, to share its cache between calls.

    Returns:
        The F fitted expressions, the [M, F] matrix of `train` and the [V, F] matrix of `others`.
    """
    evaluate = evaluate or Evaluator(examples.columns)
    is_replaced = any(name.startswith(TRAINING_PREFIX) for name in examples.columns)
    evaluate_train = Evaluator(select_training_columns(examples.columns)) if is_replaced else evaluate
    exprs = []
    matrices = [np.empty((len(rows), len(features)), np.float32, order="F") for rows in (train, others)]
    for index, feature in enumerate(features):
        fitted = feature.fit(examples, train, evaluate_train)
        values = np.broadcast_to(evaluate(fitted.expr), len(examples))
        train_values = np.broadcast_to(evaluate_train(fitted.expr), len(examples)) if is_replaced else values
        parts = (train_values[train] if fitted.own is None else fitted.own, values[others])
        shift = None if feature.levels else fit_shift(parts[0])
        for matrix, part in zip(matrices, parts, strict=True):
            matrix[:, index] = np.clip(shift.apply(part) if shift else part, -FLOAT32_MAX, FLOAT32_MAX)
        exprs.append(Shifted(fitted.expr, shift) if shift else fitted.expr)
    return exprs, matrices[0], matrices[1]


def select_training_columns(columns: Rows) -> Rows:
    """Return `columns` as training rows read them, with the replacements that `TRAINING_PREFIX` marks."""
    return {name: columns.get(TRAINING_PREFIX + name, values) for name, values in columns.items()}


def evaluate_matrix(exprs: Sequence[Expr], rows: Rows) -> Array:
    """Return the [N, F] float32 matrix of the F expressions `exprs` on `rows`, as `Graph.matrix` does."""
    evaluate = Evaluator(rows)
    matrix = np.empty((count_rows(rows), len(exprs)), np.float32)
    for index, expr in enumerate(exprs):
        matrix[:, index] = np.clip(evaluate(expr), -FLOAT32_MAX, FLOAT32_MAX)
    return matrix
