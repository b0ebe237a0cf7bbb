"""Proxy evaluation: ranks network families by training narrow networks on a few splits of a subgraph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from podium.arrays import Array
from podium.effort import Effort
from podium_graph.architectures import FAMILIES, TOP_FAMILY_COUNT, Candidate, select_settings
from podium_graph.data.nodes import Nodes
from podium_graph.examples import NodeExamples
from podium_graph.networks.message_passing import FullGraph
from podium_graph.networks.training import Labels, TrainingData, get_full_graph

SUBGRAPH_FRACTION = 0.3
LABELED_COUNT_RANGE = (1000, 4000)
NODE_COUNT_RANGE = (3500, 12_000)
MAX_SUBGRAPH_EDGES = 150_000
"""`Proxy.subgraph_scale` multiplies this limit, and the sizes that the constants above give."""
DEFAULT_BAG_COUNT = 2
FOLD_COUNT = 3
"""Each bag validates on one of this many stratified folds of the sample."""
DECAY_FACTORS = (2.5, 0.4)
NODE_COST_IN_EDGES = 50
"""One node's dense layers take as long as this many edges."""

_get_error = attrgetter("error")


@dataclass(frozen=True)
class Proxy:
    """A reduced form of training.

    Attributes:
        name: Its name in the report.
        subgraph_scale: The subgraph's size relative to the default size. None takes the full graph.
        width_fraction: The fraction of each network's width.
        epoch_fraction: The fraction of its epochs.
        rate_factor: The multiplier of its learning rate, which compensates for fewer epochs.
    """

    name: str
    subgraph_scale: float | None
    width_fraction: float
    epoch_fraction: float
    rate_factor: float


DEFAULT_PROXY = Proxy("medium", 1.0, 0.5, 0.4, 1.5)
FULL_TRAINING = Proxy("full", None, 1.0, 1.0, 1.0)
PROXIES = (Proxy("small", 0.5, 0.25, 0.25, 2.0), DEFAULT_PROXY, Proxy("large", 2.0, 0.75, 0.6, 1.25))
"""By descending speed-up: each is smaller than the next in every dimension."""


def sample_subgraph(
    examples: NodeExamples, rows: Array, rng: np.random.Generator, scale: float = 1.0
) -> tuple[Array, Array]:
    """Select a stratified sample of the examples, and the nodes that short random walks from it visit most.

    Args:
        examples: The labeled nodes and their graph.
        rows: The indices of the examples to sample from.
        rng: The source of randomness.
        scale: The multiplier of the default numbers of examples, nodes and edges.

    Returns:
        The sampled example indices; and the subgraph's node indices, which start with the sample's.
    """
    sample_size = min(int(scale * np.clip(SUBGRAPH_FRACTION * len(rows), *LABELED_COUNT_RANGE)), len(rows))
    order = _shuffle_within_classes(examples.target[rows], rng)
    rows = rows[order[np.linspace(0, len(rows) - 1, sample_size).astype(int)]]
    edges = examples.nodes.edges
    seeds = examples.node_indices[rows]
    transition = edges.get_adjacency("mean").T
    one_hop_mass = transition @ np.bincount(seeds, minlength=len(edges))
    proximity = one_hop_mass + 0.3 * (transition @ one_hop_mass)
    proximity[seeds] = -1
    node_count = min(int(scale * np.clip(SUBGRAPH_FRACTION * len(edges), *NODE_COUNT_RANGE)), len(edges))
    nodes = np.append(seeds, np.argsort(-proximity, kind="stable")[: max(node_count - sample_size, 0)])
    max_edge_count = scale * MAX_SUBGRAPH_EDGES
    while len(nodes) > sample_size and len(edges.extract_subgraph(nodes).senders) > max_edge_count:
        nodes = nodes[: max(sample_size, int(0.8 * len(nodes)))]
    return rows, nodes


class ProxyEvaluator:
    """Scores candidates on a subgraph, at a fraction of their width and epochs.

    Args:
        examples: The labeled nodes and their graph.
        rows: The indices of the examples whose labels may be read.
        effort: The deadline, threads and seed.
        bag_count: The number of train and validation splits to average over.
        proxy: The sizes of the subgraph and of the networks.

    Attributes:
        proxy: The argument of that name.
    """

    def __init__(
        self,
        examples: NodeExamples,
        rows: Array,
        effort: Effort,
        bag_count: int = DEFAULT_BAG_COUNT,
        proxy: Proxy = DEFAULT_PROXY,
    ) -> None:
        self.proxy = proxy
        self._evaluated_defaults: dict[str, Candidate] = {}
        self._examples = examples
        self._rows = rows
        self._effort = effort
        rng = np.random.default_rng(effort.seed)
        if proxy.subgraph_scale is None:
            sample, graph = rows, get_full_graph(examples.nodes)
            graph_indices = examples.node_indices[rows]
        else:
            sample, node_indices = sample_subgraph(examples, rows, rng, proxy.subgraph_scale)
            graph = FullGraph(examples.nodes.extract_subgraph(node_indices))
            graph_indices = np.arange(len(sample))
        self._cost_ratio = _estimate_epoch_cost(examples.nodes) / _estimate_epoch_cost(graph.nodes)
        self._bags = []
        for bag_index in range(bag_count):
            if bag_index % FOLD_COUNT == 0:
                order = _shuffle_within_classes(examples.target[sample], rng)
            is_valid = np.arange(len(order)) % FOLD_COUNT == bag_index % FOLD_COUNT
            train, valid = (
                Labels.from_examples(examples, sample[indices], graph_indices[indices])
                for indices in (order[~is_valid], order[is_valid])
            )
            self._bags.append(TrainingData(graph, len(examples.classes), train, valid))

    def create_candidate(self, family: str) -> Candidate:
        """Return the unevaluated candidate with the default depths and settings of `family`."""
        return Candidate(family, FAMILIES[family].depths, select_settings(self._examples, self._rows, family))

    def evaluate_families(self, families: Sequence[str]) -> list[Candidate]:
        """Return the evaluated default candidates of `families`, in order. Each is trained only once.

        Those that the deadline prevents are left out, except for the evaluator's first.
        """
        cache = self._evaluated_defaults
        for family in families:
            if family not in cache and not (cache and self._effort.should_stop("proxy_candidates")):
                cache[family] = self.evaluate_candidate(self.create_candidate(family))
        return [cache[family] for family in families if family in cache]

    def evaluate_candidate(self, candidate: Candidate) -> Candidate:
        """Return `candidate` with the `error` and `epoch_seconds` of its first depth."""
        settings = {
            **candidate.settings,
            "width": int(self.proxy.width_fraction * candidate.settings["width"]),
            "epochs": int(self.proxy.epoch_fraction * candidate.settings["epochs"]),
            "rate": self.proxy.rate_factor * candidate.settings["rate"],
        }
        start_time = self._effort.now()
        errors = []
        for bag_index, data in enumerate(self._bags):
            effort = replace(self._effort, seed=self._effort.seed + bag_index)
            network = data.create_network(candidate.family, candidate.depths[:1], settings, effort)
            errors.append(data.train_network(network, effort).error)
        seconds = self._effort.now() - start_time
        # An epoch has fixed costs, so one at half width takes about two thirds of the time.
        time_ratio = (2 - self.proxy.width_fraction) * self._cost_ratio
        epoch_seconds = time_ratio * seconds / (len(errors) * settings["epochs"])
        return replace(candidate, error=float(np.mean(errors)), epoch_seconds=epoch_seconds, seconds=seconds)

    def rank_families(self, families: Sequence[str]) -> list[Candidate]:
        """Rank `families` and tune the depths of the best, until the deadline.

        The weight decay is tuned on the best of the first few families, and the later families reuse it.

        Returns:
            The evaluated candidates, best first. The first of `families` is always evaluated.
        """
        ranking = sorted(self.evaluate_families(families[:TOP_FAMILY_COUNT]), key=_get_error)
        ranking[0] = self._tune_decay(ranking[0])
        decay = ranking[0].settings["decay"]
        ranking += self._evaluate_until_deadline(
            [_replace_decay(self.create_candidate(family), decay) for family in families[TOP_FAMILY_COUNT:]]
        )
        ranking.sort(key=_get_error)
        return [*map(self._tune_depths, ranking[:TOP_FAMILY_COUNT]), *ranking[TOP_FAMILY_COUNT:]]

    def _evaluate_until_deadline(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        evaluated = (
            self.evaluate_candidate(candidate)
            for candidate in candidates
            if not self._effort.should_stop("proxy_candidates")
        )
        return sorted(evaluated, key=_get_error)

    def _tune_decay(self, candidate: Candidate) -> Candidate:
        variants = [
            _replace_decay(candidate, factor * candidate.settings["decay"]) for factor in DECAY_FACTORS
        ]
        return min([candidate, *self._evaluate_until_deadline(variants)], key=_get_error)

    def _tune_depths(self, candidate: Candidate) -> Candidate:
        """Grid-search the depths, and keep the best two for the self-ensemble."""
        variants = self._evaluate_until_deadline(
            [replace(candidate, depths=(depth,)) for depth in candidate.depths[1:]]
        )
        if not variants:
            return replace(candidate, depths=candidate.depths[:2])
        best, second, *_ = sorted([candidate, *variants], key=_get_error)
        return replace(best, depths=(best.depths[0], second.depths[0]))


def _shuffle_within_classes(classes: Array, rng: np.random.Generator) -> Array:
    """Return indices sorted by class with random ties, so that any stride of them is a stratified sample."""
    return np.lexsort((rng.random(len(classes)), classes))


def _estimate_epoch_cost(nodes: Nodes) -> int:
    return NODE_COST_IN_EDGES * len(nodes) + len(nodes.edges.senders)


def _replace_decay(candidate: Candidate, decay: float) -> Candidate:
    return replace(candidate, settings={**candidate.settings, "decay": decay})
