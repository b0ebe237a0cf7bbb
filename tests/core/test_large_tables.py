"""The fast paths for long and wide tables give the results of the general ones."""

import numpy as np
import pandas as pd
import pytest

from podium.engine.ensemble.methods import Blend
from podium.expressions import Column, Expr
from podium.reading import cache_table, read_table, write_table
from podium.schema import infer_types, to_rows


@pytest.mark.parametrize(
    ("cells", "role"),
    [(["1.5", "NA", "-2e3"], "number"), (["007", "12", "250.5"], "category"), (["1", "1", "1"], "constant")],
)
def test_text_and_object_columns_are_read_alike(cells, role):
    frames = [pd.DataFrame({"x": pd.Series(cells, dtype=dtype)}) for dtype in ("str", object)]
    types = [infer_types(frame) for frame in frames]
    assert types[0] == types[1] and types[0][0].role == role
    np.testing.assert_array_equal(*(to_rows(frame, types[0])["x"] for frame in frames))


@pytest.mark.parametrize(("template", "role"), [("key{}", "id"), ("{} kg", "number"), ("${}", "number")])
def test_type_of_many_distinct_values_is_inferred(template, role):
    frame = pd.DataFrame({"x": [template.format(index) for index in range(1, 21_000)]})
    assert infer_types(frame)[0].role == role


def test_wide_table_of_doubles_is_written_exactly(tmp_path):
    values = np.random.default_rng(0).random((5, 30)) ** 20
    values[0, :2] = np.nan, 1
    write_table(pd.DataFrame(values).add_prefix("p").assign(id=2**60 + 1), tmp_path / "wide.csv")
    frame = read_table(tmp_path / "wide.csv")
    assert set(frame.pop("id")) == {str(2**60 + 1)}
    np.testing.assert_array_equal(frame.to_numpy(object).astype(float), values)


def test_cached_table_is_read_once_and_copied(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a,b,c\n1,2,3\n")
    with cache_table(path):
        read_table(path).pop("a")
        path.write_text("a,b,c\n4,5,6\n")
        assert read_table(path)["a"].tolist() == ["1"]
    assert read_table(path)["a"].tolist() == ["4"]


def test_blend_computes_a_shared_operand_once():
    calls = []

    class Total(Expr):
        def compute(self, rows, *inputs):
            calls.append(self)
            return sum(inputs)

        def emit(self, graph):
            raise NotImplementedError

    parts = [Column("member", index) for index in range(300)]
    total = Total(tuple(parts))
    predictions = Blend("logit", {}, [part / total for part in parts]).predict({"member": np.ones((4, 300))})
    assert predictions == pytest.approx(1 / 300) and len(calls) == 1
