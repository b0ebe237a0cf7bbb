"""The item graphs, and walks over them from the histories of a batch of queries."""

from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from podium.arrays import Array, Rows, touch_pages
from podium.registry import get_installed_registry
from podium.state import StateDirectory
from podium_recommend.data.click_log import ClickLog, QueryHistory
from podium_recommend.data.windows import Window
from podium_recommend.retrieval.purchases import compute_repurchase_features, compute_trend_features
from podium_recommend.sources import IDENTITY_GRAPH, Route, build_graphs, find_sources
from podium_recommend.sparse.csr import (
    EMPTY_MATRIX,
    UNLIMITED,
    UNSCALED,
    CsrMatrix,
    multiply_at_candidates,
    multiply_top_k,
)

WALK_WIDTH = 50
"""The beam width of a walk: the maximum number of edges per item, and of items per hop."""
_MATRIX_KEYS = ("offsets", "columns", "values")


@dataclass(frozen=True)
class ItemIndex:
    """The data from which candidates are retrieved.

    Attributes:
        clicks: The click log.
        graphs: The [I, I] graph of each source.
        content: The items' [I, D] unit vectors, from tags or from a column of vectors.
        groups: [I] the group code of each item, or -1, by the name of the attribute.
        window: The period of a query's true items, or None if a query has one true item.
    """

    clicks: ClickLog
    graphs: dict[str, CsrMatrix]
    content: dict[str, CsrMatrix]
    groups: Rows = field(default_factory=dict)
    window: Window | None = None

    def get_graph(self, name: str) -> CsrMatrix:
        """Return the graph of the source `name`, or the identity matrix for `IDENTITY_GRAPH`."""
        return self.identity if name == IDENTITY_GRAPH else self.graphs[name]

    @cached_property
    def repurchase_features(self) -> Rows:
        """The features of how each item is bought again by name, each [I]."""
        return compute_repurchase_features(self.clicks, self.groups)

    @cached_property
    def content_widths(self) -> dict[str, int]:
        """The dimension D of each content matrix."""
        return {name: int(vectors.columns.max(initial=0)) + 1 for name, vectors in self.content.items()}

    @cached_property
    def by_popularity(self) -> Array:
        """[I] item numbers in descending order of click count."""
        return np.argsort(-self.clicks.item_counts, kind="stable")

    @cached_property
    def identity(self) -> CsrMatrix:
        """The [I, I] identity matrix."""
        return CsrMatrix.identity(self.clicks.item_count)

    @cached_property
    def item_features(self) -> dict[str, Array]:
        """The query-independent features by name, each [I]."""
        clicks = self.clicks
        if self.window:
            # Unlike counts, shares do not depend on the length of the log, which differs between rounds.
            return compute_trend_features(clicks, self.window.length)
        counts = self.clicks.item_counts
        log_length_sums = np.bincount(clicks.items, np.log(clicks.user_counts[clicks.users]), len(counts))
        last_click_counts = np.bincount(
            clicks.items[clicks.user_offsets[1:][clicks.user_counts > 0] - 1], None, len(counts)
        )
        return {
            "clicks(item)": counts,
            "length_of_histories(item)": log_length_sums / np.maximum(counts, 1),
            "share_of_last_clicks(item)": (last_click_counts + 0.1) / (counts + 1),
        }

    def refit_graphs(self, clicks: ClickLog) -> ItemIndex:
        """Return the index of `clicks`, which extends this log. New items have no content and no group."""
        item_count = clicks.item_count
        graphs = {name: graph.pad_rows(item_count) for name, graph in self.graphs.items()}
        graphs |= build_graphs(find_sources(list(graphs), get_installed_registry()), clicks)
        content = {name: vectors.pad_rows(item_count) for name, vectors in self.content.items()}
        padding = (0, item_count - self.clicks.item_count)
        groups = {name: np.pad(codes, padding, constant_values=-1) for name, codes in self.groups.items()}
        return replace(self, clicks=clicks, graphs=graphs, content=content, groups=groups)

    def preload_arrays(self) -> None:
        """Read the memory-mapped arrays from disk, so that page faults do not delay requests."""
        self.clicks.preload_arrays()
        for matrix in [*self.graphs.values(), *self.content.values()]:
            for array in matrix:
                touch_pages(array)

    def save(self, state: StateDirectory) -> None:
        """Write the arrays to `state`. The caller stores the other arguments of `load`."""
        state.write_fields(self.clicks)
        for index, matrix in enumerate([*self.graphs.values(), *self.content.values()]):
            for key, array in zip(_MATRIX_KEYS, matrix, strict=True):
                state.write_array(f"matrix{index}-{key}", array)

    @classmethod
    def load(
        cls, state: StateDirectory, median_gap: float, graph_names: list[str], content_names: list[str]
    ) -> ItemIndex:
        """Read an index. That of a large log is memory-mapped.

        Args:
            state: The directory that `save` wrote.
            median_gap: The log's median time between clicks.
            graph_names: The keys of `graphs`, in order.
            content_names: The keys of `content`, in order.
        """
        clicks = ClickLog.load(state, median_gap)
        read_array = partial(state.read_array, memory_map=clicks.is_large, is_writable=True)

        def read_matrices(names: list[str], first_index: int) -> dict[str, CsrMatrix]:
            return {
                name: CsrMatrix(*(read_array(f"matrix{index}-{key}") for key in _MATRIX_KEYS))
                for index, name in enumerate(names, first_index)
            }

        return cls(clicks, read_matrices(graph_names, 0), read_matrices(content_names, len(graph_names)))


class GraphWalker:
    """Walks the item graphs for Q queries, and caches shared path prefixes.

    Args:
        index: The graphs.
        history: The queries' earlier clicks.
        behaviours: Their earlier events of other behaviours, by table name.
    """

    def __init__(
        self, index: ItemIndex, history: QueryHistory, behaviours: dict[str, QueryHistory] | None = None
    ) -> None:
        self._histories = {"": history, **(behaviours or {})}
        self.index = index
        self.history = history
        self.item_count = index.clicks.item_count
        self._walk_cache: dict[tuple[str, ...], CsrMatrix] = {}

    def walk_path(self, view: str, *path: str) -> CsrMatrix:
        """Return the [Q, I] item weights at the end of a walk.

        Each hop excludes the items that the query has seen, because their edges partly come from its own
        clicks.

        Args:
            view: The weighting of the history at which the walk starts, as in `Route.start`.
            *path: The names of the graphs to traverse.
        """
        if (key := (view, *path)) not in self._walk_cache:
            behaviour, _, view = view.rpartition("/")
            self._walk_cache[key] = (
                self._traverse_graph(self.walk_path(*key[:-1]), path[-1])
                if path
                else self._histories[behaviour].build_view(view)
            )
        return self._walk_cache[key]

    def _traverse_graph(self, rows: CsrMatrix, graph: str) -> CsrMatrix:
        edges = self.index.graphs[graph]
        return multiply_top_k(
            rows, edges, self.item_count, WALK_WIDTH, max_edges=WALK_WIDTH, excluded=self.history.seen
        )

    def retrieve_top_k(
        self, route: Route, count: int, allows_repeats: bool, scale: Array = UNSCALED
    ) -> CsrMatrix:
        """Return the [Q, I] top-scoring items of a route, in descending order.

        Args:
            route: The walk.
            count: The maximum number of items per query.
            allows_repeats: Whether seen items may be returned.
            scale: [I] float32 score factors, or empty for none.
        """
        return multiply_top_k(
            self.walk_path(route.start, *route.path[:-1]),
            self.index.get_graph(route.path[-1]),
            self.item_count,
            count,
            max_edges=WALK_WIDTH if len(route.path) > 1 else UNLIMITED,
            excluded=EMPTY_MATRIX if allows_repeats else self.history.seen,
            scale=scale,
        )

    def score_candidates(self, route: Route, candidates: Array) -> Array:
        """Return the [Q, C] scores by `route` of `candidates`, [Q, C] item numbers or -1."""
        rows = self.walk_path(route.start, *route.path[:-1])
        return multiply_at_candidates(rows, self.index.get_graph(route.path[-1]), self.item_count, candidates)

    def compute_similarity(self, rows: CsrMatrix, content: str, candidates: Array) -> Array:
        """Return the [Q, C] weighted sums of cosines between items and candidates.

        Args:
            rows: [Q, I] item weights.
            content: The name of the content matrix.
            candidates: [Q, C] item numbers, or -1.
        """
        vectors = self.index.content[content]
        return multiply_at_candidates(rows, vectors, self.index.content_widths[content], candidates, vectors)
