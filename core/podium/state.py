"""Reads and writes the state of a step: JSON, `.npy` and Parquet files under explicit keys.

Stored keys are part of the bundle format. Each stored field names its key with `stored_as`, so that renaming
an attribute cannot change the format.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_type_hints

import numpy as np
import pandas as pd
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from pydantic.fields import FieldInfo

from podium.arrays import Array, Rows


def stored_as(key: str) -> FieldInfo:
    """Return the annotation that stores a field under `key`, as in `Annotated[int, stored_as("count")]`."""
    return Field(alias=key)


class StoredModel(BaseModel):
    """A pydantic model that code builds by attribute name, and that is stored by its `stored_as` keys."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


@dataclass(frozen=True)
class StateDirectory:
    """A directory of step state. A key is a file name without its suffix.

    Attributes:
        path: The directory. The first write creates it.
    """

    path: Path

    def __truediv__(self, key: str) -> StateDirectory:
        return StateDirectory(self.path / key)

    def write_json(self, key: str, value: object, value_type: Any = None) -> None:
        """Write `KEY.json`.

        Args:
            key: The file name without its suffix.
            value: A dataclass, a pydantic model or a plain value, with no arrays.
            value_type: The type of `value`, where its class does not give it, such as `list[Window]`.
        """
        adapter = _get_adapter(value_type or type(value))
        text = json.dumps(adapter.dump_python(value, mode="json", by_alias=True), separators=(",", ":"))
        self._create_path(f"{key}.json").write_text(text, encoding="utf-8")

    def read_json[T](self, key: str, value_type: type[T]) -> T:
        """Return the contents of `KEY.json`, validated as `value_type`."""
        return _get_adapter(value_type).validate_json((self.path / f"{key}.json").read_bytes())

    def write_array(self, key: str, array: Array | float) -> None:
        """Write a numeric array, or a scalar as an array with no axes, to `KEY.npy`."""
        np.save(self._create_path(f"{key}.npy"), array, allow_pickle=False)

    def read_array(self, key: str, *, memory_map: bool = False, is_writable: bool = False) -> Array:
        """Return the array in `KEY.npy`.

        Args:
            key: The file name without its suffix.
            memory_map: Whether to return a view of the file, which is read-only by default.
            is_writable: Whether such a view is copy-on-write. numba compiles read-only arrays separately.
        """
        mode: Literal["c", "r"] = "c" if is_writable else "r"
        return np.asarray(np.load(self.path / f"{key}.npy", mmap_mode=mode if memory_map else None))

    def write_table(self, key: str, columns: Rows) -> None:
        """Write columns of shape [N], which may hold strings, to `KEY.parquet`."""
        pd.DataFrame(columns, copy=False).to_parquet(self._create_path(f"{key}.parquet"), index=False)

    def read_table(self, key: str) -> Rows:
        """Return the columns in `KEY.parquet`, each of shape [N]."""
        frame = pd.read_parquet(self.path / f"{key}.parquet")
        return {name: column.to_numpy() for name, column in frame.items()}

    def write_fields(self, instance: Any) -> None:
        """Write a dataclass: each array field to `KEY.npy`, and the other fields to `state.json`.

        Args:
            instance: A dataclass. Only its fields that are annotated with `stored_as` are written.
        """
        plain_values = {}
        for name, key in _get_stored_keys(type(instance)).items():
            if isinstance(value := getattr(instance, name), np.ndarray):
                self.write_array(key, value)
            else:
                plain_values[key] = value
        if plain_values:
            self.write_json("state", plain_values)

    def read_fields[T](self, dataclass_type: type[T], *, memory_map: bool = False, **others: Any) -> T:
        """Return the dataclass that `write_fields` wrote.

        Args:
            dataclass_type: Its class. A field whose key is not stored takes its default.
            memory_map: Whether to map the arrays instead of reading them.
            **others: Values by attribute name, for fields that are not stored in this directory.
        """
        plain_values = self.read_json("state", dict) if (self.path / "state.json").exists() else {}
        for name, key in _get_stored_keys(dataclass_type).items():
            if key in plain_values:
                others[name] = plain_values[key]
            elif (self.path / f"{key}.npy").exists():
                others[name] = self.read_array(key, memory_map=memory_map)
        return dataclass_type(**others)

    def _create_path(self, filename: str) -> Path:
        self.path.mkdir(parents=True, exist_ok=True)
        return self.path / filename


_get_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)


def _get_stored_keys(dataclass_type: Any) -> dict[str, str]:
    hints = get_type_hints(dataclass_type, include_extras=True)
    return {
        field.name: annotation.alias
        for field in fields(dataclass_type)
        for annotation in getattr(hints[field.name], "__metadata__", ())
        if isinstance(annotation, FieldInfo) and annotation.alias
    }
