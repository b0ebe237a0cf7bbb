"""The training examples that a domain passes to the engine."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from podium.arrays import Array, Rows, select_top_class, take_rows
from podium.expressions import Code, Column, Expr, evaluate
from podium.manifest import Answer, Input
from podium.metrics import Metric
from podium.output_spec import OutputSpec, QuantileOutput
from podium.results import Section
from podium.schema import Role
from podium.steps import Step
from podium.task import Task

Problem = Literal["binary", "multiclass", "regression"]
type ScoreFunction = Callable[[Array], float]

SCORE = Column("$score")
"""The blended prediction, for use in `Examples.restore`."""


@dataclass(frozen=True)
class Fold:
    """One train/validation split. Import it from `podium.folds`.

    Attributes:
        train: The ascending indices of the examples to train on.
        valid: The ascending indices of the examples to predict.
    """

    train: Array
    valid: Array


@dataclass(kw_only=True, eq=False)
class Examples:
    """N labelled rows.

    A domain may subclass it to add data, such as a graph, or to change the scoring. Workers receive the
    arrays by memory map, so treat them as read-only.

    Attributes:
        task: The task that the examples were read from.
        columns: The input of features: what `steps` produce from a request. Each array has N rows, and may
            have more axes.
        roles: The role of each column that operators may use. Other columns serve specific models or steps.
        problem: "binary", "multiclass" or "regression".
        metric: The task's metric.
        target: [N] values that models fit: class indices, or values on the scale that `restore` inverts.
        truth: [N] values that the metric compares predictions with.
        inputs: The columns that a request may contain. The bundle keeps those that it uses.
        answer: The layout of the submission.
        output_spec: What the bundle's outputs mean. None derives it from `answer` and `classes`.
        classes: The class labels by class index, or [] for regression.
        restore: Computes a regression's final prediction from `SCORE` and any of `columns`.
        steps: The steps that convert a request to `columns`, in order.
        weight: [N] row weights for the metric, from the task's `weight` column.
        fit_weight: [N] row weights for training: `weight` times any weights that the loss requires.
        naive_error: [N] the typical error of a naive forecast of each example's series, by which a scaled
            metric divides. NaN excludes an example from that metric.
        time: [N] timestamps. Dates are in seconds since 1970 UTC.
        time_per: [N] ids from 0, if times are comparable only between examples with the same id.
        group: [N] ids from 0 of the groups that must stay in one fold.
        query: [N] ids from 0 of the sets that are ranked together. A query's examples are adjacent.
        event: [N] 1 where the target is an observed event time, and 0 where it is censored.
        linked_units: [N] ids from 0 that replace the default `units`, such as to link duplicate rows.
        part: [N] target indices, if there are several targets. The score is the mean over the targets.
        origins: [N] columns for folds.parquet, which identify each example in the user's data.
        training_only: [N] columns for the validator, or for a model's training loss. They are never features.
        extra_row_count: The number of examples, at the end, that are trained on and never validated on.
        pseudo_label_count: The number of those, at the end, that only the refit trains on.
        first_duplicates: With extra rows, [N] the index of the first example that has the same inputs.
        test_span: The first and last time of the test set, which validators reproduce.
        test_sample: A sample of the test rows, to compare with the training rows. No feature's value and
            no model may be computed from it.
        segments: A code, such as a horizon band, whose levels may get separate blend weights.
        fan_out: The number of examples per request row. It sizes batches and the time reserved for the test.
        stored_rows: The number of examples that `Step.completed` scores at export, to reserve time for.
        sections: Report sections from the domain and from operators.
        operator_results: The `Proposal.result` of each operator that has run, by the operator's name.
    """

    task: Task
    columns: Rows
    roles: dict[str, Role]
    problem: Problem
    metric: Metric
    target: Array
    truth: Array
    inputs: list[Input]
    answer: Answer
    output_spec: OutputSpec | None = None
    classes: list[str] = field(default_factory=list)
    restore: Expr = SCORE
    steps: list[Step] = field(default_factory=list)

    weight: Array | None = None
    fit_weight: Array | None = None
    naive_error: Array | None = None
    time: Array | None = None
    time_per: Array | None = None
    group: Array | None = None
    query: Array | None = None
    event: Array | None = None
    linked_units: Array | None = None
    part: Array | None = None
    origins: Rows = field(default_factory=dict)
    training_only: Rows = field(default_factory=dict)
    extra_row_count: int = 0
    pseudo_label_count: int = 0
    first_duplicates: Array | None = None
    test_span: tuple[float, float] | None = None
    test_sample: Rows | None = None
    segments: Code | None = None
    fan_out: float = 1.0
    stored_rows: int = 0
    sections: list[Section] = field(default_factory=list)
    operator_results: dict[str, object] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.target)

    @property
    def width(self) -> int:
        """The number of scores per example: the class count for multiclass problems, otherwise 1."""
        return len(self.classes) if self.problem == "multiclass" else 1

    @property
    def units(self) -> Array:
        """[N] ids from 0. Examples with the same id must be on the same side of every split."""
        for key in (self.linked_units, self.group, self.query, self.time_per):
            if key is not None:
                return key
        return np.arange(len(self))

    @property
    def prefers_stack(self) -> bool:
        """Whether a run tries a stack before its recipes are exhausted, and on forward folds too."""
        return False

    def get_output_spec(self) -> OutputSpec:
        """Return `output_spec`, or else what the task's `quantiles`, `answer` and `classes` imply."""
        if self.output_spec is None and self.task.quantiles:
            return QuantileOutput(columns=self.answer.columns, levels=self.task.quantiles)
        return self.output_spec or self.answer.derive_output_spec(self.classes)

    def select_audit_rows(self, folds: list[Fold]) -> Array | None:
        """Select the held-out examples, which give the reported score and influence no decision.

        Args:
            folds: The run's folds. Each must keep some validation rows outside the mask.

        Returns:
            A boolean mask of shape [N], or None to let the engine choose.
        """
        return None

    def select_parity_rows(self, max_count: int, rng: np.random.Generator) -> Array:
        """Return the ascending indices of at most `max_count` examples, on which exports are checked."""
        return np.sort(rng.choice(len(self), min(max_count, len(self)), replace=False))

    def select_representative_rows(self, rows: Array) -> Array:
        """Return a subset of the indices `rows` [M] that undoes any class-dependent sampling of the data."""
        return rows

    def get_calibration_units(self) -> Array:
        """Return [N] ids. Quantiles are never fitted and calibrated on examples with the same id."""
        return self.units

    def identify_rows(self, rows: Array) -> Rows:
        """Return the columns that identify the examples with the indices `rows` [M] in the report."""
        ids = {name: self.columns[name] for name in [self.answer.id] if name and name in self.columns}
        return take_rows(ids | self.origins, rows) or {"row": rows}

    def named(self, *roles: Role) -> list[str]:
        """Return the names of the columns that have any of `roles`."""
        return [name for name, role in self.roles.items() if role in roles]

    def restored(self, rows: Array, scores: Array) -> Array:
        """Apply `restore` to `scores`, the [M] blended scores of the examples with the indices `rows`."""
        context = {name: self.columns[name][rows] for name in self.restore.columns() - {SCORE.name}}
        return evaluate(self.restore, context | {SCORE.name: scores})

    def feed(self, rows: Array) -> Rows:
        """Return the inputs of the ONNX graph for the examples with the indices `rows`."""
        return take_rows(self.columns, rows)

    def judge(self, rows: Array) -> ScoreFunction:
        """Build the scoring function for a subset of the examples. The search calls that function often.

        Args:
            rows: [M] example indices.

        Returns:
            A function from [M, width] predictions (probabilities, or values before `restore`) to the metric.
        """
        if self.part is None:
            return self._make_pooled_scorer(rows)
        parts = [np.flatnonzero(self.part[rows] == part) for part in np.unique(self.part[rows])]
        scorers = [(part, self._make_pooled_scorer(rows[part])) for part in parts]
        return lambda prediction: float(np.nanmean([score(prediction[part]) for part, score in scorers]))

    def _make_pooled_scorer(self, rows: Array) -> ScoreFunction:
        truth = self.truth[rows]
        extras = {
            "weight": self.weight,
            "group": self.group,
            "query": self.query,
            "event": self.event,
            "naive_error": self.naive_error,
        }
        compute_metric = self.metric.bind(
            **{name: None if x is None else x[rows] for name, x in extras.items()}
        )
        context = {name: self.columns[name][rows] for name in self.restore.columns() - {SCORE.name}}

        def compute_score(prediction: Array) -> float:
            values = prediction[:, 0] if self.width == 1 else prediction
            if self.metric.takes == "label":
                values = select_top_class(values)
            elif self.problem == "regression":
                values = evaluate(self.restore, {**context, SCORE.name: values})
            return float(compute_metric(truth, values))

        return compute_score

    def tuned(self, rows: Array, prediction: Array) -> Examples:
        """Tune the post-processing (`steps`, `restore`) of the blend.

        Args:
            rows: [M] indices of the examples to tune on.
            prediction: [M, width] out-of-fold predictions of the ensemble.

        Returns:
            A copy with the tuned post-processing, or `self` if there is nothing to tune.
        """
        return self

    def describe(self, rows: Array, prediction: Array) -> list[Section]:
        """Build the domain's sections of the report.

        Args:
            rows: [M] indices of the examples that have out-of-fold predictions.
            prediction: [M, width] out-of-fold predictions of the ensemble.

        Returns:
            The sections for the "Predictions" chapter.
        """
        return []
