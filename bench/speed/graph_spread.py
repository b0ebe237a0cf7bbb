"""The standard deviation of the test score over seeds: Podium's runs, and one torch-geometric GCN.

    python bench/speed/graph_spread.py TASKS RUNS --grader grade.py [--seeds 5]

RUNS is the `--out` of `bench/run.py --seeds N`. The GCN has two layers of width 64, and stops early on
a fifth of the labels, which the seed selects. Both figures are sample standard deviations.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from graph_epoch import DROPOUT, WIDTH, build_peer_inputs
from torch.nn.functional import cross_entropy
from torch_geometric.nn import GCN

from podium.effort import Effort
from podium.reading import read_table
from podium.task import load_task
from podium_graph.domain import GraphDomain
from podium_graph.examples import require_node_examples
from podium_graph.networks.message_passing import FullGraph
from podium_graph.networks.training import Labels

MAX_EPOCHS = 200
EARLY_STOPPING_ROUNDS = 20


class PeerGCN:
    """torch-geometric's GCN on the graph of the task in `task_directory`."""

    def __init__(self, task_directory: Path) -> None:
        self.task = task = load_task(task_directory)
        assert task.train is not None and task.test is not None
        train = read_table(task.train)
        self.train_count = len(train)
        self.test = read_table(task.test)[[task.id]]
        # The test nodes are appended under a placeholder label, only to get their indices in the graph.
        all_rows = pd.concat([train, self.test.assign(**{task.target[0]: train[task.target[0]].iloc[0]})])
        self.examples = require_node_examples(
            GraphDomain().load_examples(task.with_keys(train=all_rows), Effort())
        )
        graph = FullGraph(self.examples.nodes)
        self.x = build_peer_inputs(self.examples, graph)[-1]
        self.edge_index = torch.stack([graph.senders, graph.receivers])

    def fit_predict(self, seed: int) -> torch.Tensor:
        """Train with `seed`, and return the [nodes, classes] logits of the best validation epoch."""
        torch.manual_seed(seed)
        split = np.split(np.random.default_rng(seed).permutation(self.train_count), [self.train_count // 5])
        valid, train = (Labels.from_examples(self.examples, rows) for rows in split)
        network = GCN(self.x.shape[1], WIDTH, 2, len(self.examples.classes), DROPOUT, cached=True)
        optimizer = torch.optim.Adam(network.parameters(), 0.01, weight_decay=5e-4)
        losses = []
        epoch_logits = []
        for _ in range(MAX_EPOCHS):
            optimizer.zero_grad()
            cross_entropy(
                network.train()(self.x, self.edge_index)[train.node_indices], train.classes
            ).backward()
            optimizer.step()
            with torch.no_grad():
                epoch_logits.append(network.eval()(self.x, self.edge_index))
            losses.append(float(cross_entropy(epoch_logits[-1][valid.node_indices], valid.classes)))
            if len(losses) - np.argmin(losses) > EARLY_STOPPING_ROUNDS:
                break
        return epoch_logits[np.argmin(losses)]

    def write_submission(self, seed: int, path: Path) -> Path:
        """Write the test predictions of a GCN trained with `seed` to `path`, and return `path`."""
        test_indices = self.examples.node_indices[self.train_count :]
        probabilities = self.fit_predict(seed).softmax(dim=1).numpy()[test_indices]
        labels = np.array(self.examples.classes)[probabilities.argmax(axis=1)]
        predictions = labels if self.examples.metric.takes == "label" else probabilities[:, 1]
        self.test.assign(**{self.task.target[0]: predictions}).to_csv(path, index=False)
        return path


def compare_deviations(task: Path, options: argparse.Namespace, work_directory: Path) -> None:
    """Print the mean and the standard deviation of Podium's and the peer's scores on `task`."""

    def grade_submission(submission: Path) -> float:
        return float(subprocess.check_output([sys.executable, options.grader, task, submission]))

    peer = PeerGCN(task)
    podium_scores = [grade_submission(path) for path in options.runs.glob(f"{task.name}-*/submission.csv")]
    peer_path = work_directory / "submission.csv"
    peer_scores = [grade_submission(peer.write_submission(seed, peer_path)) for seed in range(options.seeds)]
    podium_std, peer_std = (np.std(scores, ddof=1) for scores in (podium_scores, peer_scores))
    print(
        f"{task.name}: Podium {np.mean(podium_scores):.4f} ± {podium_std:.4f}, "
        f"GCN {np.mean(peer_scores):.4f} ± {peer_std:.4f}, ratio {podium_std / peer_std:.2f}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("runs", type=Path)
    parser.add_argument("--grader", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name in sorted({run.name.rsplit("-", 1)[0] for run in arguments.runs.iterdir()}):
            compare_deviations(arguments.tasks / name, arguments, Path(temporary_directory))
