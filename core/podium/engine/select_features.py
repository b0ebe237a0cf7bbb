"""Runs a task's operators without training, and returns the features as a table."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from podium.arrays import Array, count_rows
from podium.effort import Effort
from podium.engine.context.split import make_split
from podium.engine.execution.resources import get_memory_limit
from podium.engine.features.operators import build_first_stage
from podium.engine.features.pipeline import FeaturePipeline
from podium.engine.features.settings import check_names
from podium.expressions import Evaluator
from podium.onnx_graph import FLOAT32_MAX
from podium.parsing import to_text
from podium.registry import get_installed_registry
from podium.schema import require_columns, to_rows
from podium.task import Task, load_task


def select_features(task: Task | Path | str, budget: float = 60, *, seed: int = 0) -> pd.DataFrame:
    """Generate and select features, for use in a model of your own.

    Args:
        task: A task, or the path of its file or directory.
        budget: The time limit in seconds.
        seed: The random seed.

    Returns:
        One row for each training example, and then for each test example. The column "split" is "train",
        "extra" (from `extra_train` or `pseudo_labels`) or "test". Features are float64, in their own units.
        Target encodings of training rows are out of fold, or computed from earlier rows.

    Raises:
        InputError: The task or its data is invalid.
    """
    registry = get_installed_registry()
    effort = Effort(time.time() + 0.8 * budget, 1, seed, registry, get_memory_limit() / 2)
    task = load_task(task)
    check_names(task, registry)
    domain = registry.get("domains", task.kind)
    examples = domain.load_examples(task, effort)
    split = make_split(examples, registry, seed)
    pipeline = FeaturePipeline(build_first_stage(examples, split, effort), registry)
    known = pipeline.run_operators(split, effort).known
    examples = known.examples
    evaluate = Evaluator(examples.columns)
    fitted = {
        feature.name: feature.fit(examples, np.arange(len(examples)), evaluate) for feature in known.features
    }
    train = {
        name: evaluate(feature.expr) if feature.own is None else feature.own
        for name, feature in fitted.items()
    }
    truth = (
        np.array(examples.classes, object)[examples.truth.astype(int)] if examples.classes else examples.truth
    )
    ids = {name: examples.columns[name] for name in [task.id] if name in examples.columns}
    target = task.target[0] if len(task.target) == 1 else "target"
    splits = np.repeat(
        ["train", "extra"], [len(examples) - examples.extra_row_count, examples.extra_row_count]
    )
    parts = [_build_frame(train, {"split": splits, **ids, target: truth}, len(examples))]
    if (frame := domain.test_rows(task)) is not None:
        rows = to_rows(frame, [column for column in examples.inputs if not column.is_list])
        for step in examples.steps:
            rows = step.prepare(rows)
        ids = {
            name: to_text(require_columns(frame, [name])[name])
            for name in ids
            if len(frame) == count_rows(rows)
        }
        evaluate = Evaluator(rows)
        test = {name: evaluate(feature.expr) for name, feature in fitted.items()}
        parts.append(_build_frame(test, {"split": "test", **ids}, count_rows(rows)))
    return pd.concat(parts, ignore_index=True)


def _build_frame(features: dict[str, Array], labels: dict[str, Any], row_count: int) -> pd.DataFrame:
    """Return the `labels` columns, then `features` in float32's range, as libraries refuse infinity."""
    frame = pd.DataFrame(features, index=range(row_count), dtype=np.float64).clip(-FLOAT32_MAX, FLOAT32_MAX)
    frame = frame.rename(columns={name: f"feature({name})" for name in labels})
    return pd.concat([pd.DataFrame(labels, index=frame.index), frame], axis=1)
