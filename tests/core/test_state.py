"""Step state is stored under explicit keys."""

import json
import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from podium.arrays import Array
from podium.state import StateDirectory, StoredModel, stored_as


@dataclass
class Index:
    row_offsets: Annotated[Array, stored_as("offsets")]
    max_gap: Annotated[float, stored_as("gap")]
    version: Annotated[int, stored_as("version")] = 1


@dataclass
class Window:
    length_seconds: Annotated[float, stored_as("length")]


class Config(StoredModel):
    history_windows: Annotated[list[Window], stored_as("windows")]


def test_fields_are_stored_by_key_and_not_by_attribute_name(tmp_path):
    StateDirectory(tmp_path).write_fields(Index(np.arange(3), 2.5))
    assert {path.name for path in tmp_path.iterdir()} == {"offsets.npy", "state.json"}
    (tmp_path / "state.json").write_text('{"gap": 4.0}')
    index = StateDirectory(tmp_path).read_fields(Index, memory_map=True)
    assert (index.row_offsets.tolist(), index.max_gap, index.version) == ([0, 1, 2], 4.0, 1)


def test_nested_json_is_stored_by_key_and_keeps_infinity(tmp_path):
    state, config = StateDirectory(tmp_path) / "part", Config(history_windows=[Window(math.inf)])
    state.write_json("config", config)
    assert json.loads((tmp_path / "part" / "config.json").read_text()) == {"windows": [{"length": math.inf}]}
    assert state.read_json("config", Config) == config


def test_table_keeps_text_and_numbers(tmp_path):
    StateDirectory(tmp_path).write_table(
        "nodes", {"id": np.array(["007", ""], object), "degree": np.arange(2)}
    )
    table = StateDirectory(tmp_path).read_table("nodes")
    assert (table["id"].dtype, table["id"].tolist(), table["degree"].tolist()) == (
        object,
        ["007", ""],
        [0, 1],
    )
