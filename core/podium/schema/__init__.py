"""Column types: inferred from the training rows, then applied to all other rows."""

from podium.schema.conversion import ColumnType, Role, read_finite_numbers, read_numbers, to_rows
from podium.schema.frames import (
    align_rows_by_id,
    describe_source,
    drop_saved_index,
    find_column,
    require_columns,
)
from podium.schema.inference import infer_types

__all__ = [
    "ColumnType",
    "Role",
    "align_rows_by_id",
    "describe_source",
    "drop_saved_index",
    "find_column",
    "infer_types",
    "read_finite_numbers",
    "read_numbers",
    "require_columns",
    "to_rows",
]
