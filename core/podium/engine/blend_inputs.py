"""Reads the members of `podium.blend`: finished runs, and other tools' prediction files."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.bundle import build_request, load
from podium.engine.artifacts.ownership import TEST_FILE
from podium.engine.artifacts.writers import METRIC_FIELDS
from podium.engine.context.split import Split
from podium.engine.ensemble.score_conversion import convert_scores, parse_class_values
from podium.errors import InputError
from podium.examples import Examples, Problem
from podium.expressions import Column, evaluate
from podium.folds import Fold
from podium.metrics import Loss, Metric, PredictionType, find_metric, import_metric
from podium.output_spec import ItemsOutput
from podium.reading import read_table
from podium.results import Result
from podium.schema import ColumnType, align_rows_by_id, find_column, read_finite_numbers, to_rows
from podium.task import Task

type Source = pd.DataFrame | Path | str
type MetricChoice = str | Metric | Callable[..., float] | None
FOLDS_FILE = "folds.parquet"
FOLD_COLUMNS = ["row", "fold", "audit"]
DEFAULT_METRICS = {"value": "rmse", "probability": "logloss", "label": "accuracy"}


@dataclass(frozen=True)
class BlendMember:
    """One member of a blend of runs.

    Attributes:
        name: The path of the run or of the out-of-fold file.
        origin: "run", or "outside" for another tool's files.
        out_of_fold: [examples, width], with NaN for examples that no fold validates.
        predict_test: Returns the test predictions, shaped like a bundle's "prediction" output.
    """

    name: str
    origin: str
    out_of_fold: Array
    predict_test: Callable[[], Array]


class FinishedRun:
    """The outputs of a run, read back from its directory.

    Args:
        directory: The run's directory.
        metric: Replaces the run's metric in `examples`.

    Attributes:
        result: The contents of result.json.
        bundle: The loaded bundle.
        folds: The contents of folds.parquet.
        out_of_fold: The contents of oof.parquet.
        warnings: Messages for the result of a blend in which this run is the first.

    Raises:
        InputError: `directory` holds no finished run, or one that recommends lists.
    """

    def __init__(self, directory: Path, metric: MetricChoice = None) -> None:
        self.directory = directory
        self.warnings: list[str] = []
        self._metric = metric
        self.result = Result.read(directory)
        self.bundle = load(directory)
        if isinstance(self.bundle.manifest.output_spec, ItemsOutput):
            raise InputError(
                f"{directory} recommends lists, whose candidates differ by run. They cannot be blended."
            )
        self.folds = read_table(directory / FOLDS_FILE)
        self.out_of_fold = read_table(directory / "oof.parquet")

    @cached_property
    def split(self) -> Split:
        """The validation and audit rows. The folds have no training rows."""
        rows = self.folds["row"].to_numpy(int)
        fold_indexes = self.folds["fold"].to_numpy(int)
        audit = np.zeros(rows.max() + 1, bool)
        audit[rows] = self.folds["audit"]
        folds = [Fold(rows[:0], rows[fold_indexes == index]) for index in np.unique(fold_indexes)]
        return Split(self.result.validator, False, folds, audit, rows[:0])

    @cached_property
    def examples(self) -> Examples:
        """The examples, with only the fields that fitting and scoring a blend need."""
        manifest = self.bundle.manifest
        problem: Problem = "multiclass" if len(manifest.classes) > 2 else "binary"
        origins = self.folds.drop_duplicates("row").sort_values("row").drop(columns=FOLD_COLUMNS)
        fields: dict[str, Any] = {
            name: self.scatter_rows(self.out_of_fold[name].to_numpy(), 0)
            for name in METRIC_FIELDS
            if name in self.out_of_fold
        }
        truth = self.scatter_rows(self.out_of_fold["truth"].to_numpy(), 0)
        metric, has_direction = self._resolve_metric()
        examples = Examples(
            task=Task(train=self.out_of_fold),
            columns={},
            roles={},
            problem=problem if manifest.classes else "regression",
            metric=metric,
            target=truth,
            truth=truth,
            inputs=manifest.inputs,
            answer=manifest.answer,
            classes=manifest.classes,
            fit_weight=fields.get("weight"),
            origins={name: self.scatter_rows(values.to_numpy(), 0) for name, values in origins.items()},
            **fields,
        )
        if not has_direction:
            predictions = self.out_of_fold[self.prediction_columns].to_numpy(float)
            examples.metric = _infer_direction(examples, self.split.validated, predictions)
        return examples

    @property
    def width(self) -> int:
        """The number of scores for each example."""
        return len(self.prediction_columns)

    @property
    def prediction_columns(self) -> list[str]:
        """The names of the prediction columns of oof.parquet."""
        return [name for name in self.out_of_fold if name.startswith("prediction")]

    def scatter_rows(self, values: Array, fill_value: float) -> Array:
        """Return [examples, ...], with `values` at the validated examples and `fill_value` elsewhere."""
        rows = self.out_of_fold["row"].to_numpy(int)
        scattered = np.full((rows.max() + 1, *values.shape[1:]), fill_value, values.dtype)
        scattered[rows] = values
        return scattered

    def read_test_rows(self, source: Source | None) -> pd.DataFrame | None:
        """Return the rows of `source`, or by default those of the run's own test, if it had one."""
        if source is None:
            saved_path = self.directory / TEST_FILE
            source = self.result.test_file or (saved_path if saved_path.exists() else None)
        return None if source is None else self.bundle.read_rows(source)

    def convert_scores(self, predictions: Array, reference: FinishedRun) -> Array:
        """Convert this run's `predictions` to the classes or values of `reference`.

        Args:
            predictions: [N] or [N, width], as a bundle's "prediction" output.
            reference: The blend's first run.

        Returns:
            The predictions in the shape that the bundle of `reference` would give.
        """
        classes, new_classes = self.bundle.manifest.classes, reference.bundle.manifest.classes
        if classes == new_classes:
            return predictions
        rows = {"scores": predictions.reshape(-1, self.width)}
        scores = convert_scores([Column("scores", part) for part in range(self.width)], classes, new_classes)
        converted = np.column_stack([evaluate(score, rows) for score in scores])
        # Several targets have two classes or none, and so keep their shape.
        if self.width == reference.width:
            return converted.reshape(predictions.shape)
        return converted[:, 0] if reference.width == 1 else converted

    def to_member(self, reference: FinishedRun, test_frame: pd.DataFrame | None) -> BlendMember:
        """Return this run as a member of a blend.

        Args:
            reference: The blend's first run.
            test_frame: The test rows, with this run's columns.

        Raises:
            InputError: This run's folds or targets differ from those of `reference`.
        """
        _check_folds(self.directory, reference)
        has_classes = bool(self.bundle.manifest.classes and reference.bundle.manifest.classes)
        truth, expected = (run._decode_truth(as_labels=has_classes) for run in (self, reference))
        class_sets = {frozenset(run.bundle.manifest.classes) for run in (self, reference)}
        if not np.array_equal(truth, expected) or (has_classes and len(class_sets) > 1):
            raise InputError(
                f"{self.directory} and {reference.directory} predict different targets. "
                "Blend runs with the same `target` and training rows."
            )
        predictions = self.convert_scores(
            self.out_of_fold[self.prediction_columns].to_numpy(float), reference
        )

        def predict_test() -> Array:
            assert test_frame is not None
            outputs = self.bundle.score(build_request(self.bundle.manifest, test_frame))
            return self.convert_scores(outputs["prediction"], reference)

        out_of_fold = self.scatter_rows(predictions.reshape(-1, reference.width), np.nan)
        return BlendMember(str(self.directory), "run", out_of_fold, predict_test)

    def _decode_truth(self, *, as_labels: bool) -> Array:
        truth = self.out_of_fold["truth"].to_numpy()
        if not (classes := self.bundle.manifest.classes):
            return truth
        return (np.array(classes, object) if as_labels else parse_class_values(classes))[truth.astype(int)]

    def _resolve_metric(self) -> tuple[Metric, bool]:
        """Return the blend's metric, and whether its direction is known: a plain function's is not."""
        manifest = self.bundle.manifest
        has_labels = manifest.answer.output == "label"
        takes: PredictionType = "label" if has_labels else "probability" if manifest.classes else "value"
        metric = self._metric or manifest.metric
        # A Python function may have the name of a registered metric.
        task_metric = self.result.task.get("metric")
        is_function = isinstance(task_metric, dict) or task_metric in ("function", "method")
        if self._metric is None and (is_function or manifest.metric == "custom"):
            metric = DEFAULT_METRICS[takes]
            self.warnings.append(
                f"A run stores no code, so the Python metric {manifest.metric!r} of {self.directory} is "
                f"replaced by {metric}. To blend by it, give --metric MODULE:FUNCTION, or `metric=`."
            )
        if isinstance(metric, str) and ":" in metric:
            metric = import_metric(metric, Path())
        if isinstance(metric, str):
            metric = find_metric(metric, self.bundle.registry, has_query="query" in self.out_of_fold)
        if not isinstance(metric, Metric):
            name = getattr(metric, "__name__", "<")
            loss: Loss = "logloss" if manifest.classes else "l2"
            return Metric(metric, takes, loss=loss, name="custom" if name.startswith("<") else name), False
        metric_takes = "label" if metric.postprocess == "top_k" else metric.takes
        if metric_takes != takes and (metric_takes != "rank" or "query" not in self.out_of_fold):
            raise InputError(
                f"metric={metric.name!r} scores a {metric_takes}, but {self.directory} submits a {takes}. "
                "Choose another metric, or put another run first."
            )
        return metric, True


def _infer_direction(examples: Examples, rows: Array, predictions: Array) -> Metric:
    """Return the metric of `examples`, directed so that the truth of `rows` beats shifted `predictions`."""
    perfect = examples.truth[rows, None].astype(float)
    if examples.classes:
        perfect = np.eye(len(examples.classes))[examples.truth[rows].astype(int)][:, -examples.width :]
        perfect = 0.999 * perfect + 0.001 / len(examples.classes)
    score = examples.judge(rows)
    try:
        is_greater_better = score(perfect) > score(np.roll(predictions, len(rows) // 2, axis=0))
    except Exception as error:
        raise InputError(
            f"metric {examples.metric.name} raised {error!r} for takes={examples.metric.takes!r}. "
            "Declare it with podium.Metric(function, takes=..., greater_is_better=...)."
        ) from error
    return replace(examples.metric, greater_is_better=is_greater_better)


def _check_folds(directory: Path, reference: FinishedRun) -> None:
    if not read_table(directory / FOLDS_FILE)[FOLD_COLUMNS].equals(reference.folds[FOLD_COLUMNS]):
        raise InputError(
            f"{directory} and {reference.directory} have different folds, so a blend of them would leak. "
            "Run both on the same rows, with the same seed and validator, or with the same `fold_column`."
        )


@dataclass(frozen=True)
class MergedTestRows:
    """The test rows of the runs of a blend.

    Attributes:
        frames: Each run's table, or None if there is no test. The first has the columns of all runs.
        conflicts: The columns whose values differ between the tables.
        has_added_columns: Whether the first table has columns that the first run's test lacks.
    """

    frames: Sequence[pd.DataFrame | None]
    conflicts: list[str]
    has_added_columns: bool


def merge_test_rows(runs: list[FinishedRun], source: Source | None) -> MergedTestRows:
    """Read the test rows of each run, in the order of the first run's.

    Args:
        runs: The runs to blend.
        source: The test rows for all runs. None uses the first run's, and takes each other run's columns
            from its own test.
    """
    merged = runs[0].read_test_rows(source)
    if merged is None:
        return MergedTestRows([None] * len(runs), [], False)
    column_count = merged.shape[1]
    own_frames: list[pd.DataFrame | None] = []
    conflicts = []
    for run in runs[1:]:
        own = None if source is not None else _read_aligned_test_rows(run, merged, runs[0])
        own_frames.append(own)
        for column in run.bundle.manifest.inputs:
            if own is None or column.is_list or not (own_name := find_column(own, column.name)):
                continue
            if not find_column(merged, column.name):
                merged = merged.assign(**{column.name: own[own_name].set_axis(merged.index)})
            elif not _have_equal_values(column, own, merged):
                conflicts.append(column.name)
    frames = [merged, *(merged if own is None else own for own in own_frames)]
    return MergedTestRows(frames, conflicts, merged.shape[1] > column_count)


def _read_aligned_test_rows(
    run: FinishedRun, frame: pd.DataFrame, reference: FinishedRun
) -> pd.DataFrame | None:
    """Return the test of `run` in the order of `frame`, or None if it is absent or has other rows."""
    try:
        own = run.read_test_rows(None)
        return None if own is None else align_rows_by_id(own, frame, reference.bundle.manifest.answer.id)
    except InputError:
        return None


def _have_equal_values(column: ColumnType, own: pd.DataFrame, other: pd.DataFrame) -> bool:
    values = to_rows(own, [column])[column.name]
    try:
        other_values = to_rows(other, [column])[column.name]
    except InputError:
        return False
    if column.is_numeric:
        return np.allclose(values, other_values, rtol=1e-12, atol=0, equal_nan=True)
    return np.array_equal(values, other_values)


def read_external_member(
    out_of_fold: Source, test: Source, reference: FinishedRun, test_frame: pd.DataFrame | None
) -> BlendMember:
    """Read another tool's predictions.

    Args:
        out_of_fold: A table with the `row` and `fold` columns of folds.parquet, and the predictions, or
            a run's oof.parquet.
        test: A submission for `test_frame`.
        reference: The blend's first run.
        test_frame: The test rows.

    Raises:
        InputError: There are no test rows, the folds differ, or a prediction is invalid.
    """
    if test_frame is None:
        raise InputError(
            f"{reference.directory} has no test file, and outside files need one. Name it with --test."
        )
    table = read_table(out_of_fold)
    manifest = reference.bundle.manifest
    rows, *predictions = _read_matrix(table, ["row", *reference.prediction_columns]).T
    # Podium's own oof.parquet has one line per example, and its folds are in the file beside it.
    is_own_format = bool(find_column(table, "truth")) and not find_column(table, "fold")
    keys = ["row", "truth"] if is_own_format else ["row", "fold"]
    expected = (reference.out_of_fold if is_own_format else reference.folds)[keys].to_numpy(float)
    actual = _read_matrix(table, keys)
    if actual.shape != expected.shape or not np.allclose(_sort_rows(actual), _sort_rows(expected), 1e-12, 0):
        raise InputError(
            f"{table.attrs['source']} does not have the rows and {'targets' if is_own_format else 'folds'} "
            f"of {reference.directory / FOLDS_FILE}, so a blend would leak. Train on that file's folds."
        )
    if is_own_format:
        if not isinstance(out_of_fold, pd.DataFrame) and Path(out_of_fold).with_name(FOLDS_FILE).exists():
            _check_folds(Path(out_of_fold).parent, reference)
        else:
            reference.warnings.append(
                f"The folds of {table.attrs['source']} are unchecked: it has no `fold` column, and no "
                f"{FOLDS_FILE} beside it. If they differ from the first run's, the score is optimistic."
            )
    means = pd.DataFrame(np.column_stack(predictions)).groupby(rows).mean().to_numpy()
    submission = align_rows_by_id(read_table(test), test_frame, manifest.answer.id)
    names = manifest.classes if len(manifest.classes) > 2 else manifest.answer.columns
    names = (
        reference.prediction_columns if find_column(submission, reference.prediction_columns[0]) else names
    )
    scores = _read_matrix(submission, names)
    for values, source in ((means, table), (scores, submission)):
        if manifest.classes and len(invalid := values[(values < 0) | (values > 1)]):
            raise InputError(
                f"{source.attrs['source']} has the prediction {invalid[0]:g}, beyond 0 to 1. "
                "Give probabilities."
            )
    test_predictions = scores[:, 0] if len(names) == 1 else scores
    return BlendMember(
        table.attrs["source"], "outside", reference.scatter_rows(means, np.nan), lambda: test_predictions
    )


def _read_matrix(table: pd.DataFrame, names: list[str]) -> Array:
    return np.column_stack([read_finite_numbers(table, name) for name in names])


def _sort_rows(matrix: Array) -> Array:
    return matrix[np.lexsort(matrix.T[::-1])]
