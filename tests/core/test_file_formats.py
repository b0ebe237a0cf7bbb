"""Every supported file format and dialect gives the rows that were saved, and round-trips as output."""

import gzip
import zipfile

import numpy as np
import pandas as pd
import pytest

from podium import InputError, Task
from podium.reading import count_values, read_batches, read_table, write_batches, write_table
from podium.schema import ColumnType, infer_types, to_rows

FRAME = pd.DataFrame(
    {"code": ["007", "012", "=1+1"], "key": [2**60 + 1, 2, 3], "value": [0.1234567890123456, np.nan, 3.0]}
)
TYPES = [
    ColumnType(name=name, role=role)
    for name, role in [("code", "category"), ("key", "category"), ("value", "number")]
]


def write_text(directory, text, name="table.csv"):
    path = directory / name
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "suffix", ["csv", "TSV", "csv.GZ", "csv.zip", "zip", "parquet", "feather", "json", "jsonl", "xlsx"]
)
def test_written_table_reads_back(tmp_path, suffix):
    path = tmp_path / "run=1" / f"table.{suffix}"
    write_batches([FRAME[:2], FRAME[2:]], path)
    for frame in (read_table(path), pd.concat(read_batches(path, 2))):
        assert list(frame) == list(FRAME)
        np.testing.assert_equal(to_rows(frame, TYPES), to_rows(FRAME, TYPES))


def test_upper_case_tsv_has_tabs(tmp_path):
    write_table(FRAME, tmp_path / "table.TSV")
    assert (tmp_path / "table.TSV").read_text().startswith("code\tkey\tvalue")


def test_unknown_output_format_is_refused_before_any_row_is_computed(tmp_path):
    with pytest.raises(InputError, match=r"cannot write \.xls files"):
        write_batches(map(pytest.fail, ["computed"]), tmp_path / "table.xls")


def test_parquet_directory_includes_partition_columns(tmp_path):
    path = tmp_path / "run=1" / "table"
    path.parent.mkdir()
    pd.DataFrame({"x": [1, 2, 3], "shop": ["a", "a", "b"]}).to_parquet(path, partition_cols=["shop"])
    assert read_table(path).to_dict("list") == {"x": [1, 2, 3], "shop": ["a", "a", "b"]}
    assert count_values(path) == 6


def test_parquet_index_is_no_feature_unless_named(tmp_path):
    path = tmp_path / "table.parquet"
    pd.DataFrame({"x": [1.0, 2, 4]}, index=[5, 1, 9]).to_parquet(path)
    assert [column.name for column in infer_types(read_table(path)) if column.role != "id"] == ["x"]
    pd.DataFrame({"x": [1.0, 2, 4]}, index=pd.RangeIndex(10, 13, name="id")).to_parquet(path)
    assert pd.concat(read_batches(path, 2))["id"].tolist() == [10, 11, 12]


@pytest.mark.parametrize("separator", ";\t")
@pytest.mark.parametrize("header", [["a", "b"], ["width, m", "mass, kg"]])
def test_separator_is_detected_with_commas_in_every_column(tmp_path, separator, header):
    rows = [header, ["1,5", "2,5"], ["3,5", "4,5"]]
    frame = read_table(write_text(tmp_path, "".join(separator.join(row) + "\n" for row in rows)))
    assert [list(frame), *frame.to_numpy().tolist()] == rows


@pytest.mark.parametrize("separator", ",\t")
@pytest.mark.parametrize("cells", [['"Good" film', "x"], ['"Good film', "x"], ['"Good film', 'a 12"']])
def test_unbalanced_quotes_lose_no_row(tmp_path, separator, cells):
    notes = ["plain"] * 3000 + [cells[0], "between", cells[1], "last"]
    text = f"n{separator}note\n" + "".join(f"{n}{separator}{note}\n" for n, note in enumerate(notes))
    assert read_table(write_text(tmp_path, text))["note"].tolist() == notes


def test_large_cell_and_mixed_line_ends_are_read(tmp_path):
    frame = read_table(write_text(tmp_path, f"a,b\r\n1,{'x' * 3_000_000}\n2,y\r3,z\r\n"))
    assert frame["b"].str.len().tolist() == [3_000_000, 1, 1]


def test_long_row_far_from_the_header_is_refused(tmp_path):
    with pytest.raises(InputError, match="3,4,5,6 has more cells than the header"):
        read_table(write_text(tmp_path, "a,b\n" + "1,2\n" * 500 + "3,4,5,6\n"))


@pytest.mark.parametrize("text", ["a,b\n1,2\n,\n\n3,4\n,\n", 'a\n1\n""\n3\n'])
def test_empty_row_keeps_its_position_on_request(tmp_path, text):
    path = write_text(tmp_path, text)
    assert read_table(path)["a"].tolist() == ["1", "3"]
    assert read_table(path, keep_empty_rows=True)["a"].fillna("").tolist() == ["1", "", "3"]


def test_batch_index_continues(tmp_path):
    path = write_text(tmp_path, "a,b\n" + "1,2\n,\n" * 3000 + "3,4\n")
    assert pd.concat(read_batches(path, 2048, keep_empty_rows=True)).index.tolist() == list(range(6001))


@pytest.mark.slow
def test_archive_with_extreme_compression_is_refused(tmp_path):
    content = b"0" * (65 << 20)
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(content, 6))
    with zipfile.ZipFile(tmp_path / "table.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("table.csv", content)
    for name in ("table.zip", "table.csv.gz"):
        with pytest.raises(InputError, match="expands to over 64 MiB"):
            read_table(tmp_path / name)


def test_archive_of_several_files_names_them(tmp_path):
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        for name in ("train.csv", "test.csv"):
            archive.writestr(name, "a\n1\n")
    with pytest.raises(InputError, match=r"holds \['train.csv', 'test.csv'\]"):
        read_table(tmp_path / "all.zip")


@pytest.mark.parametrize("suffix", ["zip", "csv.gz", "parquet", "feather", "jsonl", "xlsx"])
def test_corrupt_file_is_an_input_error(tmp_path, suffix):
    with pytest.raises(InputError, match=f"table.{suffix} cannot be read"):
        read_table(write_text(tmp_path, "a,b\n1,2\n", f"table.{suffix}"))


def test_integer_column_names_become_strings():
    task = Task(train=pd.DataFrame(np.eye(4)), target=3, id=0, ignore=[1])
    assert (task.target, task.id, task.ignore) == (["3"], "0", ["1"])


def test_row_of_units_is_refused_but_a_first_row_of_markers_is_not(tmp_path):
    rows = "".join(f"{n},{n}.5\n" for n in range(30))
    with pytest.raises(InputError, match=r"\['cm', 'kg'\] above columns of numbers"):
        read_table(write_text(tmp_path, "height,mass\ncm,kg\n" + rows))
    assert len(read_table(write_text(tmp_path, "height,mass\nn.d.,n.d.\n" + rows))) == 31


def test_row_of_units_above_one_number_column_is_refused(tmp_path):
    rows = "".join(f"2024-01-{day:02},north,{day}\n" for day in range(1, 30))
    with pytest.raises(InputError, match=r"\['kg'\] above columns of numbers"):
        read_table(write_text(tmp_path, "day,shop,sold\n,,kg\n" + rows))


@pytest.mark.parametrize(
    "columns",
    [
        {"text": ["fine; thanks", "a|b", "one, two", "ok", "good", "bad"]},
        {"text": ["one, two", "three, four, five", "six, seven", "ok"]},
        {"id": ["1", "2"], "tags": ["a|b|c|d", "e|f|g|h"]},
        {"id": ["1", "2"], "text": ["'tis; so", "the dogs'"]},
        {"path": ["C:\\data\\", "a,b\\"], "json": ['{"a": "x\\"y"}', 'say "hi"\nthen go']},
    ],
)
def test_punctuation_in_cells_does_not_change_dialect(tmp_path, columns):
    pd.DataFrame(columns).to_csv(tmp_path / "table.csv", index=False)
    assert read_table(tmp_path / "table.csv").to_dict("list") == columns


def test_cover_sheet_is_skipped(tmp_path):
    with pd.ExcelWriter(tmp_path / "table.xlsx", engine="xlsxwriter") as writer:
        pd.DataFrame({"Notes": ["Exported by hand"]}).to_excel(writer, sheet_name="Notes", index=False)
        pd.DataFrame({"a": [1], "b": ["x"]}).to_excel(writer, sheet_name="Data", index=False)
    assert read_table(tmp_path / "table.xlsx").to_dict("list") == {"a": ["1"], "b": ["x"]}


@pytest.mark.parametrize("row", ['2,"Good film', '2,"Good" film', '"Good film,2'])
def test_stray_quote_among_quoted_cells_is_refused(tmp_path, row):
    with pytest.raises(InputError, match="quote"):
        read_table(write_text(tmp_path, f'n,note\n1,"a, b"\n{row}\n3,c\n'))


def test_backslash_escaped_quotes_are_unescaped(tmp_path):
    frame = read_table(write_text(tmp_path, 'n,note\n1,"say \\"hi\\", ok"\n2,"c"\n'))
    assert frame["note"].tolist() == ['say "hi", ok', "c"]


def test_nul_character_in_a_cell_keeps_every_row(tmp_path):
    (tmp_path / "rows.csv").write_text('city,note\nE\0ly,"a, b"\nRye,c\n')
    assert read_table(tmp_path / "rows.csv").to_dict("list") == {
        "city": ["E\0ly", "Rye"],
        "note": ["a, b", "c"],
    }
