"""The part of the retrieval step that is stored as JSON."""

from dataclasses import dataclass, field
from typing import Annotated

from podium.state import stored_as
from podium_recommend.data.schema import ClickSchema
from podium_recommend.data.windows import Window
from podium_recommend.retrieval.links import LinkLayout
from podium_recommend.retrieval.rank_fusion import PopularityAdjustment, RetrievalPlan


@dataclass(frozen=True)
class RetrievalConfig:
    """The retrieval step's state, apart from its arrays.

    Attributes:
        schema: The columns of the clicks and of a request.
        plan: How candidates are retrieved.
        adjustment: The adjustment of the rankers' final scores.
        has_links: Whether to compute item-to-item link features.
        has_keys: Whether candidates carry their user and item ids, for joins to side tables.
        includes_query_time: Whether clicks at exactly a query's time are in its history. False only in
            bundles that lack the key.
        has_purchase_features: Whether to compute the features of repeat purchases.
        has_sequences: Whether to compute the columns that DIN reads.
        link_layout: The shape of the links and of those columns.
        refit_fraction: The fraction by which the log grows between two fits of the graphs.
    """

    schema: Annotated[ClickSchema, stored_as("schema")]
    plan: Annotated[RetrievalPlan, stored_as("plan")]
    adjustment: Annotated[PopularityAdjustment, stored_as("adjustment")]
    has_links: Annotated[bool, stored_as("has_links")]
    has_keys: Annotated[bool, stored_as("has_keys")]
    includes_query_time: Annotated[bool, stored_as("includes_query_time")] = False
    has_purchase_features: Annotated[bool, stored_as("has_purchase_features")] = False
    has_sequences: Annotated[bool, stored_as("has_sequences")] = False
    link_layout: Annotated[LinkLayout, stored_as("link_layout")] = field(default_factory=LinkLayout)
    refit_fraction: Annotated[float, stored_as("refit_fraction")] = 0.0


@dataclass(frozen=True)
class RetrievalState:
    """The configuration of a saved step, and the metadata of its arrays."""

    config: Annotated[RetrievalConfig, stored_as("setup")]
    median_gap: Annotated[float, stored_as("pace")]
    graph_names: Annotated[list[str], stored_as("graphs")]
    content_names: Annotated[list[str], stored_as("content")]
    window: Annotated[Window | None, stored_as("window")] = None
    has_groups: Annotated[bool, stored_as("has_groups")] = False
    behaviour_names: Annotated[tuple[str, ...], stored_as("behaviours")] = ()
