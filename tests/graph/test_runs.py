"""Complete runs on graphs, their bundles, and the server."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle import build_request
from podium.task import load_task
from podium_serve.local import serving
from support import run_quick_task

FEW_TREES = {"lightgbm": {"rounds": 40}}


def predict_probabilities(bundle, frame):
    return bundle.score(build_request(bundle.manifest, frame))["prediction"]


@pytest.fixture(scope="module")
def hierarchy_run(make_graph, tmp_path_factory):
    """A directed, weighted graph with two classes, and the directory of its `hierarchy` run."""
    pytest.importorskip("torch_geometric")
    graph = make_graph(directed=True, weighted=True, class_count=2)
    run = tmp_path_factory.mktemp("graph") / "run"
    settings = {"hierarchy": {"families": 2, "members": 2, "epochs": 32}, "proxy": {"bags": 1}}
    exclude = ["dna", "gat", "gcnii", "grand", "graphmix", "tagcn"]
    task = graph.build_task(positive_label="bee")
    run_quick_task(task, run, models=["hierarchy"], folds=2, settings=settings, exclude=exclude)
    return graph, run


@pytest.mark.slow
def test_hierarchy_is_accurate_and_reports_the_proxy_ranking(hierarchy_run):
    graph, run = hierarchy_run
    assert graph.compute_accuracy(run) > 0.9
    assert "Proxy evaluation" in (run / "report.html").read_text()


def assert_new_nodes_match_known_nodes(graph, run):
    bundle = podium.load(run)
    ids = [*graph.test_labels["node"].head(6), graph.labels["node"].max()]
    known = pd.DataFrame({"node": ids})
    new = graph.build_new_node_rows(ids)
    expected = predict_probabilities(bundle, known)
    assert np.allclose(predict_probabilities(bundle, new), expected, atol=1e-5)
    assert np.allclose(predict_probabilities(bundle, new.iloc[2:3]), expected[2:3], atol=1e-5)
    mixed = pd.concat([new.head(2), known.iloc[2:4], new.iloc[4:]], ignore_index=True)
    assert np.allclose(predict_probabilities(bundle, mixed), expected, atol=1e-5)


@pytest.mark.slow
def test_new_node_matches_the_known_node_with_the_same_edges(hierarchy_run):
    assert_new_nodes_match_known_nodes(*hierarchy_run)


@pytest.mark.slow
def test_new_node_uses_known_neighbors_and_ignores_unknown_ids(hierarchy_run):
    graph, run = hierarchy_run
    ants, bees = (
        graph.labels["node"][graph.labels["label"] == name].head(6).tolist() for name in ("ant", "bee")
    )
    lists = [ants, bees, [*bees, "nobody"], []]
    rows = pd.DataFrame({"node": list("abcd"), "sources": lists, "targets": lists})
    near_ants, near_bees, with_unknown_neighbor, isolated = predict_probabilities(podium.load(run), rows)
    assert near_ants < 0.5 < near_bees == pytest.approx(with_unknown_neighbor) and 0 < isolated < 1


@pytest.mark.parametrize(
    ("lists", "message"),
    [
        ({"features": [[1.0]]}, "1 values in 'features'. Give 6"),
        ({"sources": [["n00000"]], "source_weights": [[1.0, 2.0]]}, "2 values in 'source_weights'"),
        ({"targets": [["n00000"]], "target_weights": [[-1.0]]}, "'target_weights' holds -1.0"),
    ],
)
@pytest.mark.slow
def test_invalid_request_list_raises_input_error(hierarchy_run, lists, message):
    with pytest.raises(podium.InputError, match=message):
        podium.load(hierarchy_run[1]).predict(pd.DataFrame({"node": ["new"], **lists}))


@pytest.mark.slow
def test_scoring_imports_no_training_library(hierarchy_run):
    code = (
        "import sys, pandas, podium\n"
        "podium.load(sys.argv[1]).predict(pandas.DataFrame({'node': ['new']}))\n"
        "assert not {'torch', 'sklearn', 'lightgbm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, hierarchy_run[1]], check=True)


@pytest.mark.parametrize(
    ("model", "graph_options"),
    [
        ("lightgbm", {"features": None, "class_offset": 1, "directed": True, "degree": 12}),
        ("sgc", {"features": "sparse"}),
    ],
)
@pytest.mark.slow
def test_run_without_networks_is_accurate(make_graph, tmp_path, model, graph_options):
    graph = make_graph(**graph_options)
    run_quick_task(graph.build_task(), tmp_path, models=[model], settings=FEW_TREES)
    assert graph.compute_accuracy(tmp_path) > 0.85
    assert_new_nodes_match_known_nodes(graph, tmp_path)


@pytest.mark.slow
def test_resgnn_bundle_scores_new_nodes_like_known_nodes(make_graph, tmp_path):
    pytest.importorskip("torch_geometric")
    graph = make_graph(class_count=2)
    settings = {"resgnn": {"members": 1, "epochs": 24, "depths": [3]}}
    run_quick_task(graph.build_task(), tmp_path, models=["resgnn"], folds=2, settings=settings)
    assert graph.compute_accuracy(tmp_path) > 0.85
    assert_new_nodes_match_known_nodes(graph, tmp_path)


@pytest.mark.slow
def test_random_labels_score_at_chance(make_graph, tmp_path):
    pytest.importorskip("torch_geometric")
    graph = make_graph(node_count=2400, class_count=2)
    graph.labels["label"] = np.random.default_rng(1).permutation(graph.labels["label"].to_numpy())
    settings = {"gcn": {"members": 1, "epochs": 40}}
    result = run_quick_task(
        graph.build_task(), tmp_path, models=["lightgbm", "gcn"], trials=2, folds=2, settings=settings
    )
    scores = [row.score for row in result.leaderboard if row.status == "done"]
    assert len(scores) == 2 and max(scores) < 0.56 and abs(result.validation_score - 0.5) < 0.08


@pytest.mark.slow
def test_autograph_directory_runs_without_a_task_file(make_graph, tmp_path):
    graph = make_graph(features=None)
    data_directory = tmp_path / "train.data"
    node_indices = {node: index for index, node in enumerate(graph.labels["node"])}
    labels = pd.DataFrame({"node_index": range(400), "label": pd.factorize(graph.labels["label"])[0]})
    edges = graph.edges.map(node_indices.get).set_axis(["src_idx", "dst_idx"], axis=1).assign(edge_weight=1)
    data_directory.mkdir()
    for name, table in {
        "edge": edges,
        "feature": labels[["node_index"]],
        "train_label": labels[:200],
    }.items():
        table.to_csv(data_directory / f"{name}.tsv", sep="\t", index=False)
    (data_directory / "test_node_id.txt").write_text("\n".join(map(str, range(399, 199, -1))))
    (data_directory / "config.yml").write_text("n_class: 3\nschema: null\ntime_budget: 250\n")

    result = run_quick_task(load_task(tmp_path), tmp_path / "run", budget=None, settings=FEW_TREES)
    predictions = pd.read_csv(tmp_path / "run" / "predictions")
    assert result.budget == 250 and list(predictions) == ["label"]
    assert (predictions["label"].to_numpy() == labels["label"].to_numpy()[:199:-1]).mean() > 0.85
    bundle_predictions = podium.load(tmp_path / "run").predict(data_directory / "test_node_id.txt")
    assert bundle_predictions["label"].astype(int).tolist() == predictions["label"].tolist()


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("test_node_id.txt", "node_index\n2\n", "node_index"),
        ("train_label.tsv", "node_index\tlabel\n(id)\t(class)\n0\t0\n1\t1\n", "(id)"),
        ("train_label.tsv", "node_index\tlabel\n0\t0\n1\t1*\n", "1*"),
        ("edge.tsv", "src_idx\tdst_idx\n0\t1\n1\t1 002\n", "1 002"),
    ],
)
def test_autograph_non_numeric_node_or_class_raises_input_error(tmp_path, name, text, value):
    valid_files = {
        "train_label.tsv": "node_index\tlabel\n0\t0\n1\t1\n",
        "edge.tsv": "src_idx\tdst_idx\n0\t1\n",
    }
    for file, contents in (valid_files | {name: text}).items():
        (tmp_path / file).write_text(contents)
    with pytest.raises(podium.InputError) as error:
        load_task(tmp_path)
    assert name in str(error.value) and repr(value) in str(error.value)


@pytest.mark.slow
def test_server_matches_submission_for_known_and_new_nodes(hierarchy_run):
    graph, run = hierarchy_run
    ids = graph.test_labels["node"].head(20).tolist()
    with serving(run) as server, server.client() as client:
        known = client.predict(pd.DataFrame({"node": ids}))
        new = client.predict(graph.build_new_node_rows(ids))
    submitted = pd.read_csv(run / "submission.csv")["label"].head(20).tolist()
    assert known["label"].tolist() == new["label"].tolist() == submitted
