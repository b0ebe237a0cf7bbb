"""Item content from side tables: tags, vectors, and the graph of the most similar items."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types
from scipy import sparse

from podium.arrays import Array, Rows
from podium.errors import InputError
from podium.parsing import to_text
from podium.reading import read_table
from podium.schema import find_column, infer_types, require_columns
from podium.task import SideTable
from podium_recommend.sparse.csr import CsrMatrix, multiply_top_k, select_top_k
from podium_recommend.task import RecommendTask

NEIGHBOR_COUNT = 50
MAX_ITEMS_PER_TAG = 2000
"""Neighbors are searched among this many of a tag's items: those with its highest TF-IDF weight."""
MAX_EXACT_ITEMS = 8000
ITEMS_PER_CLUSTER = 1500
MIN_NUMBERED_COLUMNS = 8
MAX_GROUP_COLUMNS = 4
MIN_GROUP_SIZE = 3
"""A column groups the items if each of its values has at least this many items on average."""
_TOKEN = r"[^\s,;|]+"
_NUMBER = r"[-+]?\d*\.?\d+(?:[eE][-+]?\d+)?"
_DECIMAL = r"[-+]?\d*\.\d*[1-9]"
_VECTOR = rf"\[?\s*(?=.*\.\d){_NUMBER}(?:[,\s]+{_NUMBER}){{2,}}\s*\]?"


@dataclass
class ItemContent:
    """The content of the item tables. Each series and frame is indexed by item id.

    Attributes:
        tags: For each column of words or categories, one "column=value" entry per tag.
        vectors: The embedding columns, by name.
        groups: The columns whose values group the items, such as a category or a brand, by name.
        tables: The task's side tables, without the columns that are only usable as content.
    """

    tags: list[pd.Series] = field(default_factory=list)
    vectors: dict[str, pd.DataFrame] = field(default_factory=dict)
    groups: dict[str, pd.Series] = field(default_factory=dict)
    tables: dict[str, SideTable] = field(default_factory=dict)

    @classmethod
    def read(cls, task: RecommendTask) -> ItemContent:
        """Return the content of the undated tables of `task` that are joined on the item alone.

        Raises:
            InputError: A vector column has a cell that is no vector of the same length.
        """
        content = cls(tables=dict(task.tables))
        for name, table in task.tables.items():
            if table.on == [task.item] and not table.time and not table.parent:
                frame = require_columns(read_table(table.path), [task.item])
                frame = frame.set_axis(to_text(frame[task.item]))
                content._remove_columns(name, frame, content._extract_content(frame, name, task))
        return content

    def remove_group_columns(self) -> None:
        """Remove the columns of `groups` from `tables`, unless a join needs them."""
        keys = {key for table in self.tables.values() for key in table.on}
        for name, table in list(self.tables.items()):
            if isinstance(frame := table.path, pd.DataFrame):
                columns = [column for column in frame if f"{name}.{column}" in self.groups]
                if columns := [column for column in columns if column not in keys]:
                    self._remove_columns(name, frame, columns)

    def _remove_columns(self, table: str, frame: pd.DataFrame, columns: list[str]) -> None:
        """Store `frame` without `columns` as `table`, or delete the table if only its key remains."""
        rest = frame.drop(columns=columns).reset_index(drop=True)
        self.tables[table] = self.tables[table].model_copy(update={"path": rest})
        if rest.shape[1] == 1 and all(other.parent != table for other in self.tables.values()):
            del self.tables[table]

    def _extract_content(self, frame: pd.DataFrame, table: str, task: RecommendTask) -> list[str]:
        """Store the content of a table, and return the columns that have no other use."""
        ignored = {find_column(frame, name.removeprefix(f"{table}.")) for name in task.ignore}
        names = [name for name in frame if name not in {task.item, *ignored}]
        consumed = []
        for stem, columns in _find_numbered_columns(frame[names]).items():
            self.vectors[f"{table}.{stem}"] = frame[columns].apply(pd.to_numeric, errors="coerce")
            consumed += columns
        for name in (name for name in names if name not in consumed):
            cells = _convert_to_text(frame[name].dropna())
            if len(cells) and cells.head(20).str.fullmatch(_VECTOR).all():
                self.vectors[f"{table}.{name}"] = _parse_vectors(cells, frame.attrs["source"], name)
                consumed.append(name)
                continue
            is_quantity = cells.head(1000).str.fullmatch(_DECIMAL).mean() > 0.1
            if 1 < cells.nunique() <= len(cells) / MIN_GROUP_SIZE and not is_quantity:
                self.groups[f"{table}.{name}"] = cells[~cells.index.duplicated(keep="last")]
            if name not in task.categorical and cells.head(1000).str.count(_TOKEN).mean() > 1.5:
                if _infer_role(cells, name, task) != "time":
                    self.tags.append(
                        cells.str.lower().str.findall(_TOKEN).explode().dropna().radd(f"{name}=")
                    )
                    consumed.append(name)
            elif _infer_role(cells, name, task) == "category":
                self.tags.append(cells.radd(f"{name}="))
        return consumed

    @property
    def items(self) -> Array:
        """The distinct ids of the items that have content."""
        parts = [part.index.to_numpy(object) for part in (*self.tags, *self.vectors.values())]
        items = pd.unique(np.concatenate([np.empty(0, object), *parts]))
        return items[items != ""]

    def encode_groups(self, items: Array) -> Rows:
        """Return [I] group codes, or -1, of the item ids `items` for the columns with the most groups."""
        names = sorted(self.groups, key=lambda name: -self.groups[name].nunique())[:MAX_GROUP_COLUMNS]
        return {name: pd.factorize(self.groups[name].reindex(items))[0] for name in names}

    def build_matrices(self, items: Array) -> tuple[dict[str, CsrMatrix], CsrMatrix | None]:
        """Build the content matrices.

        Args:
            items: [I] item ids, in the order of their numbers.

        Returns:
            The [I, D] unit vectors of each kind of content, and the [I, I] nearest-neighbor graph by mean
            cosine, which is None without content.
        """
        unit_vectors = {}
        graphs = []
        item_count = len(items)
        if self.tags:
            weighted = _compute_tf_idf(pd.concat(self.tags), pd.Index(items))
            unit_vectors["tags"] = CsrMatrix.from_scipy(weighted)
            items_by_tag = select_top_k(
                CsrMatrix.from_scipy(weighted.T), item_count, min(item_count, MAX_ITEMS_PER_TAG)
            )
            graphs.append(
                multiply_top_k(
                    unit_vectors["tags"],
                    items_by_tag,
                    item_count,
                    NEIGHBOR_COUNT,
                    excluded=CsrMatrix.identity(item_count),
                )
            )
        for name, frame in self.vectors.items():
            values = frame[~frame.index.duplicated(keep="last")].reindex(items).to_numpy(np.float32)
            values = np.nan_to_num(values, posinf=0, neginf=0)
            values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-30
            unit_vectors[name] = CsrMatrix.from_scipy(sparse.csr_array(values))
            graphs.append(find_nearest_neighbors(values))
        if not graphs:
            return {}, None
        mean = sum(graph.to_scipy(item_count) for graph in graphs) / len(graphs)
        return unit_vectors, select_top_k(CsrMatrix.from_scipy(mean), item_count, NEIGHBOR_COUNT)


def find_nearest_neighbors(unit_vectors: Array) -> CsrMatrix:
    """Return the [I, I] graph of the highest cosines among `unit_vectors`, [I, D].

    The search is exact up to `MAX_EXACT_ITEMS`, and within k-means clusters above that.
    """
    present = np.flatnonzero(unit_vectors.any(axis=1))
    columns = np.zeros((len(unit_vectors), NEIGHBOR_COUNT), int)
    values = np.zeros((len(unit_vectors), NEIGHBOR_COUNT), np.float32)
    clusters = np.zeros(len(present), int)
    if len(present) > MAX_EXACT_ITEMS:
        from sklearn.cluster import MiniBatchKMeans

        k_means = MiniBatchKMeans(len(present) // ITEMS_PER_CLUSTER, n_init=1, max_iter=3, random_state=0)
        clusters = k_means.fit_predict(unit_vectors[present])
    for cluster in np.unique(clusters):
        members = present[clusters == cluster]
        max_count = min(NEIGHBOR_COUNT, len(members))
        others = unit_vectors[members].T
        for block in np.array_split(np.arange(len(members)), -(-len(members) // 512)):
            cosines = unit_vectors[members[block]] @ others
            cosines[np.arange(len(block)), block] = 0
            best = np.argpartition(-cosines, max_count - 1, axis=1)[:, :max_count]
            columns[members[block], :max_count] = members[best]
            values[members[block], :max_count] = np.take_along_axis(cosines, best, axis=1)
    return CsrMatrix.from_padded(columns, values)


def _convert_to_text(column: pd.Series) -> pd.Series:
    """Return the non-empty cells as strings, with a list joined by spaces."""
    if len(column) and types.is_list_like(column.iloc[0]):
        column = column.map(lambda cell: " ".join(map(str, cell)))
    text = column.astype("str")
    return text[text != ""]


def _infer_role(cells: pd.Series, name: str, task: RecommendTask) -> str:
    frame = cells.head(1000).to_frame(name)
    return infer_types(frame, categories=task.categorical, date_formats=task.date_formats)[0].role


def _find_numbered_columns(frame: pd.DataFrame) -> dict[str, list[str]]:
    """Return numeric columns such as text_0 to text_127, grouped by their stem."""
    columns_by_stem: dict[str, list[str]] = {}
    for name in frame:
        if (name_match := re.fullmatch(r"(.*?)[_ .]?\d+", name)) and (
            frame[name].dropna().head(20).astype("str").str.fullmatch(_NUMBER).all()
        ):
            columns_by_stem.setdefault(name_match[1], []).append(name)
    return {stem: names for stem, names in columns_by_stem.items() if len(names) >= MIN_NUMBERED_COLUMNS}


def _parse_vectors(cells: pd.Series, source: str, name: str) -> pd.DataFrame:
    rows: list[Array] = []
    for item, cell in cells.items():
        try:
            rows.append(np.array(cell.strip("[] ").replace(",", " ").split(), np.float32))
            rows[-1].reshape(rows[0].shape)
        except ValueError as error:
            raise InputError(
                f"{source}, column {name!r}: item {item!r} has {cell[:60]!r}, which is not a vector of "
                f"{len(rows[0])} numbers like the first. Correct it, or leave it empty."
            ) from error
    return pd.DataFrame(np.array(rows), index=cells.index)


def _compute_tf_idf(tags: pd.Series, items: pd.Index) -> Any:
    from sklearn.feature_extraction.text import TfidfTransformer

    rows = items.get_indexer(tags.index)
    columns, names = pd.factorize(tags[rows >= 0])
    shape = (len(items), max(len(names), 1))
    counts = sparse.coo_array((np.ones(len(columns)), (rows[rows >= 0], columns)), shape)
    return TfidfTransformer(sublinear_tf=True).fit_transform(counts.tocsr())
