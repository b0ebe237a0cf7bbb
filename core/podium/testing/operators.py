"""The conformance checks of an operator."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, take_rows
from podium.bundle.runtime import create_runtime
from podium.effort import Effort
from podium.engine.features.operators import run_operator
from podium.examples import Examples
from podium.expressions import Expr
from podium.features import FeatureSet, Proposal, encode_features, evaluate_matrix
from podium.onnx_graph import Graph
from podium.reading import read_table
from podium.schema import infer_types, to_rows
from podium.steps import Step
from podium.task import SideTable
from podium.testing.fixture import (
    TaskFixture,
    are_close,
    create_replay_effort,
    replace_targets,
    require_condition,
    require_deadline,
)

MAX_REQUEST_ROWS = 24


class OperatorUnderTest:
    """An operator on one task. Each `check_` method raises `ConformanceError` on a violation.

    Args:
        name: The operator's registered name.
        fixture: The task.
    """

    def __init__(self, name: str, fixture: TaskFixture) -> None:
        self.name = name
        self.fixture = fixture
        self.operator = fixture.registry.get("operators", name)

    def is_applicable(self) -> bool:
        """Return whether the operator applies to the task."""
        return self.operator.applies(self.fixture.examples)

    def check_batch_and_row_order(self) -> None:
        """Check that a row's features do not depend on the order or size of its batch."""
        steps = self._proposal.steps
        rows = self._request
        batch_matrix = self._compute_matrix(steps, rows)
        reversed_matrix = self._compute_matrix(steps, take_rows(rows, slice(None, None, -1)))
        single_row_matrix = np.vstack(
            [self._compute_matrix(steps, take_rows(rows, slice(index, index + 1))) for index in range(3)]
        )
        require_condition(
            are_close(batch_matrix, reversed_matrix[::-1]) and are_close(batch_matrix[:3], single_row_matrix),
            f"{self.name} computes different features for a row in a different batch. "
            "Learn statistics in `propose` or a `Learner`, never from the rows being scored.",
        )

    def check_held_out_targets(self) -> None:
        """Check that features are reproducible, and independent of the held-out targets."""
        fixture = self.fixture
        corrupted = replace(
            self._input_features, examples=fixture.corrupt_held_out_targets(self._input_features.examples)
        )
        repeated = corrupted.add_proposal(
            run_operator(self.name, corrupted, fixture.split, create_replay_effort(self._first_run[1])),
            self.name,
        )
        require_condition(
            are_close(self._encode_features(self._output_features)[2], self._encode_features(repeated)[2]),
            f"{self.name}'s features change with the targets of held-out rows: a leak. Read the target "
            "only in a `Learner`, at the rows that `fit` is given, or at those of `trying.folds`. "
            "Seed random generators with `effort.seed`.",
        )

    def check_own_targets(self) -> None:
        """Check that no feature correlates with shuffled targets, as one that leaks them would."""
        noisy = self._replace_targets(
            np.random.default_rng(0).permutation(self._output_features.examples.target)
        )
        matrix = self._encode_features(noisy)[1]
        target = noisy.examples.target[self.fixture.train_rows]
        for feature, values in zip(
            noisy.features[len(self._input_features.features) :], matrix.T, strict=True
        ):
            require_condition(
                abs(_compute_spearman(values, target)) < 0.1 + 4 / np.sqrt(len(target)),
                f"{feature.name} leaks each training row's own target: it correlates with shuffled targets. "
                "Return `Fitted(expr, own)`, with `own` computed from other rows.",
            )

    def check_time_leakage(self) -> None:
        """Check that a row's features use no later target and no later event."""
        examples = self._output_features.examples
        if examples.time is not None and examples.task.time and not examples.task.time_per:
            cutoff = float(np.nanquantile(examples.time[self.fixture.train_rows], 0.4, method="lower"))
            self._require_no_future_targets(examples.time, cutoff)
            if any(table.time for table in examples.task.tables.values()):
                self._require_no_future_events(np.flatnonzero(examples.time <= cutoff), cutoff)

    def check_save_and_load(self) -> None:
        """Check that the steps are registered, store no pickle, and are unchanged by saving and loading."""
        with tempfile.TemporaryDirectory() as temporary_directory:
            loaded = [
                self._reload_step(step, Path(temporary_directory) / str(index))
                for index, step in enumerate(self._proposal.steps)
            ]
            require_condition(
                are_close(
                    self._compute_matrix(loaded, self._request),
                    self._compute_matrix(self._proposal.steps, self._request),
                ),
                f"{self.name}'s steps change their output after `save` and `load`. Save all of their state.",
            )

    def check_export(self) -> None:
        """Check that the features are equal in NumPy and in ONNX."""
        if not self._exprs:
            return
        feed = self._input_features.examples.feed(self.fixture.held_out_rows[:MAX_REQUEST_ROWS])
        rows = feed | _apply_steps(self._proposal.steps, self._request)
        graph = Graph(rows)
        expected = evaluate_matrix(self._exprs, rows)
        runtime = create_runtime(
            graph.finish({"x": (graph.matrix(self._exprs), expected)}).SerializeToString()
        )
        require_condition(
            are_close(runtime(rows)["x"], expected),
            f"{self.name}'s features differ in ONNX. Make each `Expr`'s `emit` match its `compute`.",
        )

    def check_deadline(self) -> None:
        """Check that `propose` returns soon after its deadline."""
        before = self._input_features
        _ = self._first_run  # The first run includes imports and JIT compilation.
        require_deadline(
            self.name,
            lambda effort: run_operator(self.name, before, self.fixture.split, effort),
            self.fixture,
        )

    @cached_property
    def _input_features(self) -> FeatureSet:
        fixture = self.fixture
        stage = self.operator.stage
        return (
            FeatureSet(fixture.examples)
            if stage == 0
            else fixture.base_features
            if stage == 1
            else fixture.prepared_features
        )

    @cached_property
    def _first_run(self) -> tuple[Proposal, Effort]:
        before = self._input_features
        effort = self.fixture.create_effort()
        return run_operator(self.name, before, self.fixture.split, effort), effort

    @property
    def _proposal(self) -> Proposal:
        return self._first_run[0]

    @cached_property
    def _output_features(self) -> FeatureSet:
        return self._input_features.add_proposal(self._proposal, self.name)

    @cached_property
    def _exprs(self) -> list[Expr]:
        return self._encode_features(self._output_features)[0]

    @property
    def _request(self) -> Rows:
        return take_rows(self._input_features.examples.columns, self.fixture.held_out_rows[:MAX_REQUEST_ROWS])

    def _encode_features(self, known: FeatureSet) -> tuple[list[Expr], Array, Array]:
        new_features = known.features[len(self._input_features.features) :]
        return encode_features(
            new_features, known.examples, self.fixture.train_rows, self.fixture.held_out_rows
        )

    def _compute_matrix(self, steps: Sequence[Step], rows: Rows) -> Array:
        return evaluate_matrix(self._exprs, _apply_steps(steps, rows))

    def _replace_targets(self, target: Array) -> FeatureSet:
        return replace(
            self._output_features, examples=replace_targets(self._output_features.examples, target)
        )

    def _reload_step(self, step: Step, directory: Path) -> Step:
        directory.mkdir()
        step.save(directory)
        pickles = [
            path.name for path in directory.rglob("*") if path.suffix in (".pkl", ".pickle", ".joblib")
        ]
        require_condition(
            not pickles,
            f"{self.name} saves {pickles}, but a bundle must contain no pickle. Use JSON, .npy or Parquet.",
        )
        require_condition(
            step.name in self.fixture.registry.get_names("steps"),
            f"{self.name} uses the unregistered step {step.name!r}. Register it with podium_steps.",
        )
        return self.fixture.registry.resolve("steps", step.name).load(directory, step.version)

    def _require_no_future_targets(self, time: Array, cutoff: float) -> None:
        target = self._output_features.examples.target.copy()
        train = self.fixture.train_rows
        later = train[time[train] > cutoff]
        target[later] = np.random.default_rng(0).permutation(target[later])
        original, changed = (
            self._encode_features(feature_set)[1][time[train] <= cutoff]
            for feature_set in (self._output_features, self._replace_targets(target))
        )
        require_condition(
            # Not exact, since a learner may tune its smoothing on all of its rows.
            all(
                are_close(a, b) or _compute_spearman(a, b) > 0.85
                for a, b in zip(original.T, changed.T, strict=True)
            ),
            f"{self.name} encodes training rows from later rows' targets. `own` may use only the past.",
        )

    def _require_no_future_events(self, rows: Array, cutoff: float) -> None:
        task = self.fixture.examples.task
        tables = {name: _perturb_future_events(table, cutoff) for name, table in task.tables.items()}
        other = OperatorUnderTest(
            self.name, TaskFixture(task.with_keys(tables=tables), self.fixture.registry)
        )
        original, changed = (
            _evaluate_formulas(subject._proposal, subject._output_features.examples, rows)
            for subject in (self, other)
        )
        for name in original.keys() & changed.keys():
            require_condition(
                are_close(original[name], changed[name]),
                f"{name} changes with events at or after a row's time. Read only those strictly before it.",
            )


def _apply_steps(steps: Sequence[Step], rows: Rows) -> Rows:
    for step in steps:
        rows = step.prepare(rows)
    return rows


def _compute_spearman(first: Array, second: Array) -> float:
    ranks = pd.DataFrame({"first": first, "second": second}).rank().fillna(0)
    return float(np.nan_to_num(ranks.corr().iloc[0, 1]))


def _evaluate_formulas(proposal: Proposal, examples: Examples, rows: Array) -> Rows:
    """Return the values at `rows` of the numeric features in `proposal` that need no fitting."""
    formulas = {f.name: f.source for f in proposal.features if isinstance(f.source, Expr) and not f.levels}
    return dict(
        zip(
            formulas,
            evaluate_matrix(list(formulas.values()), take_rows(examples.columns, rows)).T,
            strict=True,
        )
    )


def _perturb_future_events(table: SideTable, cutoff: float) -> SideTable:
    """Return `table` with each event at or after `cutoff` duplicated with different values."""
    if not table.time:
        return table
    events = read_table(table.path)
    times = to_rows(events, infer_types(events[[table.time]], ordered=[table.time]))[table.time]
    later = events[times >= cutoff]
    numbers = later.select_dtypes("float").columns.difference([*table.on, table.time])
    return table.model_copy(update={"path": pd.concat([events, later.assign(**(later[numbers] + 100))])})
