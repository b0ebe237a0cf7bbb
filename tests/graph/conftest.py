"""Generated graphs with planted signals."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

import podium
from podium.effort import Effort
from podium.task import load_task
from podium_graph.domain import GraphDomain

CLASSES = np.array(["ant", "bee", "cat"])


@dataclass
class GraphFixture:
    """The tables of a graph task. Half of the nodes are labeled, and most of the signal is in the edges."""

    labels: pd.DataFrame
    edges: pd.DataFrame
    nodes: pd.DataFrame | None

    @property
    def test_labels(self):
        return self.labels.iloc[1::2]

    def build_task(self, **keys):
        tables = {
            "train": self.labels.iloc[::2],
            "test": self.test_labels[["node"]],
            "edges": self.edges,
            "nodes": self.nodes,
        }
        return podium.Task(
            **{"kind": "graph", "id": "node", "target": "label", "metric": "accuracy", **tables, **keys}
        )

    def load_examples(self, **keys):
        return GraphDomain().load_examples(load_task(self.build_task(**keys)), Effort())

    def compute_accuracy(self, run_directory):
        predicted = pd.read_csv(run_directory / "submission.csv")["label"].to_numpy()
        return (predicted == self.test_labels["label"].to_numpy()).mean()

    def build_new_node_rows(self, ids):
        """Return request rows with the edges and features of the nodes `ids`, under unknown ids."""
        rows = pd.DataFrame({"node": [f"new {node_id}" for node_id in ids]})
        for endpoint, opposite in (("source", "target"), ("target", "source")):
            incident_edges = [self.edges[self.edges[opposite] == node_id] for node_id in ids]
            rows[f"{endpoint}s"] = [edges[endpoint].tolist() for edges in incident_edges]
            if "weight" in self.edges:
                rows[f"{endpoint}_weights"] = [edges["weight"].tolist() for edges in incident_edges]
        if self.nodes is not None:
            table = self.nodes.set_index("node").loc[ids]
            rows["features"] = table.select_dtypes("number").to_numpy().tolist()
            rows["categories"] = table.select_dtypes(exclude="number").to_numpy().tolist()
        return rows


def generate_graph(
    node_count=400, features="dense", class_offset=0, directed=False, weighted=False, class_count=3, degree=4
):
    """Return a graph in which 90% of edges lead from class c to class c + `class_offset`.

    Ids are strings, and the last node is isolated.
    """
    rng = np.random.default_rng(0)
    classes = np.arange(node_count) % class_count
    ids = np.array([f"n{7 * index:05}" for index in range(node_count)])
    source = np.repeat(np.arange(node_count - 1), degree)
    target_classes = np.where(
        rng.random(len(source)) < 0.9, classes[source] + class_offset, rng.integers(9, size=len(source))
    )
    target = rng.integers((node_count - 1) // class_count, size=len(source)) * class_count
    target += target_classes % class_count
    edges = pd.DataFrame({"source": ids[source], "target": ids[target]})[source != target].drop_duplicates()
    if weighted:
        edges["weight"] = rng.uniform(10, 30, len(edges))
    if not directed:
        edges = pd.concat([edges, edges.rename(columns={"source": "target", "target": "source"})])
        edges = edges if weighted else edges.drop_duplicates(["source", "target"])
    labels = pd.DataFrame({"node": ids, "label": CLASSES[classes]}).iloc[rng.permutation(node_count)]
    return GraphFixture(labels, edges, _generate_node_table(features, ids, classes, rng))


def _generate_node_table(kind, ids, classes, rng):
    if kind is None:
        return None
    if kind == "sparse":
        values = rng.random((len(ids), 150)) < 0.04 + 0.06 * (np.arange(150) % 3 == classes[:, None])
    else:
        values = rng.normal(size=(len(ids), 6)) + 0.9 * (np.arange(6) % 3 == classes[:, None])
        values[rng.random(values.shape) < 0.02] = np.nan
    table = pd.DataFrame(values.astype(float)).add_prefix("f").assign(node=ids)
    return table if kind == "sparse" else table.assign(color=rng.choice(["red", "blue"], len(ids)))


@pytest.fixture(scope="session")
def make_graph():
    return generate_graph
