"""Common representations of ids, labels and node features."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.task import load_task
from podium_graph.domain import GraphDomain
from support import run_quick_task

IDS = np.arange(120)
RING = pd.DataFrame({"source": IDS, "target": (IDS + 1) % len(IDS)})


def build_task(**keys):
    train = pd.DataFrame({"node": IDS, "y": IDS % 2})
    defaults = {"kind": "graph", "id": "node", "target": "y", "metric": "accuracy"}
    return podium.Task(**defaults | {"train": train, "edges": RING} | keys)


def load_examples(**keys):
    return GraphDomain().load_examples(load_task(build_task(**keys)), Effort())


def test_zero_padded_text_ids_match_integer_ids():
    examples = load_examples(edges=RING.map("{:03}".format))
    assert examples.nodes.edges.degree.tolist() == [2] * len(IDS)
    assert len(set(examples.node_indices)) == len(IDS) and examples.node_indices.min() == 0


def test_two_spellings_in_one_table_are_two_nodes():
    edges = pd.concat([RING.astype(str), pd.DataFrame({"source": ["007"], "target": ["7"]})])
    assert len(load_examples(edges=edges).nodes) == len(IDS) + 1


def test_target_column_is_dropped_from_node_features_case_insensitively():
    nodes = pd.DataFrame({"node": IDS, "y": IDS % 2, "Y": IDS % 2, "size": IDS})
    assert load_examples(nodes=nodes).column_names["node.attributes"] == ["size"]


def test_node_table_number_style_applies_to_every_column(tmp_path):
    lines = [f"{node};{node},5;1.{node + 100}" for node in IDS]
    (tmp_path / "nodes.csv").write_text("\n".join(["node;ratio;count", *lines]))
    attributes = load_examples(nodes=tmp_path / "nodes.csv").columns["node.attributes"]
    np.testing.assert_array_equal(attributes, np.column_stack([IDS + 0.5, IDS + 1100]))


def test_new_node_booleans_match_in_any_spelling():
    nodes = pd.DataFrame({"node": IDS, "paid": np.where(IDS % 2, "True", "False")})
    schema = load_examples(nodes=nodes).steps[0].statistics.schema
    indicators = schema.encode_features(np.zeros((3, 0)), np.array([["True"], ["1"], ["0"]], object))
    assert indicators[:, schema.feature_names.index("paid=True")].tolist() == [1, 1, 0]


def test_saved_pandas_index_is_not_a_node_feature(tmp_path):
    pd.DataFrame({"node": IDS, "size": IDS}, index=IDS**2).to_parquet(tmp_path / "nodes.parquet")
    assert load_examples(nodes=tmp_path / "nodes.parquet").column_names["node.attributes"] == ["size"]


@pytest.mark.slow
def test_epoch_second_features_keep_their_resolution_for_known_and_new_nodes(tmp_path):
    labels = np.random.default_rng(0).integers(2, size=len(IDS))
    nodes = pd.DataFrame({"node": IDS, "created": 1.7e9 + 10 * labels})
    run_quick_task(build_task(train=nodes[["node"]].assign(y=labels), nodes=nodes), tmp_path)
    bundle = podium.load(tmp_path)
    assert bundle.predict(nodes[["node"]])["y"].tolist() == labels.tolist()
    new = pd.DataFrame({"node": ["a", "b"], "features": [[1.7e9], [1.7e9 + 10]]})
    assert bundle.predict(new)["y"].tolist() == [0, 1]
