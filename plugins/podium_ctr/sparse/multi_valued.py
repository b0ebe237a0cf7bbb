"""Multi-valued columns, whose cells hold tokens with optional values: "sport news:0.5"."""

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Self, override

import numpy as np
import pandas as pd

from podium.arrays import Array, Rows
from podium.examples import Examples
from podium.manifest import Input
from podium.schema import Role
from podium.state import StateDirectory, stored_as
from podium.steps import Step
from podium_ctr.sparse import libffm
from podium_ctr.sparse.hashed_rows import FIELD_SIZE, HashedRows
from podium_ctr.task import CtrTask

PREFIX = "tokens."
KEYS = PREFIX + "keys"
VALUES = PREFIX + "values"
MAX_TOKENS_PER_CELL = 64
"""Further tokens of a cell are ignored."""

_TOKEN_WITH_VALUE = re.compile(r"(.+):([-+]?(?:\d{1,15}\.?\d*|\.\d+)(?:[eE]-\d+)?)", re.ASCII)


@dataclass(frozen=True)
class TokenStep(Step):
    """Prepares sparse rows for factorisation machines, and a summary of each field for other models.

    Attributes:
        columns: The multi-valued columns.
        is_libffm: Whether the single column holds every field, as in a libffm file.
        summary_fields: The index and name of each field to summarise.
    """

    name = "tokens"
    columns: Annotated[Sequence[str], stored_as("columns")]
    is_libffm: Annotated[bool, stored_as("is_libffm")]
    summary_fields: Annotated[Sequence[tuple[int, str]], stored_as("summarised")] = ()

    @property
    @override
    def reads(self) -> set[str]:
        return set(self.columns)

    @override
    def prepare(self, rows: Rows) -> Rows:
        entries = self.hash_tokens(rows)
        return rows | {KEYS: entries.keys, VALUES: entries.values} | self.summarize_fields(entries)

    def hash_tokens(self, rows: Rows) -> HashedRows:
        """Return the sparse rows of the multi-valued columns in `rows`."""
        if self.is_libffm:
            return libffm.parse_lines(libffm.validate_lines(rows[self.columns[0]]))
        parts = [_hash_cells(rows[name], field) for field, name in enumerate(self.columns)]
        return HashedRows(
            np.hstack([part.keys for part in parts]), np.hstack([part.values for part in parts])
        )

    def summarize_fields(self, entries: HashedRows) -> Rows:
        """Return the first key [N] and the total value [N] of each summarised field of `entries`."""
        columns = {}
        fields = np.where(entries.values != 0, entries.keys // FIELD_SIZE, -1)
        for field, name in self.summary_fields:
            is_in_field = fields == field
            first = entries.keys[np.arange(len(fields)), is_in_field.argmax(axis=1)]
            columns[f"{PREFIX}first({name})"] = np.where(
                is_in_field.any(axis=1), first.astype(str), ""
            ).astype(object)
            # Unlike sum, cumsum adds in an order that is independent of the batch's padding.
            totals = np.cumsum(entries.values * is_in_field, axis=1, dtype=np.float64)
            columns[f"{PREFIX}total({name})"] = totals[:, -1].copy()
        return columns

    @override
    def narrowed(self, needed: set[str]) -> Self | None:
        return self if any(name.startswith(PREFIX) for name in needed) else None

    @override
    def save(self, folder: Path) -> None:
        StateDirectory(folder).write_json("tokens", self)

    @classmethod
    @override
    def load(cls, folder: Path, version: int) -> Self:
        return StateDirectory(folder).read_json("tokens", cls)


def _hash_cells(cells: Array, field: int) -> HashedRows:
    codes, distinct = pd.factorize(cells)
    triples = []
    for row, cell in enumerate(distinct):
        for token in cell.split()[:MAX_TOKENS_PER_CELL]:
            token, value = match.groups() if (match := _TOKEN_WITH_VALUE.fullmatch(token)) else (token, 1)
            triples.append((row, zlib.crc32(token.encode()), float(value)))
    rows, hashes, values = np.array(triples, np.float64).reshape(-1, 3).T
    entries = HashedRows.from_coordinates(
        len(distinct), rows.astype(int), np.array(field), hashes.astype(np.int64), values
    )
    return HashedRows(entries.keys[codes], entries.values[codes])


def add_token_step(examples: Examples, task: CtrTask) -> Examples:
    """Return `examples` with the `multi_valued` columns of `task` replaced by a `TokenStep`'s outputs."""
    names = [name for name in task.multi_valued if name in examples.roles]
    if not names:
        return examples
    step = TokenStep(names, task.format == "libffm")
    entries = step.hash_tokens(examples.columns)
    fields = np.unique(entries.keys[entries.values != 0] // FIELD_SIZE).tolist()
    step = replace(
        step,
        summary_fields=[(field, f"field {field}" if step.is_libffm else names[field]) for field in fields],
    )
    summaries = step.summarize_fields(entries)
    roles: dict[str, Role] = {name: role for name, role in examples.roles.items() if name not in names}
    for name, values in summaries.items():
        if (values != values[0]).any():
            roles[name] = "category" if values.dtype == object else "number"
    other_inputs = [column for column in examples.inputs if column.name not in names]
    return replace(
        examples,
        columns=examples.columns | {KEYS: entries.keys, VALUES: entries.values} | summaries,
        roles=roles,
        inputs=[*other_inputs, *(Input(name=name, role="category") for name in names)],
        steps=[*examples.steps, step],
    )
