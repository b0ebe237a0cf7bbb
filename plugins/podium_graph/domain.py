"""`kind = "graph"`: each labeled node is an example."""

import logging
from dataclasses import replace
from typing import Any, override

import numpy as np
import pandas as pd

from podium.arrays import Array, take_rows
from podium.effort import Effort
from podium.errors import InputError
from podium.parsing import to_text
from podium.reading import read_table
from podium.registry import Registry
from podium.schema import drop_saved_index, require_columns
from podium.search_defaults import SearchDefaults
from podium.task import Source
from podium_graph.data.ids import unify_ids
from podium_graph.data.loading import read_edges, validate_node_ids
from podium_graph.data.node_features import NodeSchema, read_node_features
from podium_graph.data.nodes import NODE_INDEX
from podium_graph.examples import NodeExamples
from podium_graph.features.fitting import fit_graph_statistics
from podium_graph.step import TrainingLookup
from podium_table.domain import TableDomain, TableTask

log = logging.getLogger("podium")

UNSUPPORTED_KEYS = ("time", "time_per", "query", "text_pairs", "tables")
LIGHTGBM_MAX_BIN = 63
"""Neighborhood means are too noisy to benefit from more bins."""
LARGE_GRAPH_NODES = 50_000
"""Every fold's models score every node, so a larger graph gets fewer folds and fewer trees."""
LARGE_GRAPH_FOLDS = 3
LARGE_GRAPH_LEARNING_RATE = 0.25
SCORING_TIME_MARGIN = 1.5
"""Models are timed one by one on a few rows. Together, on all nodes, they exceed the CPU cache."""


class GraphTask(TableTask):
    """A node classification task.

    Attributes:
        id: The node id column of `train`, `test` and `nodes`.
        edges: A table with the columns `source`, `target` and, optionally, `weight`.
        nodes: A table of node features, with one row for each node.
        directed: If None, the graph is directed unless each edge is listed in both directions.
    """

    id: str
    edges: Source
    nodes: Source | None = None
    directed: bool | None = None


class GraphDomain(TableDomain):
    """Reads a `GraphTask` as `NodeExamples`."""

    task_type = GraphTask
    is_explainable = False

    @override
    def examples(self, task: Any, effort: Effort) -> NodeExamples:
        for key in UNSUPPORTED_KEYS:
            if value := getattr(task, key):
                shown = list(value) if isinstance(value, dict) else value
                raise InputError(f'kind = "graph" does not support `{key}`, got {shown!r}. Remove the key.')
        table = super().examples(task.with_keys(categorical=[], ignore=[]), effort)
        if not table.classes:
            raise InputError(
                f'kind = "graph" expects a classification `metric`, got {table.metric.name!r}. '
                'Set metric = "accuracy", or another classification metric.'
            )
        train_ids = table.columns[task.id]
        validate_node_ids(train_ids, f"train, column {task.id!r}")
        step, column_names = self._load_graph(task, train_ids)
        return replace(
            NodeExamples(**vars(table), nodes=step.nodes, column_names=column_names),
            task=task,
            columns={task.id: train_ids} | take_rows(step.nodes.columns, step.find_indices(train_ids)),
            inputs=step.request_inputs,
            steps=[step],
            stored_rows=int(SCORING_TIME_MARGIN * len(step.ids)),
        )

    @override
    def get_search_defaults(self, examples: NodeExamples, registry: Registry) -> SearchDefaults:
        """Exclude the tabular feature searches, whose time gains more when spent on networks."""
        operators = registry.all("operators", examples.task.kind)
        is_large = len(examples.nodes) > LARGE_GRAPH_NODES
        learning_rate = {"learning_rate": LARGE_GRAPH_LEARNING_RATE} if is_large else {}
        return SearchDefaults(
            excluded=[name for name, operator in operators.items() if operator.stage and name != "proxy"],
            settings={"lightgbm": {"max_bin": LIGHTGBM_MAX_BIN, **learning_rate}},
            folds=LARGE_GRAPH_FOLDS if is_large else None,
        )

    @override
    def read_train_rows(self, task: Any) -> pd.DataFrame:
        used = list(
            dict.fromkeys(filter(None, [task.id, *task.target, task.weight, task.group, task.fold_column]))
        )
        frame = require_columns(drop_saved_index(read_table(task.train)), used)
        if unused := frame.columns.difference(used).tolist():
            log.warning(
                "Ignoring columns of `train`: %s. Put node features in `nodes`.", ", ".join(unused[:10])
            )
        return frame[used]

    def _load_graph(self, task: GraphTask, train_ids: Array) -> tuple[TrainingLookup, dict[str, list[str]]]:
        """Return the lookup step for the nodes of all tables, and the feature names of each column block."""
        edge_list = read_edges(read_table(task.edges))
        test = self.test_rows(task)
        table_ids, schema, features = _read_node_table(task)
        test_ids = np.zeros(0, object) if test is None else to_text(require_columns(test, [task.id])[task.id])
        table_ids, edge_ids, train_ids, test_ids = unify_ids([table_ids, edge_list.ids, train_ids, test_ids])
        _require_overlap(train_ids, edge_ids, "edges")
        if schema.feature_names:
            _require_overlap(train_ids, table_ids, "nodes")
        ids = pd.unique(np.concatenate([table_ids, edge_ids, train_ids, test_ids]))
        edges = replace(edge_list, ids=edge_ids).build_edges(pd.Index(ids, object), task.directed)
        features = np.pad(features, [(0, len(ids) - len(table_ids)), (0, 0)], constant_values=np.nan)
        statistics = fit_graph_statistics(edges, schema, features, edge_list.mean_weight)
        nodes, column_names = statistics.transform(edges, features)
        nodes.columns[NODE_INDEX] = np.arange(len(ids))
        return TrainingLookup(task.id, ids, statistics, nodes=nodes), column_names


def _read_node_table(task: GraphTask) -> tuple[Array, NodeSchema, Array]:
    """Return the node table's [N] ids, its schema and its [N, F] features."""
    if task.nodes is None:
        return np.zeros(0, object), NodeSchema([], {}), np.zeros((0, 0), np.float32)
    frame = require_columns(
        drop_saved_index(read_table(task.nodes)), [task.id, *task.categorical, *task.ignore]
    )
    ids = to_text(frame[task.id])
    validate_node_ids(ids, f"{frame.attrs['source']}, column {task.id!r}")
    # One table may serve as both `train` and `nodes`: its labels must not become features.
    train_keys = {
        name.strip().casefold()
        for name in filter(None, [*task.target, task.weight, task.group, task.fold_column])
    }
    train_columns = [name for name in frame.columns if name.strip().casefold() in train_keys]
    features = frame.drop(columns=[task.id, *train_columns, *task.ignore])
    return ids, *read_node_features(features, task.categorical)


def _require_overlap(train_ids: Array, table_ids: Array, task_key: str) -> None:
    if set(train_ids).isdisjoint(table_ids):
        raise InputError(
            f"No node of train, such as {train_ids[0]!r}, is in `{task_key}`, whose ids start with "
            f"{table_ids[:1].tolist()}. Use the same node ids in both tables."
        )
