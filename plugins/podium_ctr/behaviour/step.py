"""The step that compares each row's candidate with its user's latest clicks."""

from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows, concatenate_rows, find_sorted, iterate_batches
from podium.formulas import DAY
from podium.state import StateDirectory, stored_as
from podium.steps import Step
from podium_ctr.behaviour import columns, geo
from podium_ctr.behaviour.clicks import ClickHistory
from podium_ctr.behaviour.item_similarity import MEASURES, ItemSimilarity
from podium_ctr.behaviour.items import ItemCatalog, resize_tags
from podium_ctr.behaviour.recent_clicks import RecentClicks
from podium_ctr.behaviour.schema import BehaviourSchema
from podium_table.history.storage import key_hashing, refresh
from podium_table.history.storage.database import Database
from podium_table.history.storage.recent_rows import RECENT_KEY, RecentRows, SavedFiles

SIMILARITIES = ("same item", "shared tags", "tag similarity", *MEASURES)
SUMMARIES = ("last", "second last", "best", "mean", "recent mean")
RECENCY_DECAY = 0.7
CHUNK_ROWS = 1024
PRESENCE_TOKEN = 1
"""The hash of a token that every click has, so that one on an unknown item still counts."""


@dataclass(frozen=True)
class TokenVocabulary:
    """The tokens that are frequent enough to embed, and the weights of tags.

    Attributes:
        known: Sorted hashes of item ids, tags, geohash cells, hours and weekdays.
        tags: Sorted hashes of all tags [T].
        idf: The inverse document frequency [T + 1] of each tag, and lastly of an unknown one.
    """

    known: Annotated[Array, stored_as("known")]
    tags: Annotated[Array, stored_as("tags")]
    idf: Annotated[Array, stored_as("rarity")]


@dataclass(frozen=True)
class ItemFeatures:
    """Attributes of N clicked items or candidates.

    Attributes:
        hashes: Item hashes [N].
        tags: Tag hashes [N, T].
        weights: The tags' IDF weights [N, T], with unit length in each row.
        graph_indices: Indices [N] into `ItemSimilarity.items`, or -1.
        tokens: Token ids [N, 1 + T], with 0 for unknown.
    """

    hashes: Array
    tags: Array
    weights: Array
    graph_indices: Array
    tokens: Array


@dataclass(frozen=True, eq=False)
class BehaviourStep(Step):
    """Computes the columns of `podium_ctr.behaviour.columns` from clicks before each row's time.

    Attributes:
        schema: The tables and columns to read.
        database: The history and item tables.
        similarity: The co-click similarities.
        tokens: The vocabulary of the sequences.
        has_sequences: Whether to output the sequence columns as well as `MATCHES`.
        recent: The rows that `database` lacks, or None before the first refresh.
        saved_files: The directory that holds the rest of the step, if it was loaded.
    """

    name = "behaviour"
    version = 3
    summary_count = len(SIMILARITIES) * len(SUMMARIES)
    """The number of leading columns of `MATCHES` that summarise similarities."""
    schema: BehaviourSchema
    database: Database
    similarity: ItemSimilarity
    tokens: TokenVocabulary
    has_sequences: bool = True
    recent: RecentRows[RecentClicks] | None = None
    saved_files: SavedFiles | None = None

    def __getstate__(self) -> dict[str, Any]:
        step = self._merge_recent_rows()
        return {field.name: getattr(step, field.name) for field in fields(self)}

    def _merge_recent_rows(self) -> Self:
        database = self.recent.merge_into_database() if self.recent else self.database
        return replace(self, database=database, recent=None, saved_files=None)

    @property
    @override
    def reads(self) -> set[str]:
        return self.schema.reads

    @cached_property
    def clicks(self) -> ClickHistory:
        """The indexed history, which is built on first use."""
        return ClickHistory.from_database(self.database, self.schema)

    @cached_property
    def _clicked_items(self) -> tuple[ItemFeatures, Array, Array]:
        """The distinct clicked items and, for each click, its item's index and its context tokens."""
        item_indices, distinct = pd.factorize(self.clicks.items)
        return (
            self._build_item_features(distinct),
            item_indices,
            self._encode_tokens(hash_context(self.schema, self.clicks.coordinates, self.clicks.times)),
        )

    @property
    def match_names(self) -> list[str]:
        """The name of each column of `MATCHES`."""
        names = [f"{summary}({name})" for name in SIMILARITIES for summary in SUMMARIES]
        names += ["age(last click)", "age(same item)", "age(shared tags)", "clicks", "popularity"]
        return (
            names + ["km(request, candidate)", "km(candidate, nearest click)"] * self.schema.has_coordinates
        )

    @property
    def cross_fitted(self) -> set[str]:
        """The matches that are learnt from other users' clicks, whenever those were made."""
        learned_names = {"popularity", *(f"{summary}({name})" for name in MEASURES for summary in SUMMARIES)}
        return set() if len(self.similarity.snapshot_times) else learned_names

    @override
    def prepare(self, rows: Rows) -> Rows:
        parts = iterate_batches({name: rows[name] for name in self.reads}, CHUNK_ROWS)
        return rows | concatenate_rows([self._select_clicks(part)._prepare_chunk(part) for part in parts])

    def _select_clicks(self, rows: Rows) -> Self:
        """Return a step whose `clicks` include the recent rows of the users and items of `rows`."""
        if not (self.recent and self.recent.batch_count):
            return self
        users = key_hashing.combine_hashes([key_hashing.hash_column(rows[name]) for name in self.schema.user])
        items = key_hashing.hash_column(rows[self.schema.item])
        if not (clicks := self.recent.index.merge_clicks(self.clicks, users, items, self.recent.batch_count)):
            return self
        step = replace(self)
        vars(step)["clicks"] = clicks
        return step

    def _prepare_chunk(self, rows: Rows) -> Rows:
        schema = self.schema
        clicks = self.clicks
        hashes = {
            name: key_hashing.hash_column(rows[name]) for name in {schema.item, *schema.user, *schema.owner}
        }
        users, owners = (
            key_hashing.combine_hashes([hashes[name] for name in on]) for on in (schema.user, schema.owner)
        )
        times = rows[schema.cutoff] if schema.cutoff else np.full(len(users), np.inf)
        # Events with only a date are stored at the start of their day, which a later hour must not see.
        if clock := self.database.find_date_clock(schema.history):
            times = clock.floor_to_day(times)
        spans = clicks.by_user.find_spans(users, times)
        candidates = self._build_item_features(hashes[schema.item])
        snapshots = self.similarity.select_snapshots(owners, times)
        pairs = EventPairs(spans.positions(schema.length))
        similarities = pairs.pad(self._compute_similarities(candidates, snapshots, pairs))
        ages = pairs.pad(times[pairs.rows] - clicks.times[pairs.events], np.nan)
        popularity = self.similarity.counts[snapshots, candidates.graph_indices]
        matches = [
            _summarize_similarities(similarities, pairs.is_present),
            *_compute_latest_ages(similarities, ages),
            spans.count,
            popularity,
        ]
        request_coordinates = np.full((len(users), 2), np.nan)
        if schema.has_coordinates and schema.request_coordinates:
            request_coordinates = np.column_stack([rows[name] for name in schema.request_coordinates])
        item_coordinates = clicks.catalog.coordinates[find_sorted(clicks.catalog.items, candidates.hashes)]
        if schema.has_coordinates:
            distances = pairs.pad(
                geo.compute_distance(item_coordinates[pairs.rows], clicks.coordinates[pairs.events]), np.nan
            )
            matches += [
                geo.compute_distance(request_coordinates, item_coordinates),
                np.fmin.reduce(distances, axis=1),
            ]
        prepared = {columns.MATCHES: np.column_stack(matches).astype(np.float32)}
        if self.has_sequences:
            context_tokens = self._encode_tokens(hash_context(schema, request_coordinates, times))
            prepared[columns.CANDIDATE] = np.hstack([candidates.tokens, context_tokens])
            prepared[columns.RELATIONS] = self._build_relations(similarities, ages)
            prepared |= self._build_sequences(pairs, request_coordinates, item_coordinates)
        return prepared

    def _build_item_features(self, hashes: Array) -> ItemFeatures:
        catalog = self.clicks.catalog
        tags = catalog.tags[find_sorted(catalog.items, hashes)]
        weights = self.tokens.idf[find_sorted(self.tokens.tags, tags)] * (tags != 0)
        weights /= np.linalg.norm(weights, axis=1, keepdims=True) + np.float32(1e-12)
        tokens = self._encode_tokens(np.column_stack([hashes, resize_tags(tags, self.schema.tag_count)]))
        return ItemFeatures(hashes, tags, weights, find_sorted(self.similarity.items, hashes), tokens)

    def _encode_tokens(self, hashes: Array) -> Array:
        return (find_sorted(self.tokens.known, hashes) + 1).astype(np.int32)

    def _compute_similarities(self, candidates: ItemFeatures, snapshots: Array, pairs: EventPairs) -> Array:
        clicked = self._clicked_items[0]
        rows = pairs.rows
        item_indices = self._clicked_items[1][pairs.events]
        candidate_tags = candidates.tags[rows]
        clicked_tags = clicked.tags[item_indices]
        shared = np.zeros(candidate_tags.shape, np.float32)
        clicked_weights = clicked.weights[item_indices]
        for slot in range(clicked_tags.shape[1]):
            shared += (candidate_tags == clicked_tags[:, slot, None]) * clicked_weights[:, slot, None]
        is_same_item = (candidates.hashes[rows] == clicked.hashes[item_indices]) & (
            clicked.hashes[item_indices] != key_hashing.NO_KEY
        )
        tag_similarities = [np.count_nonzero(shared, axis=1), (shared * candidates.weights[rows]).sum(axis=1)]
        click_similarities = self.similarity.compute_similarities(
            snapshots[rows], candidates.graph_indices[rows], clicked.graph_indices[item_indices]
        )
        return np.column_stack([is_same_item, *tag_similarities, click_similarities])

    def _build_relations(self, similarities: Array, ages: Array) -> Array:
        """Return the similarities with each click's rank, age and, for dates, daily and weekly phase."""
        ages = np.nan_to_num(ages, posinf=0)
        time_features = [
            np.broadcast_to(RECENCY_DECAY ** np.arange(ages.shape[1]), ages.shape),
            np.log1p(ages) / 2,
        ]
        if self.schema.has_dates:
            time_features[1:] = [
                np.log1p(ages / 3600) / 3,
                *(np.cos(2 * np.pi * ages / (days * DAY)) for days in (1, 7)),
            ]
        return np.dstack([similarities, *time_features]).astype(np.float32)

    def _build_sequences(
        self, pairs: EventPairs, request_coordinates: Array, item_coordinates: Array
    ) -> Rows:
        clicked, item_indices, context_tokens = self._clicked_items
        sequences = {
            columns.HISTORY: pairs.pad(
                np.hstack([clicked.tokens[item_indices[pairs.events]], context_tokens[pairs.events]])
            )
        }
        if self.schema.has_coordinates:
            proximities = [
                geo.compute_proximity(origin[pairs.rows], self.clicks.coordinates[pairs.events])
                for origin in (request_coordinates, item_coordinates)
            ]
            sequences[columns.PLACES] = pairs.pad(np.stack(proximities, axis=1).astype(np.float32))
        if self.schema.position:
            sequences[columns.POSITIONS] = pairs.pad(self.clicks.positions[pairs.events], np.nan)
        return sequences

    @override
    def narrowed(self, needed: set[str]) -> Self | None:
        has_sequences = not needed.isdisjoint(columns.ALL)
        return (
            replace(self, has_sequences=has_sequences, saved_files=None)
            if has_sequences or columns.MATCHES in needed
            else None
        )

    @override
    def refreshed(self, table: str, frame: pd.DataFrame) -> Self | None:
        """Return a step that also reads `frame` as rows of `table`. Similarities and tokens stay fixed."""
        join = self.database.joins.get(table)
        if join is None or join.file not in self.database.files:
            return None
        step = replace(self, recent=(self.recent or self._create_recent_rows()).add_rows(table, frame))
        # The indexes of the stored clicks stay valid.
        vars(step).update(vars(self) | vars(step))
        return step

    def _create_recent_rows(self) -> RecentRows[RecentClicks]:
        return RecentRows(self.database, partial(RecentClicks, self.schema))

    @override
    def build_caches(self) -> None:
        _ = self._clicked_items
        refresh.build_check_caches(self.database)

    @override
    def save(self, folder: Path) -> None:
        if self.recent and self.recent.save_increment(self.saved_files, folder):
            return
        state = StateDirectory(folder)
        state.write_json("layout", self.schema)
        state.write_fields(self.similarity)
        state.write_fields(self.tokens)
        state.write_array("has_sequences", self.has_sequences)
        self._merge_recent_rows().database.save(folder / "tables")

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        state = StateDirectory(folder)
        schema = state.read_json("layout", BehaviourSchema)
        database = Database.load(folder / "tables")
        step = cls(
            schema if schema.tag_count else ItemCatalog.from_database(database, schema).update_schema(schema),
            database,
            state.read_fields(ItemSimilarity, memory_map=True),
            state.read_fields(TokenVocabulary, memory_map=True),
            bool(state.read_array("has_sequences")),
            saved_files=SavedFiles.from_directory(folder),
        )
        if not (folder / RECENT_KEY).exists():
            return step
        return replace(step, recent=step._create_recent_rows().load_increment(folder))


class EventPairs:
    """The P pairs of a row and one of its events, as flat arrays, since sequences are mostly padding.

    Args:
        positions: Event indices [N, L], with -1 for padding.
    """

    def __init__(self, positions: Array) -> None:
        self.is_present = positions >= 0
        self.rows = np.nonzero(self.is_present)[0]
        self.events = positions[self.is_present]

    def pad(self, values: Array, fill: float = 0) -> Array:
        """Return `values` [P, ...] as [N, L, ...], with `fill` in the padding."""
        padded = np.full((*self.is_present.shape, *values.shape[1:]), fill, values.dtype)
        padded[self.is_present] = values
        return padded


def hash_context(schema: BehaviourSchema, coordinates: Array, times: Array) -> Array:
    """Return hashes [N, K] of `PRESENCE_TOKEN`, the geohash cells, the hour and the weekday.

    Args:
        schema: Determines whether coordinates and dates are used.
        coordinates: Latitudes and longitudes [N, 2] in degrees.
        times: Seconds since 1970 [N].
    """
    parts = [np.zeros(len(times))]
    parts += (
        [geo.compute_geohash(coordinates, precision) for precision in geo.PRECISIONS]
        if schema.has_coordinates
        else []
    )
    parts += geo.compute_hour_and_weekday(times) if schema.has_dates else []
    numbers = np.column_stack(parts)
    codes = np.where(np.isfinite(numbers), np.abs(numbers) * len(parts) + np.arange(len(parts)) + 1, 0)
    return np.minimum(codes, 2.0**62).astype(np.uint64)


def _summarize_similarities(similarities: Array, is_present: Array) -> Array:
    """[N, SIMILARITIES * SUMMARIES], missing where there is no click."""
    present = is_present[..., None]
    recent = present * RECENCY_DECAY ** np.arange(similarities.shape[1])[:, None]
    known = np.where(present, similarities, np.nan)
    with np.errstate(invalid="ignore"):
        means = [(similarities * weights).sum(axis=1) / weights.sum(axis=1) for weights in (present, recent)]
    ends = [known[:, 0], known[:, min(1, similarities.shape[1] - 1)], np.fmax.reduce(known, axis=1)]
    return np.stack([*ends, *means], axis=2).reshape(len(similarities), len(SIMILARITIES) * len(SUMMARIES))


def _compute_latest_ages(similarities: Array, ages: Array) -> list[Array]:
    """Return the ages [N] of the last click, the last on the same item, and the last with a shared tag."""
    latest = [
        np.fmin.reduce(np.where(similarities[..., index] > 0, ages, np.nan), axis=1) for index in (0, 1)
    ]
    return [ages[:, 0], *latest]
