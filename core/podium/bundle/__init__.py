"""The bundle: the exported ensemble that computes the submission, `podium predict` and gRPC responses.

    test file -> request -> Step.prepare -> Runtime -> Step.decode -> output tensors -> submission

`submission` converts both ends, `runtime` executes the graph, and `storage` reads and writes the directory.
`podium.output_spec` defines what the output tensors mean. `shapley`, `background` and `explanation_table`
attribute a prediction to the request's columns.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from filelock import FileLock

from podium.arrays import Rows, concatenate_rows, count_rows, iterate_batches, take_rows
from podium.atomic_write import get_lock_path, wrap_write_errors
from podium.bundle.background import complete_background
from podium.bundle.explanation_table import build_explanation_table, check_output_name
from podium.bundle.probabilities import predict_probabilities
from podium.bundle.runtime import Runtime, create_runtime
from podium.bundle.shapley import estimate_shapley_values
from podium.bundle.storage import (
    GRAPH_FILENAME,
    find_bundle,
    get_step_directory,
    read_background,
    read_manifest,
    replace_state,
    resolve_step_types,
    save_state,
)
from podium.bundle.submission import build_request, build_submission, read_row_batches, read_rows
from podium.effort import count_allowed_cores
from podium.errors import InputError, InstallationError, MissingPluginError, make_import_error
from podium.manifest import Manifest, Tensor
from podium.reading import read_table
from podium.registry import Registry, get_installed_registry
from podium.schema import describe_source
from podium.steps import Step

__all__ = [
    "Bundle",
    "build_request",
    "build_submission",
    "find_bundle",
    "load",
    "read_manifest",
    "read_row_batches",
    "read_rows",
    "run_steps",
    "save_state",
]


MAX_THREADS_PER_BATCH = 32
"""Each additional thread needs `batch_rows` divided by this many rows, to cover its start-up cost."""


def run_steps(steps: Sequence[Step], runtime: Runtime, rows: Rows) -> Rows:
    """Return the outputs for `rows`: each of `steps` prepares, `runtime` executes, and each step decodes."""
    if not steps:
        return runtime(rows)
    if (stored := steps[0].known(rows)) is not None:
        return stored
    prepared = steps[0].prepare(rows)
    return steps[0].decode(rows, prepared, run_steps(steps[1:], runtime, prepared))


@dataclass
class Bundle:
    """A trained ensemble. Open one with `podium.load`.

    Attributes:
        folder: The bundle directory.
        manifest: The description of its inputs and outputs.
        steps: The steps around the graph, in order.
        runtime: Executes the graph.
        registry: The plugins that provide its steps and its format.
        threads: The maximum number of threads for one call of `score`.
        background: The reference rows of explanations. A column that it lacks is taken as missing.
    """

    folder: Path
    manifest: Manifest
    steps: Sequence[Step]
    runtime: Runtime
    registry: Registry
    threads: int
    background: Rows = field(default_factory=dict)

    def score(self, rows: Rows | pd.DataFrame) -> Rows:
        """Compute the output tensors. This method is thread-safe.

        Args:
            rows: An array with N rows for each of `manifest.inputs`, or a DataFrame as for `predict`.

        Returns:
            An array with N rows for each of `manifest.outputs`.
        """
        if isinstance(rows, pd.DataFrame):
            rows = build_request(self.manifest, self.read_rows(rows))
        row_count = count_rows(rows)
        batch_rows = self.manifest.batch_rows
        thread_count = min(self.threads, 1 + row_count * MAX_THREADS_PER_BATCH // batch_rows)
        batch_count = thread_count * math.ceil(row_count / batch_rows / thread_count)
        if batch_count <= 1:
            return run_steps(self.steps, self.runtime, rows)
        order = self.steps[0].order_rows(rows) if self.steps else None
        ordered = rows if order is None else take_rows(rows, order)
        batches = iterate_batches(ordered, math.ceil(row_count / batch_count))
        with ThreadPoolExecutor(thread_count) as pool:
            outputs = concatenate_rows(list(pool.map(partial(run_steps, self.steps, self.runtime), batches)))
        return outputs if order is None else take_rows(outputs, np.argsort(order))

    def predict(self, rows: pd.DataFrame | Path | str) -> pd.DataFrame:
        """Return the submission for `rows`, a DataFrame or a file with the columns of the task's test file.

        Raises:
            InputError: A required column is absent, or a value cannot be converted to its column's type.
        """
        frame = self.read_rows(rows)
        outputs = self.score(build_request(self.manifest, frame))
        return build_submission(self.manifest, frame, outputs, self.registry)

    def predict_probabilities(self, rows: pd.DataFrame | Path | str) -> pd.DataFrame:
        """Return the id and each class's probability for `rows`, whatever the metric.

        Raises:
            InputError: The model has no classes, or `rows` is invalid.
        """
        return predict_probabilities(self, self.read_rows(rows))

    @property
    def is_explainable(self) -> bool:
        """Whether `explain` and `compute_contributions` apply to this kind of task."""
        has_lists = any(column.is_list for column in self.manifest.inputs)
        return not has_lists and self.registry.get("domains", self.manifest.kind).is_explainable

    def explain(
        self,
        rows: pd.DataFrame | Path | str,
        *,
        output: str | None = None,
        background: pd.DataFrame | Path | str | None = None,
    ) -> pd.DataFrame:
        """Attribute each prediction, a value or a probability, to the input columns as Shapley values.

        Args:
            rows: A DataFrame or a file with the columns of the task's test file.
            output: The class or target to explain. None explains each row's most probable class, or each
                target in a row of its own, and names it in the column `output`.
            background: Rows to compare with, in place of the stored background. The time is proportional to
                their number, beyond 16.

        Returns:
            The id, `base_value`, and the contribution of each other column of `rows`, which is 0 for a column
            that the model does not read. `base_value` and the contributions sum to the prediction.

        Raises:
            InputError: The task's kind cannot be explained, or an argument is invalid.
        """
        self._check_explainable()
        check_output_name(self.manifest, output)
        bundle = self
        if background is not None:
            if (reference := self.read_rows(background)).empty:
                raise InputError(f"`background` ({describe_source(reference)}) has no rows. Give at least 1.")
            bundle = replace(self, background=build_request(self.manifest, reference))
        frame = self.read_rows(rows)
        tensors = bundle.compute_contributions(build_request(self.manifest, frame))
        return build_explanation_table(self.manifest, frame, tensors, output)

    def compute_contributions(self, rows: Rows) -> Rows:
        """Compute the tensors of an explanation. This method is thread-safe.

        Args:
            rows: An array with N rows for each of the D `manifest.inputs`.

        Returns:
            `base_value`, [N] or [N, K] like `prediction`, and `contributions`, [N, D] or [N, D, K].

        Raises:
            InputError: The task's kind cannot be explained.
        """
        self._check_explainable()
        base_value, contributions = estimate_shapley_values(
            lambda points: self.score(points)["prediction"],
            rows,
            complete_background(self.manifest.inputs, self.background),
        )
        base_values = np.full((len(contributions), *base_value.shape), base_value)
        return {"base_value": base_values, "contributions": contributions}

    def describe_explanations(self) -> list[Tensor]:
        """Return the tensors that `compute_contributions` returns, or [] if it does not apply."""
        if not self.is_explainable:
            return []
        parts = next(tensor.shape[1:] for tensor in self.manifest.outputs if tensor.name == "prediction")
        return [
            Tensor(name="base_value", dtype="float64", shape=[-1, *parts]),
            Tensor(name="contributions", dtype="float64", shape=[-1, len(self.manifest.inputs), *parts]),
        ]

    def _check_explainable(self) -> None:
        if not self.is_explainable:
            raise InputError(
                f"{self.folder} has kind={self.manifest.kind!r}, which cannot be explained by input column: "
                "its requests identify stored data, such as a series, a node or a user. "
                "Read the feature importance in the run's report.html."
            )

    def read_rows(self, rows: pd.DataFrame | Path | str) -> pd.DataFrame:
        """Read `rows`, a DataFrame or a file, with the reader that read the task's test file."""
        return read_rows(self.manifest, rows, self.registry)

    def add_table_rows(self, table: str, frame: pd.DataFrame) -> Bundle | None:
        """Return an in-memory copy with the rows `frame` added to `table`, or None if no step reads it."""
        return self._replace_steps([step.refreshed(table, frame) for step in self.steps])

    def _replace_steps(self, updated: list[Step | None]) -> Bundle | None:
        """Return a copy with each of `updated` that is not None, or None if there is no such step."""
        steps = [new or old for new, old in zip(updated, self.steps, strict=True)]
        return replace(self, steps=steps) if any(updated) else None

    def preload_state(self) -> None:
        """Read the steps' memory-mapped indexes, so that no call of `score` waits for the disk."""
        for step in self.steps:
            step.preload_state()

    def build_caches(self) -> None:
        """Compute the steps' lazy state, so that neither `score` nor `add_table_rows` waits for it."""
        for step in self.steps:
            step.build_caches()

    def refresh(self, tables: dict[str, Any], *, refit: bool = False) -> None:
        """Add newer rows to named tables, on disk and in this object.

        Concurrent calls, from any process, run one after another. A failed call changes nothing.

        Args:
            tables: A file or a DataFrame for each table name.
            refit: Whether to then fit a recommender's item graphs on all clicks, even if no fit is due.

        Raises:
            InputError: The bundle uses no such table, the rows are invalid, the directory is read-only, or
                `refit` is set for a bundle that defers no fit.
        """
        frames = {table: read_table(source) for table, source in tables.items()}
        directory = self.folder.resolve()
        # The lock is beside the directory, which is replaced while the lock is held.
        with wrap_write_errors(directory), FileLock(get_lock_path(directory)):
            # Another object or process may have refreshed the directory since this object was loaded.
            bundle = load(directory, threads=self.threads, registry=self.registry)
            for table, frame in frames.items():
                if (updated := bundle.add_table_rows(table, frame)) is None:
                    raise InputError(
                        f"{self.folder} uses no table {table!r}. Name a table that its features read."
                    )
                bundle = updated
            if refit:
                if (updated := bundle._replace_steps([x.refit_state() for x in bundle.steps])) is None:
                    raise InputError(
                        f"{self.folder} has kind={self.manifest.kind!r}, and no item graphs to fit. "
                        "Refresh it without `refit`."
                    )
                bundle = updated
            replace_state(directory, bundle.manifest, bundle.steps)
            saved = load(directory, threads=self.threads, registry=self.registry)
            self.manifest = saved.manifest
            self.steps = saved.steps
            self.runtime = saved.runtime


def load(path: Path | str, *, threads: int | None = None, registry: Registry | None = None) -> Bundle:
    """Open a bundle. A bundle contains no code, so only the code of installed plugins runs.

    Args:
        path: A run directory, or its model/ directory.
        threads: The maximum number of scoring threads. None uses all allowed cores.
        registry: The plugins to use. None uses the installed plugins.

    Returns:
        The bundle, ready to predict.

    Raises:
        InputError: `path` holds no bundle, or the bundle is damaged or needs a newer Podium or plugin.
    """
    directory = find_bundle(path)
    registry = registry or get_installed_registry()
    manifest = read_manifest(directory)
    step_types = resolve_step_types(directory, manifest, registry)
    try:
        steps = [
            step_type.load(get_step_directory(directory, index), manifest.steps[index].version)
            for index, step_type in enumerate(step_types)
        ]
        runtime = create_runtime(directory / GRAPH_FILENAME)
        background = read_background(directory)
    except MissingPluginError, InstallationError:
        raise
    except ModuleNotFoundError as error:
        raise make_import_error(f"The bundle {directory}", error.name or "", repr(error)) from error
    except Exception as error:
        raise InputError(f"{directory} is damaged: {error}. Copy or export the bundle again.") from error
    return Bundle(directory, manifest, steps, runtime, registry, threads or count_allowed_cores(), background)
