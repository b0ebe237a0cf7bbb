"""Offers further side-table candidates to the feature search, in batches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, combinations

from podium.expressions import Column, Expr
from podium.features import Feature, Proposal
from podium_table.candidates import Round
from podium_table.history.aggregation.specs import Aggregation, EventGroup
from podium_table.history.aggregation.step import History
from podium_table.history.storage.columns import GAP
from podium_table.history.synthesis.candidates import (
    MIN_ROW_FRACTION,
    CandidateFactory,
    Candidates,
    sort_columns_by_rank,
)
from podium_table.history.synthesis.formulas import make_difference, make_numeric, make_ratio
from podium_table.history.synthesis.profiling import TableProfile
from podium_table.history.synthesis.proposals import batch_unseen, locate_aggregations, propose_columns

BATCH_SIZE = 100
TOP_AGGREGATION_COUNT = 8
CONDITION_COUNT = 40


def generate_candidates(round: Round) -> Iterator[Proposal]:
    """Yield batches of variants of the top aggregations in the search `round`.

    The first round also gets the extended candidates of every numeric column.
    """
    initial_step = next(step for step in round.examples.steps if isinstance(step, History))
    profile = TableProfile(round.examples, initial_step.database, round.effort.spread)
    existing_columns = locate_aggregations(round.examples.steps)
    aggregations = {column.key: aggregation for aggregation, column in existing_columns.items()}
    used = (aggregations.get(column.key) for feature in round.ranked for column in _iterate_columns(feature))
    candidates = _enumerate_candidates(profile, list(dict.fromkeys(filter(None, used))), round.order)
    for batch in batch_unseen(candidates, BATCH_SIZE, {feature.name for feature in round.ranked}):
        yield propose_columns(profile, batch, existing_columns)


def _enumerate_candidates(profile: TableProfile, ranked: list[Aggregation], order: int) -> Candidates:
    tables = {table: CandidateFactory(profile, table) for table in profile.event_tables}
    usable = [aggregation for aggregation in ranked if aggregation.group.table in tables]
    top_aggregations = [
        aggregation
        for aggregation in usable
        if not aggregation.column
        or aggregation.column.column == GAP
        or profile.database.get_column(aggregation.column).labels is None
    ][:TOP_AGGREGATION_COUNT]
    for first, second in combinations(top_aggregations, 2):
        if first.aggregate == second.aggregate:
            yield (make_ratio if first.aggregate in ("events", "sum") else make_difference)(first, second)
    for aggregation in top_aggregations:
        yield from _generate_variants(tables[aggregation.group.table], aggregation)
    if order == 1:
        for table, field in sort_columns_by_rank(list(tables.values()), ranked):
            yield from chain(
                table.generate_extended(field, CONDITION_COUNT), table.generate_peer_statistics([field.ref])
            )
        for table in tables.values():
            yield from table.generate_filtered([], CONDITION_COUNT)


def _generate_variants(table: CandidateFactory, aggregation: Aggregation) -> Candidates:
    """Yield `aggregation` over other windows, and with one more condition."""
    time_windows, count_windows, full_window = table.get_windows(aggregation.group)
    yield from (
        make_numeric(replace(aggregation, window=window))
        for window in (*time_windows, *count_windows, full_window)
    )
    for group in _generate_subgroups(table, aggregation.group):
        if table.profile.get_depth(group).row_fraction >= MIN_ROW_FRACTION:
            yield make_numeric(replace(aggregation, group=group))


def _generate_subgroups(table: CandidateFactory, group: EventGroup) -> Iterator[EventGroup]:
    for link in table.profile.find_match_links(group.table):
        if link not in group.match:
            yield replace(group, match=tuple(sorted((*group.match, link))))
    if not group.where:
        yield from (
            replace(group, where=condition) for condition in table.find_conditions(CONDITION_COUNT // 4)
        )


def _iterate_columns(feature: Feature) -> Iterator[Column]:
    pending = [feature.source] if isinstance(feature.source, Expr) else []
    while pending:
        expr = pending.pop(0)
        pending += expr.inputs
        if isinstance(expr, Column):
            yield expr
