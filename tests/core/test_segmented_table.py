"""A segmented table keeps its rows across saves, and rewrites few of them."""

import pickle
import shutil

import numpy as np
import pytest

from podium import InputError, segmented_table
from podium.arrays import concatenate_rows
from podium.segmented_table import SegmentedTable
from podium.state import StateDirectory


@pytest.fixture(autouse=True)
def map_every_file(monkeypatch):
    monkeypatch.setattr(segmented_table, "MIN_MAPPED_BYTES", 0)


def generate_rows(seed, row_count):
    rng = np.random.default_rng(seed)
    return {"value": rng.normal(size=row_count), "label": rng.choice(["", "a"], row_count).astype(object)}


def save_and_load(rows, directory):
    SegmentedTable.from_rows(rows).save(StateDirectory(directory), "table")
    return SegmentedTable.load(StateDirectory(directory), "table")


def test_saves_link_the_large_segments_and_merge_the_small_ones(tmp_path):
    expected = generate_rows(0, 100)
    table = save_and_load(expected, tmp_path / "0")
    segment_counts = []
    for number in range(1, 14):
        rows = generate_rows(number, 4)
        expected = concatenate_rows([expected, rows])
        table = save_and_load(table.add_rows(rows), tmp_path / str(number))
        np.testing.assert_equal(dict(table), expected)
        is_linked = (tmp_path / str(number) / "table.parquet").samefile(tmp_path / "0/table.parquet")
        assert is_linked == (4 * number <= 50)
        segment_counts.append(len(list((tmp_path / str(number)).iterdir())))
    assert (max(segment_counts), segment_counts[-1]) == (4, 1)
    np.testing.assert_equal(pickle.loads(pickle.dumps(table)), expected)


@pytest.mark.parametrize("is_replaced", [False, True])
def test_table_keeps_its_rows_after_its_file_is_deleted_or_replaced(tmp_path, is_replaced):
    expected = generate_rows(0, 100)
    table = save_and_load(expected, tmp_path / "model")
    shutil.rmtree(tmp_path / "model")
    if is_replaced:
        save_and_load(generate_rows(1, 100), tmp_path / "model")
    np.testing.assert_equal(dict(save_and_load(table, tmp_path / "copy")), expected)
    np.testing.assert_equal(dict(table), expected)


def test_damaged_page_raises_input_error(tmp_path):
    StateDirectory(tmp_path).write_table("table", generate_rows(0, 100))
    with (tmp_path / "table.parquet").open("r+b") as file:
        file.write(b"\xff" * 64)
    with pytest.raises(InputError, match=r"table\.parquet is damaged"):
        SegmentedTable.load(StateDirectory(tmp_path), "table")["value"]
