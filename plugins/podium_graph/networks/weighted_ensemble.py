"""A weighted ensemble of trained networks, and its export to ONNX."""

import warnings
from collections.abc import Sequence
from typing import override

import numpy as np
import torch
from torch import Tensor, nn

from podium.arrays import Array
from podium.effort import Effort
from podium.models import Data, Scorer, Trained
from podium_deep.export import export_module
from podium_deep.training import to_tensor, use_seed
from podium_graph.data.nodes import KNOWN_INDEX
from podium_graph.examples import require_node_examples
from podium_graph.networks.correct_and_smooth import CorrectAndSmooth, select_smoothing
from podium_graph.networks.message_passing import FullGraph, GraphBatch, InferenceBatch
from podium_graph.networks.modules import Network
from podium_graph.networks.training import TrainingData

MIN_PROBABILITY = 1e-5


class WeightedEnsemble(nn.Module):
    """The weighted mean of several networks' probabilities, optionally corrected and smoothed.

    Args:
        members: The networks.
        weights: One for each member. They sum to 1.
    """

    def __init__(self, members: Sequence[Network], weights: Sequence[float]) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.weights = weights
        self.smoothing: CorrectAndSmooth | None = None

    def predict_proba(self, batch: GraphBatch) -> Tensor:
        """Return the [N, classes] probabilities of the nodes in `batch`, before smoothing."""
        pairs = zip(self.members, self.weights, strict=True)
        first, *others = (weight * member(batch).softmax(dim=1) for member, weight in pairs)
        return sum(others, first) + MIN_PROBABILITY

    def forward(self, batch: GraphBatch) -> Tensor:
        """Return the logits of the nodes in `batch`: [N, classes], or [N, 1] for two classes."""
        probabilities = self.predict_proba(batch)
        logits = (probabilities if self.smoothing is None else self.smoothing(probabilities, batch)).log()
        return logits if self.members[0].class_count > 2 else logits[:, 1:] - logits[:, :1]


class _InferenceModule(nn.Module):
    """The exported ensemble: it looks up the scores of known nodes, and passes messages for new nodes."""

    def __init__(self, ensemble: WeightedEnsemble, graph: FullGraph) -> None:
        super().__init__()
        self.ensemble = ensemble
        self.full_graph = graph
        self.scores, self.recorded_states = graph.record_states(ensemble)
        connected_nodes = np.flatnonzero(graph.nodes.edges.degree)
        self.sample_feed = graph.nodes.build_known_feed(connected_nodes[:2], new_node_count=2)

    def forward(self, *inputs: Tensor) -> Tensor:
        feed = dict(zip(self.sample_feed, inputs, strict=True))
        computed = self.ensemble(InferenceBatch(feed, self.full_graph, self.recorded_states))
        return torch.where(feed[KNOWN_INDEX][:, None] < 0, computed, self.scores[feed[KNOWN_INDEX]])


class TrainedEnsemble(Trained):
    """One fold's ensemble, with the logits of all known nodes in `scores`.

    Args:
        ensemble: The trained networks.
        data: The fold that they were trained on.
        try_smoothing: Whether to add correct-and-smooth if it improves the validation score.
        effort: The threads and seed for scoring and export.
    """

    tolerance = 1e-4

    def __init__(
        self, ensemble: WeightedEnsemble, data: TrainingData, try_smoothing: bool, effort: Effort
    ) -> None:
        self.ensemble = ensemble.eval()
        self._effort = effort
        with use_seed(effort), torch.no_grad():
            if try_smoothing:
                ensemble.smoothing = select_smoothing(ensemble.predict_proba(data.graph), data)
            self._module = _InferenceModule(ensemble, data.graph)
        self.scores = self._module.scores.double().cpu().numpy()

    @override
    def predict(self, data: Data) -> Array:
        return self.scores[require_node_examples(data.examples).node_indices[data.rows]]

    @override
    def export(self) -> Scorer:
        sample_feed = {name: to_tensor(values) for name, values in self._module.sample_feed.items()}
        # The tracer warns about each width that it turns into a constant, which is intended.
        with (
            use_seed(self._effort),
            warnings.catch_warnings(action="ignore", category=torch.jit.TracerWarning),
        ):
            return export_module(self._module, sample_feed)
