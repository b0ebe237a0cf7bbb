"""AutoHEnsGNN's two ensemble levels: seeds and depths within a family, then weights across families."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from podium.effort import Effort
from podium_graph.architectures import Candidate
from podium_graph.networks.message_passing import FullGraph
from podium_graph.networks.modules import Network
from podium_graph.networks.training import TrainingData
from podium_graph.networks.weighted_ensemble import WeightedEnsemble

SEARCH_TIME_FRACTION = 0.45
SEARCH_LEARNING_RATE = 0.1
EPOCHS_PER_SEARCH_STEP = 4
SEED_STRIDE = 7919

type MemberSchedule = Sequence[tuple[Candidate, int]]
"""The networks to train, each as its candidate and depth, in order of priority."""


def schedule_members(candidates: Sequence[Candidate], member_count: int) -> MemberSchedule:
    """Return `member_count` members: round-robin over `candidates`, each cycling through its depths.

    >>> candidates = [Candidate("gcn", (1, 2), {}), Candidate("appnp", (8,), {})]
    >>> [(candidate.family, depth) for candidate, depth in schedule_members(candidates, 4)]
    [('gcn', 1), ('appnp', 8), ('gcn', 2), ('appnp', 8)]
    """
    schedule = []
    for index in range(member_count):
        cycle, candidate_index = divmod(index, len(candidates))
        candidate = candidates[candidate_index]
        schedule.append((candidate, candidate.depths[cycle % len(candidate.depths)]))
    return schedule


def fit_adaptive_ensemble(data: TrainingData, schedule: MemberSchedule, effort: Effort) -> WeightedEnsemble:
    """Train the members, and weight the families by softmax(accuracy / T), with T higher in a denser graph.

    Args:
        data: The fold. Accuracy is measured on its validation labels, or else on its training labels.
        schedule: The members to train. Those that do not fit the time are skipped.
        effort: The deadline, threads and seed.

    Returns:
        The ensemble, with at least one member.
    """
    families = _train_members(data, schedule, effort)
    labels = data.train if data.valid is None else data.valid
    with torch.no_grad():
        accuracies = {
            name: labels.compute_accuracy(
                _build_ensemble({name: members}, {name: 1}).predict_proba(data.graph)
            )
            for name, members in families.items()
        }
    best = max(accuracies.values())
    # One fold's few nodes cannot resolve differences below the standard error of the accuracy.
    standard_error = math.sqrt((best * (1 - best) + 0.01) / len(labels))
    temperature = max(_compute_temperature(data.graph), standard_error)
    weights = {name: math.exp((accuracy - best) / temperature) for name, accuracy in accuracies.items()}
    return _build_ensemble(families, weights)


def fit_gradient_ensemble(data: TrainingData, schedule: MemberSchedule, effort: Effort) -> WeightedEnsemble:
    """Search depths and family weights by gradient descent, then retrain each member at its best depth.

    Args:
        data: The fold. Without validation labels, this falls back to `fit_adaptive_ensemble`.
        schedule: The members to train. The search replaces their depths.
        effort: The deadline, threads and seed.

    Returns:
        The ensemble, with at least one member.
    """
    if data.valid is None:
        return fit_adaptive_ensemble(data, schedule, effort)
    candidates = [candidate for candidate, _ in schedule]
    search = _GradientSearch(data, candidates, effort)
    search.fit(effort.share(SEARCH_TIME_FRACTION))
    families = _train_members(data, list(zip(candidates, search.best_depths, strict=True)), effort)
    return _build_ensemble(families, search.family_weights)


def _train_members(data: TrainingData, schedule: MemberSchedule, effort: Effort) -> dict[str, list[Network]]:
    """Return trained networks by family, skipping any that is expected to miss the deadline but the first."""
    families: dict[str, list[Network]] = {}
    last_seconds: dict[str, float] = {}

    def exceeds_deadline(candidate: Candidate) -> bool:
        estimated_seconds = candidate.epoch_seconds * candidate.settings["epochs"] / 2
        return bool(last_seconds.get(candidate.family, estimated_seconds) > effort.remaining)

    for index, (candidate, depth) in enumerate(schedule):
        if families and effort.decide("skip_member", partial(exceeds_deadline, candidate)):
            continue
        start_time = effort.now()
        member_effort = _offset_seed(effort, index)
        network = data.create_network(candidate.family, [depth], candidate.settings, member_effort)
        data.train_network(network, member_effort)
        families.setdefault(candidate.family, []).append(network)
        last_seconds[candidate.family] = effort.now() - start_time
    return families


def _offset_seed(effort: Effort, member_index: int) -> Effort:
    return replace(effort, seed=effort.seed + SEED_STRIDE * member_index)


def _build_ensemble(families: dict[str, list[Network]], family_weights: dict[str, float]) -> WeightedEnsemble:
    """Normalize `family_weights`, and divide each equally among the family's members."""
    total = sum(family_weights[name] for name in families)
    weights = [
        family_weights[name] / total / len(members) for name, members in families.items() for _ in members
    ]
    return WeightedEnsemble([member for members in families.values() for member in members], weights)


def _compute_temperature(graph: FullGraph) -> float:
    nodes = graph.nodes
    has_features = nodes.sparse_features is not None or graph.dense.shape[1] > 0
    density = math.log(max(len(nodes.edges.senders) / len(nodes), 1)) + has_features
    return (1 + min(density, 2)) ** 4 / 8000


class _GradientSearch(nn.Module):
    """Alternates network steps on the training nodes with depth and family steps on the validation nodes."""

    def __init__(self, data: TrainingData, candidates: Sequence[Candidate], effort: Effort) -> None:
        super().__init__()
        self.data = data
        self.epoch_count = 0
        self.families = list(dict.fromkeys(candidate.family for candidate in candidates))
        self.family_indices = [self.families.index(candidate.family) for candidate in candidates]
        self.members = nn.ModuleList()
        for index, candidate in enumerate(candidates):
            settings = {**candidate.settings, "epochs": candidate.settings["epochs"] // 2}
            self.members.append(
                data.create_network(candidate.family, candidate.depths, settings, _offset_seed(effort, index))
            )
        self.register_buffer("family_logits", torch.zeros(len(self.families)))
        self.to(data.graph.dense.device)
        self.logits = [self.family_logits, *(member.depth_logits for member in self.members)]
        self.optimizer = torch.optim.Adam(
            [logits.requires_grad_() for logits in self.logits], SEARCH_LEARNING_RATE
        )

    @property
    def best_depths(self) -> list[int]:
        return [member.depths[int(member.depth_logits.argmax())] for member in self.members]

    @property
    def family_weights(self) -> dict[str, float]:
        return dict(zip(self.families, self.family_logits.softmax(0).tolist(), strict=True))

    def fit(self, effort: Effort) -> None:
        self.data.train_jointly(self, list(self.members), self.predict_proba, effort, self._update_logits)

    def predict_proba(self) -> Tensor:
        family_weights = self.family_logits.softmax(0)
        weights = [family_weights[index] / self.family_indices.count(index) for index in self.family_indices]
        return WeightedEnsemble(list(self.members), weights).predict_proba(self.data.graph)

    def _update_logits(self) -> None:
        self.epoch_count += 1
        if self.epoch_count % EPOCHS_PER_SEARCH_STEP == 0 and self.data.valid is not None:
            self.eval()
            self.optimizer.zero_grad()
            self.data.valid.compute_brier_score(self.predict_proba()).backward(inputs=self.logits)
            self.optimizer.step()
            self.train()
