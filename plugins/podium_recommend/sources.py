"""Candidate sources: each is a walk from a query's history, over one or more item graphs."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal

from podium.errors import InputError, suggest_name
from podium.registry import Registry
from podium.state import stored_as
from podium_recommend import graphs
from podium_recommend.data.click_log import SESSION_HALF_LIFE, VIEWS, VISIT_HALF_LIFE, ClickLog
from podium_recommend.graphs import CoClicks, compute_decay_weights
from podium_recommend.sparse.csr import CsrMatrix

REGISTRY_KIND = "candidate_sources"
MAX_CLICKS_FOR_FEATURE_GRAPHS = 2_000_000
IDENTITY_GRAPH = "$identity"
BASELINE_SOURCES = ("own_items", "popular", "item_cf")
"""The sources of the baseline models in a log of baskets."""


@dataclass(frozen=True)
class Source:
    """A graph to build, or a path over other sources' graphs. Bundles store the graphs, not this code.

    Attributes:
        build: Maps the click log to an [I, I] graph with positive weights, each row in descending order, or
            to None if it does not apply.
        path: The names of the sources whose graphs to traverse, instead of `build`.
        views: Weightings of the history, from `VIEWS`. Each gives a feature, and the first retrieves.
        retrieves: Whether it retrieves candidates, besides giving features.
        suits: Whether to use the source. Called once, with the whole log.
        log_kind: The logs that it is for by default: "sequences", "baskets" or "any".
    """

    build: Callable[[ClickLog], CsrMatrix | None] | None = None
    path: tuple[str, ...] = ()
    views: tuple[str, ...] = ("recent", "last", "all")
    retrieves: bool = True
    suits: Callable[[ClickLog], bool] = lambda clicks: True
    log_kind: Literal["sequences", "baskets", "any"] = "any"


@dataclass(frozen=True)
class Route:
    """A source's walk from one view of the history.

    Attributes:
        source: The name of the source.
        path: The names of the graphs to traverse, in order.
        view: The weighting of the history's clicks.
        retrieves: Whether the walk retrieves candidates, besides giving a feature.
        behaviour: The side table whose events are the history, or "" for the main log.
    """

    source: Annotated[str, stored_as("source")]
    path: Annotated[tuple[str, ...], stored_as("path")]
    view: Annotated[str, stored_as("view")]
    retrieves: Annotated[bool, stored_as("retrieves")]
    behaviour: Annotated[str, stored_as("behaviour")] = ""

    @property
    def start(self) -> str:
        """The view, after "TABLE/" if the history is another behaviour's."""
        return f"{self.behaviour}/{self.view}" if self.behaviour else self.view

    @property
    def name(self) -> str:
        """The name of the walk's feature."""
        return f"{self.source}({self.view})"


_make_sequence_source = partial(Source, log_kind="sequences")


def _make_feature_source(build: CoClicks, *views: str) -> Source:
    """Return a source that only gives features, and is skipped on a large log to save time."""
    return _make_sequence_source(
        build, views=views, retrieves=False, suits=lambda clicks: len(clicks) <= MAX_CLICKS_FOR_FEATURE_GRAPHS
    )


_SYMMETRIC_WEIGHTS = compute_decay_weights(0.8, 50, floor=0.1)
_DIRECTED_WEIGHTS = compute_decay_weights(0.7, 10)

CLICK = _make_sequence_source(
    CoClicks(_SYMMETRIC_WEIGHTS, _SYMMETRIC_WEIGHTS, 3 * VISIT_HALF_LIFE, length=1, target=0.3),
    views=("mixed", "recent", "last", "all", "session"),
)
NEXT = _make_sequence_source(CoClicks(_DIRECTED_WEIGHTS, (), VISIT_HALF_LIFE, 0.3, source=0.7))
PREVIOUS = _make_feature_source(
    CoClicks((), _DIRECTED_WEIGHTS, VISIT_HALF_LIFE, 0.3, source=0.7), "recent", "last", "all"
)
ADJACENT = _make_feature_source(CoClicks([1], source=0, target=0), "last", "recent")
BASKET = _make_feature_source(CoClicks([1] * 50, [1] * 50, length=2, target=0.5), "all", "last")
SESSION = _make_feature_source(
    CoClicks([1] * 20, [1] * 20, SESSION_HALF_LIFE, floor=0), "session", "last", "all"
)
EASE = _make_sequence_source(graphs.build_ease_graph, views=("mixed", "all"), suits=graphs.is_ease_suitable)
CONTENT = _make_sequence_source(views=("recent",))
"""Its graph comes from the items' side table."""
REPEAT = _make_sequence_source(graphs.build_identity_graph, views=("mixed", "last", "all"))
POPULAR = Source(graphs.build_popularity_row, views=("anyone",))

OWN_ITEMS = Source(graphs.build_identity_graph, views=("decayed", "last_basket"), log_kind="baskets")
ITEM_CF = Source(graphs.build_item_cf_graph, views=("decayed",), log_kind="baskets")
SAME_BASKET = Source(graphs.build_same_basket_graph, views=("decayed", "last_basket"), log_kind="baskets")

CLICK_CLICK = _make_sequence_source(path=("click", "click"), views=("mixed", "last", "session"))
CLICK_CONTENT = _make_sequence_source(path=("click", "content"), views=("mixed",))
CONTENT_CLICK = _make_sequence_source(path=("content", "click"), views=("recent",))
CONTENT_CONTENT = _make_sequence_source(path=("content", "content"), views=("recent",))
NEXT_NEXT = _make_sequence_source(path=("next", "next"), views=("recent", "last"))
PREVIOUS_PREVIOUS = _make_sequence_source(
    path=("previous", "previous"), views=("last", "recent"), retrieves=False
)
NEXT_PREVIOUS = _make_sequence_source(path=("next", "previous"), views=("recent",), retrieves=False)
CONTENT_NEXT = _make_sequence_source(path=("content", "next"), views=("recent",), retrieves=False)
CLICK_3 = _make_sequence_source(path=("click",) * 3, views=("mixed",), retrieves=False)
NEXT_3 = _make_sequence_source(path=("next",) * 3, views=("last",), retrieves=False)
PREVIOUS_3 = _make_sequence_source(path=("previous",) * 3, views=("last",), retrieves=False)


def find_sources(names: list[str] | None, registry: Registry) -> dict[str, Source]:
    """Look up candidate sources, with the sources that their paths traverse.

    Args:
        names: The sources' names, or None for all.
        registry: The installed plugins.

    Returns:
        The sources by name.

    Raises:
        InputError: A name or a view is unknown.
    """
    sources = (
        registry.all(REGISTRY_KIND)
        if names is None
        else {name: registry.get(REGISTRY_KIND, name) for name in names}
    )
    sources |= {hop: registry.get(REGISTRY_KIND, hop) for source in sources.values() for hop in source.path}
    for name, source in sources.items():
        for view in set(source.views) - set(VIEWS):
            raise InputError(f"Source {name!r} has the unknown view {view!r}. {suggest_name(view, VIEWS)}")
    return sources


def build_graphs(sources: Mapping[str, Source], clicks: ClickLog, threads: int = 1) -> dict[str, CsrMatrix]:
    """Build the graph of each source that has one.

    Args:
        sources: The sources by name.
        clicks: The log to build them from.
        threads: The number of graphs to build concurrently.

    Returns:
        The [I, I] graphs by source name.
    """
    builders = {name: source.build for name, source in sources.items() if source.build}
    with ThreadPoolExecutor(threads) as pool:
        built = pool.map(lambda build: build(clicks), builders.values())
    return {name: graph for name, graph in zip(builders, built, strict=True) if graph is not None}


def list_routes(sources: Mapping[str, Source], built: Mapping[str, CsrMatrix], is_timed: bool) -> list[Route]:
    """Return the walks of each source whose graphs all exist.

    Args:
        sources: The sources by name.
        built: The graphs by source name.
        is_timed: Whether the log has time gaps, which the view "session" needs.
    """
    return [
        Route(name, source.path or (name,), view, source.retrieves and view == source.views[0])
        for name, source in sources.items()
        for view in source.views
        if set(source.path or (name,)) <= built.keys() and (is_timed or view != "session")
    ]


def list_behaviour_routes(tables: Iterable[str], built: Mapping[str, CsrMatrix]) -> list[Route]:
    """Return the walks from other behaviours: to their own items, and to the neighbours of those.

    Args:
        tables: The names of the behaviours' side tables.
        built: The graphs by source name.
    """
    paths = {"items": IDENTITY_GRAPH} | {name: name for name in ("click", "item_cf") if name in built}
    return [
        Route(f"{table}.{name}", (graph,), view, view == "mixed", table)
        for table in tables
        for name, graph in paths.items()
        for view in ("mixed", "last")
    ]
