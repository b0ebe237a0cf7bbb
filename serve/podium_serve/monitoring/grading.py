"""Joins logged predictions with labels that arrived later, and computes a metric on them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic import BaseModel

from podium.arrays import Array, Rows, concatenate_rows, select_top_class, take_rows
from podium.errors import InputError, suggest_name
from podium.manifest import Manifest
from podium.metrics import Metric, find_metric
from podium.parsing import to_text
from podium.reading import read_table
from podium.registry import get_installed_registry
from podium.schema import (
    describe_source,
    find_column,
    read_finite_numbers,
    read_numbers,
    require_columns,
    to_rows,
)
from podium_serve.monitoring.log_reader import LogReader
from podium_serve.observability.prediction_log import INPUT_PREFIX, OUTPUT_PREFIX
from podium_table.labels import MISSING, UNKNOWN, Labels
from podium_table.survival import read_events

CONTEXT_ROLES = ("query", "group", "event", "naive_error")
"""Arguments of a metric without which its value would have another meaning."""
COLUMN_ROLES = ("target", "weight", *CONTEXT_ROLES)


class Grade(BaseModel):
    """A metric on the logged rows that have labels.

    Attributes:
        metric: The metric's name.
        score: Its value, or the mean over the targets. It is NaN where undefined, as AUC is for one class.
        row_count: The number of those rows.
    """

    metric: str
    score: float
    row_count: int


def grade_log(
    manifest: Manifest, log: LogReader, path: Path, metric_name: str | None, label_columns: Sequence[str]
) -> Grade:
    """Grade the logged predictions.

    Args:
        manifest: The served bundle's manifest.
        log: Its prediction log.
        path: A table of labels, with the task's id column, all inputs, or `request_id` and optionally `row`.
        metric_name: A registered metric. None uses the task's.
        label_columns: ROLE=NAME for each column of that table that has one of `COLUMN_ROLES`.

    Raises:
        InputError: The table or an argument is invalid, or no logged row has a label.
    """
    columns = _parse_column_roles(label_columns)
    metric = _find_metric(manifest, metric_name or manifest.metric, columns)
    labels = read_table(path)
    targets = _find_targets(manifest, labels, columns.pop("target", None))
    labels = require_columns(labels, [*targets, *columns.values()])
    output = _select_output(manifest, metric)
    labels, predictions = _join_labels(manifest, log, labels, OUTPUT_PREFIX + output)
    scores = []
    is_graded = np.zeros(len(labels), bool)
    for index, target in enumerate(targets):
        truth, is_known = _read_truth(manifest, labels, target)
        if is_known.any():
            prediction = (predictions[:, index] if len(targets) > 1 else predictions)[is_known]
            arguments = {role: _read_argument(labels[is_known], role, name) for role, name in columns.items()}
            scores.append(_compute_score(manifest, metric, truth[is_known], prediction, arguments))
            is_graded |= is_known
    if not scores:
        raise InputError(f"{path}, column {targets[0]!r} is empty for every logged row. Add their labels.")
    return Grade(metric=metric.name, score=float(np.mean(scores)), row_count=int(is_graded.sum()))


def _parse_column_roles(pairs: Sequence[str]) -> dict[str, str]:
    columns = {}
    for pair in pairs:
        role, _, name = pair.partition("=")
        if role not in COLUMN_ROLES or not name:
            raise InputError(f"--column {pair!r} is not ROLE=NAME. {suggest_name(role, COLUMN_ROLES)}")
        columns[role] = name
    return columns


def _find_metric(manifest: Manifest, name: str, columns: dict[str, str]) -> Metric:
    is_list = manifest.output_spec.kind == "items"
    kind = "list_metrics" if is_list else "metrics"
    try:
        metric = find_metric(name, get_installed_registry(), kind, has_query="query" in columns)
    except InputError as error:
        raise InputError(f"{error} Set --metric.") from error
    if is_list:
        if any(map(metric.has_parameter, ("degrees", "lists", "counts"))):
            raise InputError(f"Metric {name!r} needs the training clicks. Set --metric, such as ndcg@10.")
    elif metric.takes != "rank" and (metric.takes == "value") == bool(manifest.classes):
        raise InputError(f"Metric {name!r} takes a {metric.takes}, which this model lacks. Set --metric.")
    elif (roles := list(filter(metric.has_parameter, CONTEXT_ROLES))) and columns.keys().isdisjoint(roles):
        raise InputError(f"Metric {name!r} needs --column {roles[0]}=NAME. Add that, or set --metric.")
    return metric


def _find_targets(manifest: Manifest, labels: pd.DataFrame, target: str | None) -> list[str]:
    if target:
        return [target]
    # The columns of multiclass probabilities are named by class, so the manifest lacks the target's name.
    is_per_class = manifest.output_spec.kind == "probabilities" and len(manifest.classes) > 2
    return [labels.columns[-1]] if is_per_class else manifest.answer.columns


def _select_output(manifest: Manifest, metric: Metric) -> str:
    if manifest.output_spec.kind == "items":
        return "items"
    # The served labels include the tuned thresholds, which belong to the task's metric.
    return "label" if metric.takes == "label" and metric.name == manifest.metric else "prediction"


def _join_labels(
    manifest: Manifest, log: LogReader, labels: pd.DataFrame, output: str
) -> tuple[pd.DataFrame, Array]:
    """Return the row of `labels` for each logged row that has one, and the column `output` of those rows."""
    source = describe_source(labels)
    keys = _read_keys(manifest, labels)
    index = pd.MultiIndex.from_arrays(list(keys.values()))
    for key in index[index.duplicated()]:
        raise InputError(f"{source} repeats {dict(zip(keys, key, strict=True))}. Keep one label for it.")
    parts = []
    for rows in log.iterate_columns(list({*keys, "row", output})):
        indices = index.get_indexer(pd.MultiIndex.from_arrays([rows[name] for name in keys]))
        if list(keys) == ["request_id"] and rows["row"][indices >= 0].any():
            raise InputError(f"{source} labels a request with several rows. Add the column 'row', from 0.")
        if output in rows and (indices >= 0).any():
            parts.append(take_rows({"index": indices, "output": rows[output]}, indices >= 0))
    if not parts:
        raise InputError(
            f"No row of {source} matches the column {next(iter(keys))!r} of {log.directory}, in "
            f"a row with {output!r}. "
            "Give the labels of logged rows, and send the id column or a request id with each request."
        )
    joined = concatenate_rows(parts)
    return labels.iloc[joined["index"]].reset_index(drop=True), joined["output"]


def _read_keys(manifest: Manifest, labels: pd.DataFrame) -> Rows:
    """Return the columns that identify each row of `labels`, by their names in the prediction log."""
    id_column = manifest.answer.id and find_column(labels, manifest.answer.id)
    if "request_id" in labels and (manifest.answer.id != "request_id" or "row" in labels):
        keys = {"request_id": labels["request_id"].astype(str).to_numpy(object)}
        return keys | ({"row": read_finite_numbers(labels, "row").astype(int)} if "row" in labels else {})
    if id_column:
        return {"id": to_text(labels[id_column])}
    inputs = [column for column in manifest.inputs if not column.is_list]
    if inputs and all(find_column(labels, column.name) for column in inputs):
        return {INPUT_PREFIX + name: values for name, values in to_rows(labels, inputs).items()}
    names = " or ".join(map(repr, filter(None, ["request_id", manifest.answer.id])))
    raise InputError(
        f"{describe_source(labels)} has no column {names}. Add it to identify the rows, or add all of the "
        f"model's inputs: {[column.name for column in inputs[:20]]}."
    )


def _read_truth(manifest: Manifest, labels: pd.DataFrame, target: str) -> tuple[Array, Array]:
    """Return the values, class indices or item strings [N] of `target`, and the mask of the known ones."""
    if manifest.output_spec.kind == "items":
        items = to_text(labels[target])
        return items, items != ""
    if not manifest.classes:
        values = read_numbers(labels, target)
        return values, np.isfinite(values)
    codes = _encode_labels(manifest, labels[target])
    for label in labels[target][codes == UNKNOWN]:
        raise InputError(
            f"{describe_source(labels)}, column {target!r}: {label!r} is none of the classes "
            f"{manifest.classes[:20]}. Correct it, or name the right column with --column target=NAME."
        )
    return codes, codes != MISSING


def _encode_labels(manifest: Manifest, column: pd.Series) -> Array:
    return Labels(manifest.classes, np.empty(0, int), "str", False).encode_column(column)


def _read_argument(labels: pd.DataFrame, role: str, name: str) -> Array:
    if role in ("query", "group"):
        return pd.factorize(labels[name], use_na_sentinel=False)[0]
    return read_events(labels, name) if role == "event" else read_finite_numbers(labels, name)


def _compute_score(
    manifest: Manifest, metric: Metric, truth: Array, prediction: Array, arguments: Rows
) -> float:
    if manifest.output_spec.kind == "items":
        return _score_lists(metric, truth, prediction)
    if prediction.dtype == object:
        prediction = _encode_labels(manifest, pd.Series(prediction))
    elif metric.takes == "label":
        prediction = select_top_class(prediction)
    if "query" in arguments:
        # Ranking metrics expect the rows of each query to be adjacent.
        order = np.argsort(arguments["query"], kind="stable")
        truth, prediction, arguments = truth[order], prediction[order], take_rows(arguments, order)
    absent_arguments = dict.fromkeys(["weight", *CONTEXT_ROLES])
    return float(metric.bind(**(absent_arguments | arguments))(truth, prediction))


def _score_lists(metric: Metric, truth: Array, lists: Array) -> float:
    """Score the recommendations `lists` [N, k] against `truth`, [N] strings of space-separated items."""
    queries, ranks = [], []
    for query, (cell, items) in enumerate(zip(truth, lists.tolist(), strict=True)):
        for item in set(cell.split()):
            queries.append(query)
            ranks.append(items.index(item) if item in items else np.inf)
    return float(metric.bind(queries=np.array(queries))(np.array(ranks, float)))
