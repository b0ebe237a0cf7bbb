"""The network families, their default settings and their size limits. Nothing here imports PyTorch."""

from dataclasses import dataclass, field
from typing import Any

from podium.arrays import Array
from podium.examples import Examples
from podium.models import Settings
from podium_graph.examples import NodeExamples

REQUIRES = {"torch": "graph", "torch_geometric": "graph"}
NOT_A_GRAPH = 'it needs kind = "graph"'
MAX_STORED_VALUES = 6e7
"""The floats that one trial may add to the bundle. Each network stores the known nodes' states."""
VALUES_PER_NODE = 128
VALUES_PER_SPARSE_FEATURE = 64
MAX_EDGES_FOR_ATTENTION = 400_000
DEFAULT_FOLD_COUNT = 5
TOP_FAMILY_COUNT = 3


@dataclass(frozen=True)
class Family:
    """The defaults of one architecture.

    Attributes:
        depths: The numbers of layers or hops to try, the most promising first.
        settings: Overrides of the common settings.
        uses_attention: Whether it holds a vector for each edge, where others need only a sparse product.
        values_per_node: About how many floats one network stores in the bundle for each known node.
    """

    depths: tuple[int, ...]
    settings: Settings = field(default_factory=dict)
    uses_attention: bool = False
    values_per_node: int = VALUES_PER_NODE


FAMILIES = {
    "appnp": Family((8, 4, 12)),
    "gcn": Family((1, 2, 3)),
    "sage": Family((2, 1, 3), {"width": 32}),
    "grand": Family((6, 3, 9), {"width": 32}),
    "tagcn": Family((1, 2), {"width": 32}),
    "gcnii": Family((4, 8, 2), {"width": 32}),
    "graphmix": Family((1, 2)),
    "gat": Family((1, 2), {"width": 32}, uses_attention=True),
    "dna": Family((2, 1, 3), {"width": 16}, uses_attention=True),
    "resgnn": Family(
        (6, 8, 12),
        {"width": 16, "epochs": 120, "rate": 0.04, "dropout": 0.0, "consistency": 0.0, "label_dropout": 0.3},
        values_per_node=192,
    ),
}
PROXY_FAMILIES = [name for name in FAMILIES if name != "resgnn"]
"""The candidates of `hierarchy`. A subgraph lacks the distant neighbors and labels that `resgnn` reads."""

COMMON_SETTINGS = {"width": 64, "epochs": 120, "rate": 0.03, "decay": 6e-4, "restart": 0.12}
HOMOPHILY_SETTINGS = {"dropout": 0.6, "input_dropout": 0.65, "consistency": 1.0}
HETEROPHILY_SETTINGS = {"dropout": 0.4, "input_dropout": 0.3, "consistency": 0.0, "restart": 0.7}


@dataclass(frozen=True)
class Candidate:
    """A family with its selected settings.

    Attributes:
        family: A key of `FAMILIES`.
        depths: The numbers of layers or hops, best first.
        settings: The training settings.
        error: The Brier score in the proxy evaluation.
        epoch_seconds: The estimated time of one epoch at full size, or 0 if it was not measured.
        seconds: The time that the proxy evaluation took.
    """

    family: str
    depths: tuple[int, ...]
    settings: Settings
    error: float = 0.0
    epoch_seconds: float = 0.0
    seconds: float = 0.0


def select_settings(examples: NodeExamples, rows: Array, family: str) -> dict[str, Any]:
    """Return a family's default training settings, which depend on the graph's homophily.

    Args:
        examples: The labeled nodes and their graph.
        rows: The indices of the examples whose labels may be read.
        family: A key of `FAMILIES`.
    """
    is_homophilous = examples.is_homophilous(rows)
    # In a homophilous graph, smoothed sparse features carry nearly all of the signal.
    use_structure = not is_homophilous or examples.nodes.sparse_features is None
    graph_settings = HOMOPHILY_SETTINGS if is_homophilous else HETEROPHILY_SETTINGS
    return {**COMMON_SETTINGS, **graph_settings, "structure": use_structure, **FAMILIES[family].settings}


def compute_max_networks(examples: NodeExamples, family: str | None = None) -> int:
    """Return how many networks, of `family` if given, each fold may train within `MAX_STORED_VALUES`."""
    nodes = examples.nodes
    values_per_node = FAMILIES[family].values_per_node if family else VALUES_PER_NODE
    sparse_feature_count = 0 if nodes.sparse_features is None else nodes.sparse_features.shape[1]
    values_per_network = values_per_node * len(nodes) + VALUES_PER_SPARSE_FEATURE * sparse_feature_count
    fold_count = (examples.task.folds or DEFAULT_FOLD_COUNT) * examples.task.repeats
    return int(MAX_STORED_VALUES / (values_per_network * fold_count))


def find_unsuitable_reason(examples: Examples, family: str | None = None) -> str | None:
    """Return why `family`, or any network if it is None, cannot train on `examples`; None if it can."""
    if not isinstance(examples, NodeExamples):
        return NOT_A_GRAPH
    if not compute_max_networks(examples, family):
        return f"the states of {len(examples.nodes):,} nodes would make the bundle too large"
    edge_count = len(examples.nodes.edges.senders)
    if family and FAMILIES[family].uses_attention and edge_count > MAX_EDGES_FOR_ATTENTION:
        return f"attention supports at most {MAX_EDGES_FOR_ATTENTION:,} edges, got {edge_count:,}"
    return None
