"""Milliseconds for a GCN epoch on one thread: Podium's, and torch-geometric's on an edge list.

    python bench/speed/graph_epoch.py TASK...

Both have two layers of equal width, dropout on the hidden one, and Adam. The peer caches its normalization,
and is timed with dense and with sparse features; the faster time counts.
"""

import argparse
import time

import numpy as np
import torch
from torch.nn import functional
from torch_geometric.nn import GCNConv

from podium.effort import Effort
from podium.task import load_task
from podium_graph.architectures import select_settings
from podium_graph.domain import GraphDomain
from podium_graph.examples import NodeExamples, require_node_examples
from podium_graph.networks.message_passing import FullGraph
from podium_graph.networks.training import Labels, TrainingData

WIDTH = 64
DROPOUT = 0.5
MIN_PEER_SECONDS = 1.5


def time_podium(data: TrainingData, settings: dict) -> float:
    """Return the CPU seconds per epoch of Podium's GCN with `settings` on `data`, after a warm-up."""

    def time_training(epochs: int) -> float:
        network = data.create_network("gcn", [1], settings | {"epochs": epochs}, Effort())
        start_time = time.process_time()
        data.train_network(network, Effort())
        return time.process_time() - start_time

    time_training(8)
    return time_training(48) / 48


def time_peer(data: TrainingData, x: torch.Tensor) -> float:
    """Return the median CPU seconds per epoch of torch-geometric's GCN on `data` with features `x`."""
    edge_index = torch.stack([data.graph.senders, data.graph.receivers])
    hidden_layer = GCNConv(x.shape[1], WIDTH, cached=True)
    output_layer = GCNConv(WIDTH, data.class_count, cached=True)
    optimizer = torch.optim.Adam([*hidden_layer.parameters(), *output_layer.parameters()], 0.01, fused=True)
    durations: list[float] = []
    while len(durations) < 4 or sum(durations) < MIN_PEER_SECONDS:
        start_time = time.process_time()
        optimizer.zero_grad()
        logits = output_layer(functional.dropout(hidden_layer(x, edge_index).relu(), DROPOUT), edge_index)
        functional.cross_entropy(logits[data.train.node_indices], data.train.classes).backward()
        optimizer.step()
        durations.append(time.process_time() - start_time)
    return float(np.median(durations[1:]))


def build_peer_inputs(examples: NodeExamples, graph: FullGraph) -> list[torch.Tensor]:
    """Return the [nodes, features] inputs of `graph`: dense, and then sparse if `examples` has them so."""
    if examples.nodes.sparse_features is None:
        return [graph.dense if graph.dense.shape[1] else graph.structure]
    dense = torch.from_numpy(examples.nodes.sparse_features.toarray())
    return [dense, dense.to_sparse_csr()]


def compare_epoch_times(task: str) -> None:
    """Print both epoch times on the graph of `task`."""
    examples = require_node_examples(GraphDomain().load_examples(load_task(task), Effort()))
    rows = np.arange(len(examples))
    graph = FullGraph(examples.nodes)
    data = TrainingData(graph, len(examples.classes), Labels.from_examples(examples, rows), None)
    is_featureless = examples.nodes.sparse_features is None and not graph.dense.shape[1]
    overrides = {
        "width": WIDTH,
        "dropout": DROPOUT,
        "input_dropout": 0,
        "consistency": 0,
        "structure": is_featureless,
    }
    podium_ms = 1000 * time_podium(data, select_settings(examples, rows, "gcn") | overrides)
    peer_ms = 1000 * min(time_peer(data, x) for x in build_peer_inputs(examples, graph))
    print(f"{task}: Podium {podium_ms:.2f} ms, peer {peer_ms:.2f} ms, {peer_ms / podium_ms:.1f} times faster")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    torch.set_num_threads(1)
    for name in parser.parse_args().tasks:
        compare_epoch_times(name)
