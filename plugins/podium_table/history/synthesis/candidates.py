"""Enumerates the candidate features of one table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, combinations

from podium_table.history.aggregation.specs import Aggregation, EventGroup, Window
from podium_table.history.storage.columns import GAP, ColumnRef, Link
from podium_table.history.synthesis import formulas
from podium_table.history.synthesis.formulas import (
    FeatureFormula,
    make_categorical,
    make_difference,
    make_numeric,
    make_ratio,
)
from podium_table.history.synthesis.profiling import ColumnProfile, TableProfile

type Candidates = Iterator[FeatureFormula]

MAX_CATEGORY_LEVELS = 300
MAX_PERIODS = 10
MAX_PAIRED_LINKS = 4
MIN_ROW_FRACTION = 0.02
"""A group is skipped if a smaller fraction of the rows has events in it."""


def generate_attribute_candidates(profile: TableProfile, table: str) -> Candidates:
    """Yield each column of an attribute table as a feature, with dates as ages.

    Args:
        profile: The profile of the side tables.
        table: The name of a table with one row per key.
    """
    for field in profile.get_columns(table):
        value = Aggregation("last", EventGroup(table), field.ref)
        if field.role == "time" and profile.cutoff and not profile.examples.task.time_per:
            yield formulas.make_age(str(field.ref), value, profile.cutoff)
        else:
            yield FeatureFormula(str(field.ref), (value,), is_category=field.is_category)


class CandidateFactory:
    """Generates candidate features from a table of events, dated or not.

    Args:
        profile: The profile of the side tables.
        table: The name of the table.
    """

    def __init__(self, profile: TableProfile, table: str) -> None:
        self.profile = profile
        self.table = table
        self.is_dated = profile.database.is_dated(table)
        fields = [field for field in profile.get_columns(table) if field.level_count > 1 or field.has_missing]
        self.numbers = [field for field in fields if field.is_number]
        self.categories = [field for field in fields if field.is_category]
        self.unmerged_group = profile.get_base_group(table)
        self.full_window = profile.get_depth(self.unmerged_group).full_window

    @cached_property
    def base_group(self) -> EventGroup:
        """A row's events, merged by time if there are at least two per time on average."""
        if not self.is_dated:
            return self.unmerged_group
        merged = replace(self.unmerged_group, is_merged=True)
        event_count = self.profile.get_depth(self.unmerged_group).event_count
        return (
            merged if event_count >= 2 * self.profile.get_depth(merged).event_count else self.unmerged_group
        )

    def get_windows(self, group: EventGroup) -> tuple[list[Window], list[Window], Window]:
        """Return the time windows, the count windows and the longest window for `group`."""
        depth = self.profile.get_depth(group)
        return (
            self.profile.get_time_windows(group),
            depth.get_count_windows() if self.is_dated else [],
            depth.full_window,
        )

    def generate_initial(self, condition_count: int) -> Candidates:
        """Yield basic candidates for all columns, with up to `condition_count` filters."""
        yield from chain(self._generate_activity(), self._generate_periodic(), self._generate_matched([]))
        yield from chain(self.generate_filtered([], condition_count), self._generate_lookups())
        for field in self.numbers:
            yield from self._generate_levels(field)
        for field in self.categories:
            yield from self._generate_category_statistics(field)

    def generate_extended(self, field: ColumnProfile, condition_count: int) -> Candidates:
        """Yield further candidates for one numeric column.

        Args:
            field: The column.
            condition_count: The maximum number of category filters.
        """
        yield from chain(self._generate_matched([field.ref], paired=True), self._generate_differences(field))
        yield from chain(
            self._generate_periodic(field),
            self._generate_dispersion(field),
            self._generate_quantiles(field.ref),
        )
        yield from self.generate_filtered([field.ref], condition_count)

    def _generate_activity(self) -> Candidates:
        """Yield event counts, recency and gap statistics."""
        time_windows, count_windows, full_window = self.get_windows(self.base_group)
        events = partial(Aggregation, "events", self.base_group, None)
        yield from (make_numeric(events(window)) for window in time_windows)
        yield make_numeric(Aggregation("events", self.base_group))
        if self.base_group.is_merged:
            yield from (
                make_numeric(Aggregation("events", self.unmerged_group, window=window))
                for window in (Window(), *time_windows)
            )
        if not self.is_dated:
            return
        gap = partial(Aggregation, group=self.base_group, column=ColumnRef(self.table, GAP))
        yield from (
            make_numeric(Aggregation(name, self.base_group)) for name in ("since_last", "since_first")
        )
        yield from (
            make_numeric(Aggregation("since_first", self.base_group, window=window))
            for window in count_windows
        )
        yield from (
            make_numeric(gap(name, window=full_window))
            for name in ("last", "mean", "deviation", "max", "median")
        )
        yield make_ratio(Aggregation("since_last", self.base_group), gap("mean", window=full_window))
        yield from (make_ratio(events(window), events(full_window)) for window in time_windows[1::2])

    def _generate_levels(self, field: ColumnProfile) -> Candidates:
        """Yield the means, sums, last value and non-missing rate of `field`."""
        time_windows, count_windows, full_window = self.get_windows(self.base_group)
        aggregate = partial(Aggregation, group=self.base_group, column=field.ref)
        yield from (
            make_numeric(aggregate("mean", window=window))
            for window in (full_window, *count_windows, *time_windows)
        )
        yield from (make_numeric(aggregate("sum", window=window)) for window in (full_window, *time_windows))
        if self.is_dated:
            yield make_numeric(aggregate("last"))
        for window in (full_window, *count_windows[1:]) if field.has_missing else ():
            yield make_ratio(
                aggregate("count", window=window), Aggregation("events", self.base_group, window=window)
            )

    def _generate_dispersion(self, field: ColumnProfile) -> Candidates:
        """Yield the dispersion, extremes and trends of `field`."""
        time_windows, count_windows, full_window = self.get_windows(self.base_group)
        aggregate = partial(Aggregation, group=self.base_group, column=field.ref)
        mean = aggregate("mean", window=full_window)
        recent = [*time_windows[1::2], *count_windows[1:2]]
        for window in (full_window, *recent):
            yield from (make_numeric(aggregate(name, window=window)) for name in ("deviation", "min", "max"))
            if self.is_dated:
                yield make_numeric(aggregate("trend", window=window))
        yield from (make_difference(aggregate("mean", window=window), mean) for window in recent)
        yield from (
            make_ratio(aggregate("sum", window=window), aggregate("sum", window=full_window))
            for window in time_windows[1::2]
        )
        if self.is_dated:
            yield make_difference(aggregate("last"), mean)
            yield make_ratio(
                aggregate("sum", window=full_window),
                Aggregation("since_first", self.base_group, window=full_window),
            )
        if self.profile.examples.roles.get(field.ref.column) == "number":
            yield formulas.make_row_difference(field.ref.column, mean)

    def _generate_periodic(self, field: ColumnProfile | None = None) -> Candidates:
        """Yield decayed and per-period totals of `field`, or of the event count."""
        time_windows, _, full_window = self.get_windows(self.base_group)
        total = partial(
            Aggregation, "sum" if field else "events", self.base_group, field.ref if field else None
        )
        if len(time_windows) > 1:
            yield formulas.make_decayed_total(
                f"fading({total()})", [total(window) for window in time_windows]
            )
        if full_window.count or not (field is None or field.is_non_negative):
            return
        for period in time_windows[:3]:
            length = period.limits[0]
            count = min(MAX_PERIODS, int(2 * self.profile.get_depth(self.base_group).oldest_age / length))
            totals = [
                total(Window(length * period_count, name=f"{period.name} x {period_count}"))
                for period_count in range(1, count + 1)
            ]
            period_name = period.name.replace("last", "each")
            yield formulas.make_period_mean(f"mean_log({total()}, {period_name})", totals, is_logged=True)
            if field is None:
                yield formulas.make_period_mean(
                    f"active_share({self.table}, {period_name})", totals, is_logged=False
                )

    def _generate_quantiles(self, column: ColumnRef) -> Candidates:
        time_windows, _, full_window = self.get_windows(self.base_group)
        for window in (full_window, *time_windows[1::2]):
            yield from (
                make_numeric(Aggregation(name, self.base_group, column, window))
                for name in ("q25", "median", "q75")
            )

    def _generate_category_statistics(self, field: ColumnProfile) -> Candidates:
        """Yield the distinct counts, mode and last value of `field`."""
        aggregate = partial(Aggregation, group=self.unmerged_group, column=field.ref)
        yield from (
            make_numeric(aggregate("distinct", window=window))
            for window in (self.full_window, *self.profile.get_time_windows(self.base_group)[1::2])
        )
        if field.level_count <= MAX_CATEGORY_LEVELS:
            yield make_categorical(aggregate("mode", window=self.full_window))
            if self.is_dated:
                yield make_categorical(aggregate("last"))

    def _generate_subgroup(self, group: EventGroup, columns: list[ColumnRef]) -> Candidates:
        """Yield the size and recency of `group`, and its statistics of `columns`."""
        if self.profile.get_depth(group).row_fraction < MIN_ROW_FRACTION:
            return
        time_windows, count_windows, full_window = self.get_windows(group)
        for window in (Window(), *time_windows[::2]):
            yield make_numeric(Aggregation("events", group, window=window))
            yield make_ratio(
                Aggregation("events", group, window=window),
                Aggregation("events", self.base_group, window=window),
            )
        if self.is_dated:
            yield make_numeric(Aggregation("since_last", group))
        for column in columns:
            yield from (
                make_numeric(Aggregation("mean", group, column, window))
                for window in (full_window, *count_windows[:2], *time_windows[::2])
            )
            yield make_numeric(Aggregation("sum", group, column, full_window))
            if self.is_dated:
                yield make_numeric(Aggregation("last", group, column))

    def _get_matched_groups(self, paired: bool) -> list[EventGroup]:
        """Return the groups that match one of the row's categories, or two if `paired`."""
        links = self.profile.find_match_links(self.table)
        link_sets: list[tuple[Link, ...]] = [(link,) for link in links]
        link_sets += combinations(links[:MAX_PAIRED_LINKS], 2) if paired else ()
        return [replace(self.base_group, match=(*self.base_group.match, *links)) for links in link_sets]

    def _generate_matched(self, columns: list[ColumnRef], paired: bool = False) -> Candidates:
        """Yield statistics of the events that share a category with the row."""
        for group in self._get_matched_groups(paired):
            yield from self._generate_subgroup(group, columns)

    def _generate_differences(self, field: ColumnProfile) -> Candidates:
        """Yield mean differences from a correlated column, which trees cannot form."""
        if correlated := self.profile.find_correlated_column(self.table, field):
            for group in (self.base_group, *self._get_matched_groups(paired=True)):
                time_windows, count_windows, full_window = self.get_windows(group)
                for window in (full_window, *count_windows[1:], *time_windows[::2]):
                    yield make_difference(
                        *(Aggregation("mean", group, ref, window) for ref in (field.ref, correlated))
                    )

    def find_conditions(self, max_count: int) -> list[tuple[ColumnRef, str]]:
        """Return the `max_count` most frequent (column, value) pairs of flags and categories."""
        fields = [*(field for field in self.numbers if field.level_count == 2), *self.categories]
        fractions = {
            (field.ref, label): fraction
            for field in fields
            for label, fraction in field.frequent_values.items()
        }
        return sorted(fractions, key=fractions.__getitem__, reverse=True)[:max_count]

    def generate_filtered(self, columns: list[ColumnRef], condition_count: int) -> Candidates:
        """Yield statistics of the events that have a frequent category value.

        Args:
            columns: The numeric columns to aggregate.
            condition_count: The maximum number of category filters.
        """
        for ref, label in self.find_conditions(condition_count):
            yield from self._generate_subgroup(
                replace(self.base_group, where=(ref, label)), [column for column in columns if column != ref]
            )

    def generate_peer_statistics(self, columns: list[ColumnRef]) -> Candidates:
        """Yield peer-group means of `columns`, also as fallbacks and differences."""
        for group in self._peer_groups:
            time_windows, count_windows, full_window = self.get_windows(group)
            yield make_numeric(Aggregation("events", group, window=next(iter(time_windows), full_window)))
            for column in columns:
                own_mean = Aggregation("mean", self.unmerged_group, column, self.full_window)
                peer_mean = Aggregation("mean", group, column, full_window)
                yield from (
                    make_numeric(replace(peer_mean, window=window))
                    for window in (*count_windows, *time_windows[::2])
                )
                yield from (formulas.make_fallback(own_mean, peer_mean), make_difference(own_mean, peer_mean))

    @cached_property
    def _peer_groups(self) -> list[EventGroup]:
        return self.profile.find_peer_groups(self.table)

    def _generate_lookups(self) -> Candidates:
        """Yield the current values of the dated tables that the row's latest event refers to."""
        for group in self.profile.find_lookup_groups(self.table):
            _, count_windows, _ = self.get_windows(group)
            for ref in (field.ref for field in self.numbers if field.ref.table == group.table):
                yield make_numeric(Aggregation("last", group, ref))
                yield from (make_numeric(Aggregation("mean", group, ref, window)) for window in count_windows)


def sort_columns_by_rank(
    tables: list[CandidateFactory], ranked: Sequence[Aggregation]
) -> list[tuple[CandidateFactory, ColumnProfile]]:
    """Return the numeric columns of all tables, in order of first use in a ranking.

    Args:
        tables: The candidate factory of each table.
        ranked: Aggregations, best first.
    """
    uses = list(dict.fromkeys((aggregation.group.table, aggregation.column) for aggregation in ranked))
    rank = {use: index for index, use in enumerate(uses)}
    fields = [(table, field) for table in tables for field in table.numbers]
    return sorted(fields, key=lambda pair: rank.get((pair[0].table, pair[1].ref), len(rank)))
