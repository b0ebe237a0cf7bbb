"""The initial side-table features, which are computed before any model trains."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, zip_longest

import numpy as np

from podium.effort import Effort
from podium.features import FeatureSet, Proposal, Trying
from podium_table.history.aggregation.specs import Aggregation
from podium_table.history.storage.loading import load_database
from podium_table.history.synthesis import formulas
from podium_table.history.synthesis.candidates import (
    CandidateFactory,
    generate_attribute_candidates,
    sort_columns_by_rank,
)
from podium_table.history.synthesis.formulas import FeatureFormula
from podium_table.history.synthesis.join_report import report_joins
from podium_table.history.synthesis.own_rows import build_own_tables
from podium_table.history.synthesis.profiling import TableProfile
from podium_table.history.synthesis.proposals import propose_block
from podium_table.history.synthesis.ranking import FeatureRanker

MAX_IN_MEMORY_VALUES = 50_000_000
BYTES_PER_VALUE = 100
"""A table with more values stays on disk. One in memory is sorted and copied several times over."""
MIN_FEATURE_CELLS = 20_000_000
FEATURE_CELLS_PER_SECOND = 1_200_000
"""Rows times features, to which training time is proportional, for each second of the operator's time."""
BYTES_PER_CELL = 40
FEATURE_COUNT_RANGE = 40, 120
EXTENDED_COLUMN_COUNT = 4
CONDITION_COUNT = 8


def propose_initial_features(known: FeatureSet, trying: Trying) -> Proposal:
    """Return the attributes and the best event aggregations, with the join report.

    Args:
        known: The examples and their features so far.
        trying: The folds, the `history` settings and the effort.

    Raises:
        InputError: A side table is invalid or matches no row.
    """
    max_in_memory_values = trying.settings.get(
        "large_table", int(min(MAX_IN_MEMORY_VALUES, trying.effort.memory / BYTES_PER_VALUE))
    )
    database = load_database(known.examples, max_in_memory_values, build_own_tables(known.examples, trying))
    profile = TableProfile(known.examples, database, trying.effort.spread)
    feature_count = trying.settings.get("features") or choose_feature_count(
        len(known.examples), trying.effort
    )
    report = report_joins(profile)
    selected = [
        candidate
        for table in profile.attribute_tables
        for candidate in generate_attribute_candidates(profile, table)
    ]
    incomplete_groups = [
        group
        for group in map(profile.get_base_group, profile.tables)
        if profile.get_depth(group).row_fraction < 1
    ]
    selected += [formulas.make_no_history_flag(Aggregation("events", group)) for group in incomplete_groups]
    if tables := [CandidateFactory(profile, table) for table in profile.event_tables]:
        selected += _select_candidates(tables, FeatureRanker(profile, known, trying, feature_count))
    return replace(propose_block(profile, selected) if selected else Proposal([]), sections=[report])


def choose_feature_count(row_count: int, effort: Effort) -> int:
    """Return the number of event features that `effort` allows for `row_count` examples."""

    def compute_count() -> int:
        cell_count = min(effort.remaining * FEATURE_CELLS_PER_SECOND, effort.memory / BYTES_PER_CELL)
        return int(np.clip(max(cell_count, MIN_FEATURE_CELLS) / row_count, *FEATURE_COUNT_RANGE))

    return effort.decide("history_feature_count", compute_count)


def _select_candidates(tables: list[CandidateFactory], ranker: FeatureRanker) -> list[FeatureFormula]:
    """Rank basic candidates for all columns, then extended ones for the best columns."""
    ranker.add_candidates(_interleave_candidates(table.generate_initial(CONDITION_COUNT) for table in tables))
    ranked = [aggregation for candidate in ranker.candidates for aggregation in candidate.aggregations]
    useful = sort_columns_by_rank(tables, ranked)[:EXTENDED_COLUMN_COUNT]
    peers = [table.generate_peer_statistics([field.ref]) for table, field in useful]
    ranker.add_candidates(
        _interleave_candidates(
            [*(table.generate_extended(field, CONDITION_COUNT) for table, field in useful), *peers]
        )
    )
    return ranker.candidates


def _interleave_candidates(sources: Iterable[Iterator[FeatureFormula]]) -> Iterator[FeatureFormula]:
    """Yield from `sources` round-robin, so that one wide table cannot use up the time budget."""
    return filter(None, chain.from_iterable(zip_longest(*sources)))
