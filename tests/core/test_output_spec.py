"""Output specifications: their derivation, storage and submission columns."""

import numpy as np
import pandas as pd
import pytest
from pydantic import ValidationError

import podium
from podium.bundle import build_submission, read_manifest, save_state
from podium.expressions import Column
from podium.manifest import Answer, Input, Manifest, Tensor
from podium.onnx_graph import Graph
from podium.output_spec import QuantileOutput
from podium.registry import Registry

FRAME = pd.DataFrame({"id": ["a", "b"], "x": [10.0, 20.0]}, index=[7, 3])


def make_manifest(answer, classes=(), **fields):
    defaults = {"inputs": [Input(name="x", role="number")], "graph_inputs": [], "outputs": [], "steps": []}
    header = {"podium_version": "0.1.0", "kind": "table", "metric": "custom", "batch_rows": 64}
    return Manifest(answer=answer, classes=list(classes), **header | defaults | fields)


@pytest.mark.parametrize(
    ("answer_fields", "classes", "kind", "expected"),
    [
        ({}, [], "value", [0.25, 0.75]),
        ({}, ["0", "1"], "probabilities", [0.25, 0.75]),
        ({"output": "label"}, ["0", "1"], "label", ["0", "1"]),
        ({"output": "label", "label_type": "int"}, ["0", "1"], "label", [0, 1]),
        ({"output": "items"}, [], "items", ["p q", "r"]),
    ],
)
def test_manifest_without_output_spec_derives_it(tmp_path, answer_fields, classes, kind, expected):
    stored = make_manifest(Answer(id="id", columns=["y"], **answer_fields), classes)
    (tmp_path / "manifest.json").write_text(stored.model_dump_json(exclude={"output_spec"}))
    manifest = read_manifest(tmp_path)
    outputs = {
        "prediction": np.array([0.25, 0.75]),
        "label": np.array(["0", "1"], object),
        "items": np.array([["p", "q"], ["r", ""]], object),
    }
    submission = build_submission(manifest, FRAME, outputs, Registry())
    assert manifest.output_spec.kind == kind
    assert manifest.output_spec.get_properties()["output_spec"].get("classes", []) == classes
    assert submission.to_dict("list") == {"id": ["a", "b"], "y": expected}
    assert submission.index.tolist() == [7, 3]


def test_quantile_bundle_submits_a_column_for_each_level(tmp_path):
    graph = Graph({"x": np.zeros(1)})
    x = Column("x")
    quantiles = graph.cast(graph.matrix([x - 1, x + 2]), np.float64)
    model = graph.finish(
        {"prediction": (graph.value(x), np.zeros(1)), "quantiles": (quantiles, np.zeros((1, 2)))}
    )
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    outputs = [
        Tensor(name="prediction", dtype="float64", shape=[-1]),
        Tensor(name="quantiles", dtype="float64", shape=[-1, 2]),
    ]
    spec = QuantileOutput(columns=["y"], levels=[0.1, 0.975])
    save_state(tmp_path, make_manifest(Answer(id="id", columns=["y"]), outputs=outputs, output_spec=spec), [])

    bundle = podium.load(tmp_path, threads=1)
    expected = FRAME[["id"]].assign(**{"y": [10.0, 20.0], "y_q0.1": [9.0, 19.0], "y_q0.975": [12.0, 22.0]})
    pd.testing.assert_frame_equal(bundle.predict(FRAME), expected, check_dtype=False)
    assert bundle.manifest.output_spec.get_properties()["output_spec"]["levels"] == [0.1, 0.975]


@pytest.mark.parametrize("row_count", [0, 1])
def test_quantile_columns_are_grouped_by_target(row_count):
    outputs = {"prediction": np.array([[2, 20]]), "quantiles": np.array([[[1, 3], [10, 30]]])}
    spec = QuantileOutput(columns=["a", "b"], levels=[0.00001, 0.5])
    frame = spec.build_frame({name: values[:row_count] for name, values in outputs.items()})
    assert list(frame) == ["a", "b", "a_q0.00001", "a_q0.5", "b_q0.00001", "b_q0.5"]
    assert frame.to_numpy().tolist() == [[2, 20, 1, 3, 10, 30]][:row_count]


@pytest.mark.parametrize("levels", [[], [0.9, 0.1], [0.5, 0.5], [0, 0.5], [1], [float("nan")]])
def test_invalid_quantile_levels_are_rejected(levels):
    with pytest.raises(ValidationError, match="strictly increasing"):
        QuantileOutput(columns=["y"], levels=levels)
