"""Graph loading and feature columns, against reference computations."""

import numpy as np
import pandas as pd
import pytest

from podium import InputError
from podium.expressions import Evaluator
from podium.features import encode_features
from podium_graph.data.nodes import STRUCTURE
from podium_graph.features.label_propagation import PRIOR_MASS, PropagationConfig

TRAIN_ROWS = np.arange(150)
VALID_ROWS = np.arange(150, 200)


def get_structure_column(examples, name):
    values = examples.nodes.columns[STRUCTURE][:, examples.column_names[STRUCTURE].index(name)]
    return pd.Series(values, examples.steps[0].ids)


def propagate_labels(examples):
    """Return the label propagation features of `TRAIN_ROWS` and of `VALID_ROWS`."""
    features = PropagationConfig.from_examples(examples).build_features(examples.classes)
    _, *matrices = encode_features(features, examples, TRAIN_ROWS, VALID_ROWS, Evaluator(examples.columns))
    return (pd.DataFrame(matrix, columns=[feature.name for feature in features]) for matrix in matrices)


def test_neighbor_aggregates_match_groupby(make_graph):
    graph = make_graph(directed=True, weighted=True)
    examples = graph.load_examples()
    edges = graph.edges
    feature = get_structure_column(examples, "scaled(f0)")
    groups = edges.assign(message=edges["weight"] * feature[edges["source"]].to_numpy()).groupby("target")
    expected_means = groups["message"].sum() / groups["weight"].sum()
    means = get_structure_column(examples, "neighbours.incoming_mean(scaled(f0))")
    assert np.allclose(means[expected_means.index], expected_means, atol=1e-5)
    out_degrees = edges["source"].value_counts()
    assert np.allclose(
        get_structure_column(examples, "log(out_degree)")[out_degrees.index], np.log1p(out_degrees)
    )
    senders = np.append(edges["source"], edges["target"])
    receivers = np.append(edges["target"], edges["source"])
    expected_maxima = feature[senders].groupby(receivers).max()
    maxima = get_structure_column(examples, "neighbours.max(scaled(f0))")
    assert np.allclose(maxima[expected_maxima.index], expected_maxima)


def test_self_loops_and_duplicate_edges_are_ignored(make_graph):
    graph = make_graph()
    expected = graph.load_examples().nodes.columns[STRUCTURE]
    self_loops = pd.DataFrame({"source": graph.labels["node"], "target": graph.labels["node"]})
    graph.edges = pd.concat([graph.edges, graph.edges.head(50), self_loops])
    assert np.array_equal(graph.load_examples().nodes.columns[STRUCTURE], expected)


def test_integer_ids_match_text_ids_beyond_float64_precision(make_graph):
    graph = make_graph(features=None)
    integer_ids = {node_id: 2**53 + 1 + index for index, node_id in enumerate(graph.labels["node"])}
    degrees = graph.edges["target"].value_counts().rename(lambda node_id: str(integer_ids[node_id]))
    graph.edges = graph.edges.map(integer_ids.get)
    graph.labels["node"] = graph.labels["node"].map(integer_ids).astype(str)
    log_degrees = get_structure_column(graph.load_examples(), "log(degree)")
    assert np.allclose(log_degrees[degrees.index], np.log1p(degrees))


def test_target_in_node_table_is_not_a_feature(make_graph):
    graph = make_graph()
    graph.nodes = graph.nodes.merge(graph.labels)
    assert not any("label" in name for name in graph.load_examples().steps[0].statistics.schema.feature_names)


def test_label_propagation_matches_dense_matrix_power(make_graph):
    examples = make_graph(weighted=True).load_examples()
    weights = examples.nodes.edges.build_matrix(examples.nodes.edges.in_weights).toarray()
    transition = weights / np.maximum(weights.sum(axis=1, keepdims=True), 1e-9)
    indices = examples.node_indices
    three_hops = np.linalg.matrix_power(transition, 3)[indices[VALID_ROWS]][:, indices[TRAIN_ROWS]]
    is_bee = examples.target[TRAIN_ROWS] == 1
    expected = (three_hops @ is_bee + PRIOR_MASS * is_bee.mean()) / (three_hops.sum(axis=1) + PRIOR_MASS)
    _, valid = propagate_labels(examples)
    assert np.allclose(valid["hop3.mean.share(bee)"], expected, atol=1e-3)


def test_label_propagation_leaks_neither_own_nor_validation_labels(make_graph):
    def propagate_with_labels(rows, labels):
        examples = make_graph().load_examples()
        examples.target = examples.target.copy()
        examples.target[rows] = labels
        return propagate_labels(examples)

    original = make_graph().load_examples()
    expected_train, expected_valid = propagate_labels(original)
    train, valid = propagate_with_labels(VALID_ROWS, 0)
    assert train.equals(expected_train) and valid.equals(expected_valid)
    train, _ = propagate_with_labels(0, (original.target[0] + 1) % 3)
    # Row 0 changes only through the prior, by one row in 150.
    assert np.abs(train.iloc[0] - expected_train.iloc[0]).max() <= 1 / 150 + 1e-6
    assert np.abs(train - expected_train).max().max() > 0.1


@pytest.mark.parametrize(
    ("table", "corrupt", "message"),
    [
        ("edges", lambda edges: edges.assign(weight=-1.0), "column 'weight' holds -1.0"),
        ("edges", lambda edges: edges.assign(weight=np.nan), "column 'weight' holds nan"),
        ("edges", lambda edges: edges.rename(columns={"target": "to"}), "no column 'target'"),
        ("edges", lambda edges: edges.replace("n00007", None), "column 'source' has an empty cell"),
        ("edges", lambda edges: edges.head(0), "has no edges"),
        ("edges", lambda edges: "x" + edges, "No node of train.*`edges`"),
        ("nodes", lambda nodes: nodes.assign(node="x" + nodes["node"]), "No node of train.*`nodes`"),
        ("nodes", lambda nodes: pd.concat([nodes, nodes.head(1)]), "node 'n00000' twice"),
        ("labels", lambda labels: pd.concat([labels, labels]), "twice"),
    ],
)
def test_invalid_table_raises_input_error(make_graph, table, corrupt, message):
    graph = make_graph()
    setattr(graph, table, corrupt(getattr(graph, table)))
    with pytest.raises(InputError, match=message):
        graph.load_examples()


def test_unsupported_task_key_raises_input_error(make_graph):
    with pytest.raises(InputError, match="does not support `time`, got 'node'"):
        make_graph().load_examples(time="node")


def test_search_defaults_exclude_tabular_searches_unless_requested(make_graph):
    task = make_graph().load_examples().task
    assert {"search", "autocross"} <= set(task.exclude) and "proxy" not in task.exclude
    assert task.settings["lightgbm"] == {"max_bin": 63}
    task = make_graph().load_examples(settings={"search": {"max_order": 1}, "lightgbm": {"max_bin": 15}}).task
    assert "search" not in task.exclude and task.settings["lightgbm"] == {"max_bin": 15}
