"""Recommendation: walks over item graphs retrieve candidates, and rankers score them.

The layers, each of which imports only later ones: `domain` and `rankers`, `examples` and `sampling` (labelled
candidates for training), `retrieval` (the bundle's step), `sources` and `graphs` (candidate sources), `data`
(the click log), and `sparse` (matrix products).
"""

from podium import hookimpl, hookspec
from podium.hooks import Registered

PODIUM_KINDS = ("recommend",)

_SOURCES = (
    *("click", "next", "previous", "adjacent", "basket", "session", "ease", "content", "repeat", "popular"),
    *("click_click", "click_content", "content_click", "content_content", "next_next"),
    *("previous_previous", "next_previous", "content_next", "click_3", "next_3", "previous_3"),
    *("own_items", "item_cf", "same_basket"),
)
_ACCURACIES = ("ndcg", "hit", "mrr", "map", "recall")


class Hooks:
    """The hooks that this plugin declares."""

    @hookspec
    def podium_candidate_sources(self) -> Registered | None:
        """Return `podium_recommend.sources.Source`s by name: item graphs, or paths over them."""

    @hookspec
    def podium_list_metrics(self) -> Registered | None:
        """Return `podium.metrics.Metric`s by name, with the arguments in `podium_recommend.metrics`."""


@hookimpl
def podium_hookspecs() -> list[object]:
    """Declare the hooks for candidate sources and list metrics."""
    return [Hooks]


@hookimpl
def podium_candidate_sources() -> Registered:
    """Register the built-in candidate sources."""
    return {name: f"podium_recommend.sources:{name.upper()}" for name in _SOURCES}


@hookimpl
def podium_list_metrics() -> Registered:
    """Register the metrics of recommended lists."""
    module = "podium_recommend.metrics"
    return {
        **{f"{name}@k": f"{module}:{name.upper()}" for name in (*_ACCURACIES, "coverage", "popularity")},
        **{f"{name}@k_half": f"{module}:{name.upper()}_HALF" for name in _ACCURACIES},
        **{name: f"{module}:{name.upper()}" for name in ("mrr", "map")},
    }


@hookimpl
def podium_domains() -> Registered:
    """Register the task kind "recommend"."""
    return {"recommend": "podium_recommend.domain:RecommendDomain"}


@hookimpl
def podium_validators() -> Registered:
    """Register the validators that hold out each user's last click, or the last time windows."""
    return {
        "last_clicks": "podium_recommend.examples:LastClicks",
        "last_windows": "podium_recommend.examples:LastWindows",
    }


@hookimpl
def podium_models() -> Registered:
    """Register the rankers."""
    return {
        "listwise": "podium_recommend.rankers.listwise:Listwise",
        "lambdarank": "podium_recommend.rankers.boosted:LambdaRank",
        "item_pairs": "podium_recommend.rankers.item_pairs:ItemPairs",
        "din_ranker": "podium_recommend.rankers.din:DinRanker",
        "own_history": "podium_recommend.rankers.baselines:OwnHistory",
        "recent_popularity": "podium_recommend.rankers.baselines:RecentPopularity",
        "item_cf": "podium_recommend.rankers.baselines:ItemCF",
    }


@hookimpl
def podium_steps() -> Registered:
    """Register the candidate retrieval step."""
    return {"retrieval": "podium_recommend.retrieval.step:Retrieval"}


@hookimpl
def podium_formats() -> Registered:
    """Register the KDD Cup 2020 Debiasing format."""
    return {"debiasing": "podium_recommend.formats:Debiasing"}
