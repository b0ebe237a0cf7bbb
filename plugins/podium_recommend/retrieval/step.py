"""The step that turns queries into candidates, and their scores into lists."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, count_rows, take_rows
from podium.state import StateDirectory
from podium.steps import Step
from podium_ctr.behaviour.columns import HISTORY
from podium_recommend.data.behaviours import BehaviourLog
from podium_recommend.data.click_log import QueryHistory, encode_ids
from podium_recommend.data.recent_clicks import RecentClicks, count_clicks_to_fit
from podium_recommend.data.schema import (
    FRESH_CLICKS,
    IS_REPEAT,
    ITEM,
    LINKS,
    QUERY,
    has_whitespace,
)
from podium_recommend.retrieval.config import RetrievalConfig, RetrievalState
from podium_recommend.retrieval.features import compute_user_item_features
from podium_recommend.retrieval.index import GraphWalker, ItemIndex
from podium_recommend.retrieval.links import ItemLinks
from podium_recommend.retrieval.rank_fusion import (
    Candidates,
    fuse_rankings,
    retrieve_candidates,
    select_top_items,
)
from podium_table.history.storage.recent_rows import RECENT_KEY, SavedFiles, should_merge_rows
from podium_table.history.storage.refresh_checks import StoredKeys, check_has_rows, check_new_times

_STATE_KEY = "retrieval"


@dataclass(frozen=True, eq=False)
class Retrieval(Step):
    """Expands each query to one row per candidate, and decodes their scores to a top-k list.

    Attributes:
        config: The schema and the retrieval plan.
        index: The clicks and the item graphs.
        users: [U] user ids as strings, by user number.
        items: [I] item ids as strings, by item number.
        behaviours: The logs of other behaviours, by table name.
        recent_clicks: The clicks that are part of the users' histories, but not yet of `index`.
        recent_events: The events that `behaviours` lacks, by table name.
        saved_files: The directory that holds all but the recent rows, if the step was loaded.
    """

    config: RetrievalConfig
    index: ItemIndex
    users: Array
    items: Array
    behaviours: dict[str, BehaviourLog] = field(default_factory=dict)
    recent_clicks: RecentClicks | None = None
    recent_events: dict[str, RecentClicks] = field(default_factory=dict)
    saved_files: SavedFiles | None = None

    name = "retrieval"
    version = 2

    @cached_property
    def _user_numbers(self) -> dict[str, int]:
        return {user: number for number, user in enumerate(self.users)}

    @cached_property
    def _item_numbers(self) -> dict[str, int]:
        return {item: number for number, item in enumerate(self.items)}

    def _find_users(self, ids: Array) -> Array:
        return np.array([self._user_numbers.get(user, -1) for user in ids], int)

    def _find_items(self, ids: Array) -> Array:
        return np.array([self._item_numbers.get(item, -1) for item in ids], int)

    @cached_property
    def item_scale(self) -> Array:
        """[I] factors on retrieval scores, or an empty array for none."""
        return self.config.plan.compute_scale(self.index.clicks.item_counts)

    @cached_property
    def _score_factors(self) -> Array:
        return self.config.adjustment(self.index.clicks.item_counts)

    @property
    @override
    def reads(self) -> set[str]:
        return {column.name for column in self.config.schema.inputs}

    @override
    def prepare(self, rows: Rows) -> Rows:
        walker = self.build_walker(self._build_history(rows), rows[self.config.schema.user])
        plan = self.config.plan
        candidates = fuse_rankings(
            walker, plan, self.item_scale, retrieve_candidates(walker, plan, self.item_scale)
        )
        return self.build_columns(walker, candidates, rows[self.config.schema.user])

    def build_walker(self, history: QueryHistory, users: Array) -> GraphWalker:
        """Return the walker for Q queries with the clicks `history` and the user ids `users`, [Q]."""
        behaviours = {
            name: self.recent_events.get(name, log).get_history(users, history.query_times)
            for name, log in self.behaviours.items()
        }
        return GraphWalker(self.index, history, behaviours)

    def _build_history(self, rows: Rows) -> QueryHistory:
        schema = self.config.schema
        users = rows[schema.user]
        clicks = self.recent_clicks or self._create_recent_clicks()
        times = (
            rows[schema.time.name]
            if schema.time and schema.queries_have_time
            else np.full(len(users), np.nan)
        )
        # To rankers trained on timed queries, an age of 0 would mean a tie with the latest click.
        lag = self.index.clicks.median_gap * schema.queries_have_time
        if window := self.index.window:
            # The rankers only know windows that start where the log ends.
            times = np.fmin(times, clicks.end_time + window.resolution)
            lag = window.resolution
        is_unknown = ~np.isfinite(times)
        history = clicks.get_history(
            users, np.where(is_unknown, np.nan, times), inclusive=self.config.includes_query_time
        ).add_lags(lag * is_unknown)
        if FRESH_CLICKS not in rows:
            return history
        numbers = self._item_numbers
        return history.append_clicks(
            [[numbers[item] for item in items if item in numbers] for items in rows[FRESH_CLICKS]],
            lag,
            is_basket=window is not None,
        )

    def build_columns(self, walker: GraphWalker, candidates: Candidates, users: Array) -> Rows:
        """Return the prepared columns, with one row per candidate in query order.

        Args:
            walker: The graphs and the Q queries.
            candidates: The queries' candidates.
            users: [Q] user ids as strings.
        """
        config = self.config
        is_candidate = candidates.items >= 0
        queries = np.nonzero(is_candidate)[0]
        items = candidates.items[is_candidate]
        columns = compute_user_item_features(walker, config.plan, candidates, config.has_purchase_features)
        columns |= {QUERY: queries, ITEM: items, IS_REPEAT: candidates.is_repeat[is_candidate]}
        if config.has_links or config.has_sequences:
            links = ItemLinks(walker, candidates, config.link_layout)
            columns |= {LINKS: links.compute_features()} if config.has_links else {}
            columns |= links.build_sequences() if config.has_sequences else {}
        if config.has_keys:
            columns |= {config.schema.user: users[queries], config.schema.item: self.items[items]}
        if config.schema.time:
            columns[config.schema.time.name] = walker.history.query_times[queries]
        return columns

    @override
    def decode(self, rows: Rows, prepared: Rows, outputs: Rows) -> Rows:
        scores = outputs["prediction"] * self._score_factors[prepared[ITEM]] * ~prepared[IS_REPEAT]
        items, scores = select_top_items(
            prepared[QUERY], prepared[ITEM], scores, count_rows(rows), self.config.plan.k
        )
        return {"items": np.where(items >= 0, self.items[items], ""), "prediction": scores}

    @override
    def narrowed(self, needed: set[str]) -> Retrieval:
        config = replace(self.config, has_links=LINKS in needed, has_sequences=HISTORY in needed)
        return replace(self, config=config, saved_files=None)

    @override
    def refreshed(self, table: str, frame: pd.DataFrame) -> Retrieval | None:
        """Return the step with the rows in `frame`, if `table` names the click log or another behaviour.

        Clicks join their users' histories at once. One click can change every row of a graph, so the graphs
        are fitted only when the log has grown by `refit_fraction`. Clicks that are added as `FRESH_CLICKS`
        defer that fit to `save`.
        """
        if log := self.behaviours.get(table):
            users, items, times = log.parse_new_events(frame)
            is_known = self._find_items(items) >= 0
            if self.recent_clicks:
                is_known |= self.recent_clicks.match_ids("items", items)
            recent = self.recent_events.get(table) or self._create_recent_events(table)
            recent = recent.add_clicks(users[is_known], items[is_known], times[is_known])
            return self._replace_recent(recent_events=self.recent_events | {table: recent})
        if table not in (*self.config.schema.table_aliases, FRESH_CLICKS):
            return None
        recent = self.recent_clicks or self._create_recent_clicks()
        step = self._replace_recent(recent_clicks=recent.add_clicks(*self._parse_new_clicks(frame, recent)))
        return step if table == FRESH_CLICKS else step._refit_graphs(self.config.refit_fraction)

    @override
    def refit_state(self) -> Self:
        return self._refit_graphs(refit_fraction=0)

    @override
    def preload_state(self) -> None:
        self.index.preload_arrays()
        for log in self.behaviours.values():
            log.events.preload_arrays()

    @override
    def build_caches(self) -> None:
        _ = self._allows_whitespace, [keys.label_set for keys in self._stored_keys.values()]

    def _create_recent_clicks(self) -> RecentClicks:
        return RecentClicks(self.index.clicks, self._find_users, self._find_items)

    def _create_recent_events(self, table: str) -> RecentClicks:
        log = self.behaviours[table]
        return RecentClicks(log.events, log.find_users, self._find_items)

    def _replace_recent(self, **changes: Any) -> Self:
        """Return a copy with `changes` to the recent rows. It shares the caches, which do not read those."""
        step = replace(self, **changes)
        vars(step).update(vars(self) | vars(step))
        return step

    def _collect_recent_rows(self) -> tuple[Rows | None, dict[str, Rows]]:
        """Return the recent clicks or None, and the recent events by table name."""
        events = {table: recent.merge_batches() for table, recent in self.recent_events.items()}
        return self.recent_clicks.merge_batches() if self.recent_clicks else None, events

    def _index_recent_rows(self, clicks: Rows | None, events: dict[str, Rows]) -> Self:
        """Return a copy with the recent `clicks` and `events`, as `_collect_recent_rows` returns them."""
        return self._replace_recent(
            recent_clicks=self._create_recent_clicks().add_new_clicks(clicks)
            if clicks and count_rows(clicks)
            else None,
            recent_events={
                table: self._create_recent_events(table).add_new_clicks(rows)
                for table, rows in events.items()
                if count_rows(rows)
            },
        )

    def _merge_recent_events(self) -> Self:
        """Return the step with each table's recent events in its log, up to the first on a recent item."""
        clicks, events = self._collect_recent_rows()
        if not events:
            return self
        behaviours = dict(self.behaviours)
        for table, rows in events.items():
            items = self._find_items(rows["items"])
            # Merging only a prefix keeps the order of events with equal times.
            count = np.flatnonzero(items < 0).min(initial=len(items))
            merged = take_rows(rows | {"items": items}, slice(count))
            behaviours[table] = behaviours[table].add_events(**merged, item_count=len(self.items))
            events[table] = take_rows(rows, slice(count, None))
        step = replace(self, behaviours=behaviours, recent_clicks=None, recent_events={}, saved_files=None)
        return step._index_recent_rows(clicks, events)

    def _refit_graphs(self, refit_fraction: float) -> Self:
        """Return the step with its graphs fitted on the recent clicks that `count_clicks_to_fit` selects."""
        recent_count = self.recent_clicks.row_count if self.recent_clicks else 0
        count = count_clicks_to_fit(len(self.index.clicks), recent_count, refit_fraction)
        if not count:
            return self
        clicks, events = self._collect_recent_rows()
        assert clicks is not None
        users, user_ids = encode_ids(clicks["users"][:count], self.users)
        items, item_ids = encode_ids(clicks["items"][:count], self.items)
        log = self.index.clicks.add_clicks(
            users, items, clicks["times"][:count], (len(user_ids), len(item_ids))
        )
        step = type(self)(self.config, self.index.refit_graphs(log), user_ids, item_ids, self.behaviours)
        return step._index_recent_rows(take_rows(clicks, slice(count, None)), events)

    @cached_property
    def _stored_keys(self) -> dict[str, StoredKeys]:
        clicks = self.index.clicks
        return {
            "users": StoredKeys(self.users, clicks.users, clicks.times),
            "items": StoredKeys(self.items, clicks.items, clicks.times),
        }

    @cached_property
    def _allows_whitespace(self) -> bool:
        return any(map(has_whitespace, self.items))

    def _parse_new_clicks(self, frame: pd.DataFrame, recent: RecentClicks) -> tuple[Array, Array, Array]:
        """Return the users, items and times in `frame`, checked against the stored and `recent` clicks."""
        schema = self.config.schema
        check_has_rows(frame)
        users, items, times = schema.parse_clicks(frame, after=recent.end_time)
        if schema.time:
            check_new_times(frame, schema.time.name, times, np.array(self.index.clicks.time_range))
        for key, column, ids in (("users", schema.user, users), ("items", schema.item, items)):
            if not recent.match_ids(key, ids).any():
                self._stored_keys[key].check_new_keys(frame, column, pd.unique(ids))
        if (spaced_items := [*filter(has_whitespace, pd.unique(items))]) and not self._allows_whitespace:
            schema.check_items_have_no_spaces(frame, np.array(spaced_items, object))
        return users, items, times

    @override
    def save(self, folder: Path) -> None:
        step = self._refit_graphs(self.config.refit_fraction)
        state = StateDirectory(folder)
        if not step._link_stored_rows(folder):
            step = step._merge_recent_events()
            step._save_stored_rows(state)
        clicks, events = step._collect_recent_rows()
        for key, rows in zip(
            step._list_recent_keys(), [clicks, *map(events.get, step.behaviours)], strict=True
        ):
            if rows:
                (state / RECENT_KEY).write_table(key, rows)

    def _list_recent_keys(self) -> list[str]:
        """Return the stored keys of the recent clicks, and then of each behaviour's recent events."""
        return ["clicks", *(f"behaviour{number}" for number in range(len(self.behaviours)))]

    def _link_stored_rows(self, directory: Path) -> bool:
        """Link the saved files into `directory`. Return False if they must be written instead."""
        if not (self.saved_files and (self.recent_clicks or self.recent_events)):
            return False
        stored_count = len(self.index.clicks) + sum(len(log.events) for log in self.behaviours.values())
        event_count = sum(recent.row_count for recent in self.recent_events.values())
        return not should_merge_rows(stored_count, event_count) and self.saved_files.link_files(directory)

    def _save_stored_rows(self, state: StateDirectory) -> None:
        index = self.index
        state.write_json(
            _STATE_KEY,
            RetrievalState(
                self.config,
                index.clicks.median_gap,
                list(index.graphs),
                list(index.content),
                index.window,
                bool(index.groups),
                tuple(self.behaviours),
            ),
        )
        if index.groups:
            state.write_table("groups", index.groups)
        for number, log in enumerate(self.behaviours.values()):
            log.save(state / f"behaviour{number}")
        index.save(state)
        state.write_table("users", {"name": self.users})
        state.write_table("items", {"name": self.items})

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        state = StateDirectory(folder)
        saved = state.read_json(_STATE_KEY, RetrievalState)
        index = ItemIndex.load(state, saved.median_gap, saved.graph_names, saved.content_names)
        index = replace(
            index, groups=state.read_table("groups") if saved.has_groups else {}, window=saved.window
        )
        behaviours = {
            name: BehaviourLog.load(state / f"behaviour{number}")
            for number, name in enumerate(saved.behaviour_names)
        }
        users, items = (state.read_table(key)["name"] for key in ("users", "items"))
        saved_files = SavedFiles.from_directory(folder, f"{_STATE_KEY}.json")
        step = cls(saved.config, index, users, items, behaviours, saved_files=saved_files)
        recent = state / RECENT_KEY
        clicks, *events = (
            recent.read_table(key) if (recent.path / f"{key}.parquet").exists() else None
            for key in step._list_recent_keys()
        )
        return step._index_recent_rows(
            clicks, {table: rows for table, rows in zip(behaviours, events, strict=True) if rows}
        )
