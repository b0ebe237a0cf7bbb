"""`kind = "ctr"`: a table task whose rows are impressions."""

from dataclasses import dataclass, replace
from typing import Any, override

import numpy as np
import pandas as pd

from podium.arrays import Array
from podium.effort import Effort
from podium.errors import InputError
from podium.examples import Examples, ScoreFunction
from podium.registry import Registry
from podium.results import Section
from podium.schema import find_column, require_columns
from podium_ctr.metrics import build_click_sections, group_auc
from podium_ctr.position_step import add_position_step
from podium_ctr.sparse import libffm
from podium_ctr.sparse.multi_valued import add_token_step
from podium_ctr.task import CtrTask
from podium_table.domain import TableDomain
from podium_table.labels import encode_labels
from podium_table.targets import log_positive_label


@dataclass(kw_only=True, eq=False)
class CtrExamples(Examples):
    """Examples of a "ctr" task, one for each impression."""

    task: CtrTask

    @property
    def users(self) -> Array | None:
        """The codes [N] that group AUC groups by: `group`, else `query`, else `time_per`."""
        return next((key for key in (self.group, self.query, self.time_per) if key is not None), None)

    @property
    @override
    def prefers_stack(self) -> bool:
        return self.time is not None

    @override
    def select_representative_rows(self, rows: Array) -> Array:
        is_sampled = np.random.default_rng(0).random(len(rows)) < self.task.negative_share
        return rows[is_sampled | (self.truth[rows] == 0)]

    @override
    def judge(self, rows: Array) -> ScoreFunction:
        return Examples.judge(replace(self, group=self.users), rows)

    @override
    def describe(self, rows: Array, prediction: Array) -> list[Section]:
        if self.problem != "binary":
            return []
        positions = self.columns[self.task.position] if self.task.position else None
        weight, users, row_positions = (
            values if values is None else values[rows] for values in (self.weight, self.users, positions)
        )
        return build_click_sections(self.truth[rows], prediction[:, 0], weight, users, row_positions)


class CtrDomain(TableDomain):
    """The table domain with multi-valued columns, positions and negative downsampling."""

    task_type = CtrTask

    @override
    def examples(self, task: Any, effort: Effort) -> Examples:
        task = libffm.complete_task(task) if task.format == "libffm" else task
        frame = self.read_train_rows(task)
        keys: dict[str, Any] = {"categorical": [*task.categorical, *task.multi_valued]}
        if task.negative_share < 1 and task.target:
            # Downsampling can make the negative class the rarer one, so the positive label is fixed first.
            frame, keys["positive_label"] = _downsample_negatives(frame, task)
        examples = self.build_examples(frame, task.with_keys(**keys), effort)
        impressions = CtrExamples(**vars(examples) | {"task": task})
        if impressions.problem == "multiclass":
            raise InputError(
                f"target={task.target[0]!r} has {len(examples.classes)} classes, but a ctr task expects 2. "
                'Use kind = "table", or a metric for numbers.'
            )
        if impressions.metric.function is group_auc and impressions.users is None:
            raise InputError(
                "metric='group_auc' needs a user column, but `group`, `query` and `time_per` are unset. "
                "Set one of them."
            )
        return add_position_step(add_token_step(_reweight_negatives(impressions), task), task)

    @override
    def list_training_only_columns(self, task: Any, registry: Registry) -> list[str]:
        return list(dict.fromkeys([*super().list_training_only_columns(task, registry), *task.training_only]))

    @override
    def read_train_rows(self, task: Any) -> pd.DataFrame:
        frame = libffm.read_frame(task.train) if task.format == "libffm" else super().read_train_rows(task)
        return require_columns(frame, [task.position, *task.target])

    @override
    def test_rows(self, task: Any) -> pd.DataFrame | None:
        if task.test is None:
            return None
        frame = libffm.read_frame(task.test) if task.format == "libffm" else super().test_rows(task)
        if task.position and frame is not None and not find_column(frame, task.position):
            # Otherwise it would be left out of training, like any column that the test lacks.
            return frame.assign(**{task.position: np.nan})
        return frame


def _downsample_negatives(frame: pd.DataFrame, task: CtrTask) -> tuple[pd.DataFrame, str]:
    """Return all clicks with `negative_share` of the other labelled rows, and the positive label."""
    labels = encode_labels(frame[task.target[0]], task.positive_label)
    if len(labels.classes) != 2 or task.query:
        raise InputError(
            f"negative_share={task.negative_share} needs 2 classes and no `query`, got "
            f"{len(labels.classes)} classes and query={task.query!r}. Remove `negative_share`."
        )
    log_positive_label(labels)
    is_sampled = np.random.default_rng(0).random(len(frame)) < task.negative_share
    return frame[(labels.codes == 1) | ((labels.codes == 0) & is_sampled)], labels.classes[1]


def _reweight_negatives(examples: CtrExamples) -> CtrExamples:
    """Return `examples` with sampled negatives weighted by 1 / `negative_share`, for fitting and scoring."""
    if examples.task.negative_share == 1:
        return examples
    is_downsampled = np.arange(len(examples)) < len(examples) - examples.extra_row_count
    inverse_probability = np.where(
        is_downsampled & (examples.truth == 0), 1 / examples.task.negative_share, 1.0
    )
    weight, fit_weight = (
        inverse_probability * (1 if weights is None else weights)
        for weights in (examples.weight, examples.fit_weight)
    )
    return replace(examples, weight=weight / weight.mean(), fit_weight=fit_weight / fit_weight.mean())
