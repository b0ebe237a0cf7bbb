"""Each network family learns, exports, and matches torch-geometric's layers on an edge list."""

import time
from dataclasses import replace

import numpy as np
import pytest

from podium.bundle.runtime import create_runtime
from podium.effort import Clock, Effort
from podium.features import FeatureSet, Trying
from podium.models import Data
from podium.onnx_graph import Graph
from podium_graph.architectures import COMMON_SETTINGS, FAMILIES, Candidate, select_settings
from podium_graph.models import gnn
from podium_graph.models.proxy_operator import ProxyEvaluation

torch = pytest.importorskip("torch")
geometric = pytest.importorskip("torch_geometric.nn")

from podium_graph.networks import layers  # noqa: E402
from podium_graph.networks.correct_and_smooth import select_smoothing  # noqa: E402
from podium_graph.networks.ensemble_search import fit_adaptive_ensemble, fit_gradient_ensemble  # noqa: E402
from podium_graph.networks.message_passing import FullGraph  # noqa: E402
from podium_graph.networks.proxy_evaluation import ProxyEvaluator, sample_subgraph  # noqa: E402
from podium_graph.networks.proxy_selection import select_proxy  # noqa: E402
from podium_graph.networks.training import Labels, TrainingData  # noqa: E402

pytestmark = pytest.mark.slow

TRAIN_ROWS = np.arange(130)
VALID_ROWS = np.arange(130, 200)


def build_data(examples, rows):
    return Data(np.zeros((len(rows), 0), np.float32), [], examples.target[rows], None, rows, examples)


def build_training_data(examples):
    train, valid = (Labels.from_examples(examples, rows) for rows in (TRAIN_ROWS, VALID_ROWS))
    return TrainingData(FullGraph(examples.nodes), 3, train, valid)


def fit_family(examples, family, effort=None, **settings):
    model = getattr(gnn, family)
    settings = {**model.defaults, "members": 1, "epochs": 48, "smooth": False, **settings}
    return model.fit(
        build_data(examples, TRAIN_ROWS), build_data(examples, VALID_ROWS), settings, effort or Effort()
    )


def compute_accuracy(trained, examples):
    logits = trained.predict(build_data(examples, VALID_ROWS))
    return (logits.argmax(axis=1) == examples.target[VALID_ROWS]).mean()


def assert_onnx_parity(trained, examples):
    rows = np.arange(len(examples))
    expected = trained.predict(build_data(examples, rows))
    graph = Graph(examples.feed(rows))
    model = graph.finish({"scores": (trained.export().emit(graph, ""), expected)})
    runtime = create_runtime(model.SerializeToString())
    assert np.allclose(runtime(examples.feed(rows))["scores"], expected, atol=1e-4)
    for indices in (np.arange(400), np.array([7]), np.flatnonzero(examples.nodes.edges.degree == 0)):
        feed = examples.nodes.build_known_feed(indices, new_node_count=len(indices))
        assert np.allclose(runtime(feed)["scores"], trained.scores[indices], atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_family_learns_from_edges_and_exports(make_graph, family):
    examples = make_graph(features="sparse").load_examples()
    trained = fit_family(examples, family)
    assert compute_accuracy(trained, examples) > 0.85
    assert_onnx_parity(trained, examples)


def test_sage_uses_edge_direction_under_heterophily(make_graph):
    examples = make_graph(class_offset=1, directed=True, weighted=True).load_examples()
    trained = fit_family(examples, "sage", structure=False)
    assert compute_accuracy(trained, examples) > 0.8
    assert_onnx_parity(trained, examples)


def test_resgnn_learns_from_neighbor_labels_and_exports(make_graph):
    examples = make_graph(features=None, class_offset=1, directed=True, degree=6).load_examples()
    settings = {"structure": False, "depths": [2]}
    trained = fit_family(examples, "resgnn", **settings)
    assert compute_accuracy(trained, examples) > 0.8
    assert compute_accuracy(fit_family(examples, "resgnn", label_dropout=1.0, **settings), examples) < 0.5
    assert_onnx_parity(trained, examples)


def test_resgnn_does_not_read_validation_labels(make_graph):
    examples = make_graph().load_examples()
    # With one validation round, early stopping has no choice, so the validation labels can have no effect.
    expected = fit_family(examples, "resgnn", epochs=8).scores
    target = examples.target.copy()
    target[VALID_ROWS] = (target[VALID_ROWS] + 1) % 3
    assert np.array_equal(fit_family(replace(examples, target=target), "resgnn", epochs=8).scores, expected)


def test_resgnn_supports_the_gradient_search(make_graph):
    examples = make_graph().load_examples()
    trained = fit_family(examples, "resgnn", weights="gradient", depths=[1, 2], epochs=32)
    assert compute_accuracy(trained, examples) > 0.85


@pytest.mark.parametrize("family", ["gcn", "resgnn"])
def test_network_past_its_deadline_still_exports(make_graph, family):
    examples = make_graph().load_examples()
    assert_onnx_parity(fit_family(examples, family, Effort(time.time() - 1), epochs=10**6), examples)


LAYER_PAIRS = {
    "gcn": lambda: (layers.GCNConv(8, 5, normalize=False), geometric.GCNConv(8, 5)),
    "appnp": lambda: (layers.APPNP(3, 0.2, normalize=False), geometric.APPNP(3, 0.2)),
    "gcnii": lambda: (layers.GCN2Conv(8, 0.1, 0.5, 2, normalize=False), geometric.GCN2Conv(8, 0.1, 0.5, 2)),
    "sage": lambda: (layers.SAGEConv(8, 5, "mean", True), geometric.SAGEConv(8, 5)),
    "gat": lambda: (layers.GATConv(8, 5, 2, add_self_loops=False), geometric.GATConv(8, 5, 2)),
    "dna": lambda: (layers.DNAConv(8, normalize=False), geometric.DNAConv(8)),
}


@pytest.mark.parametrize("name", LAYER_PAIRS)
def test_layer_outputs_and_gradients_match_torch_geometric(make_graph, name):
    graph = FullGraph(make_graph().load_examples().nodes)
    layer, reference = LAYER_PAIRS[name]()
    reference.load_state_dict(layer.state_dict())
    x = torch.randn(400, 2, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    inputs = {"dna": [x], "gcnii": [x[:, 0], x[:, 1]]}.get(name, [x[:, 0]])
    outputs = layer(*inputs, graph), reference(*inputs, torch.stack([graph.senders, graph.receivers]))
    assert torch.allclose(*outputs, atol=1e-5)
    gradients = (torch.autograd.grad(output.sin().sum(), x, retain_graph=True)[0] for output in outputs)
    assert torch.allclose(*gradients, atol=1e-4)


def test_smoothing_is_selected_only_if_validation_improves(make_graph):
    uniform = torch.full((400, 3), 1 / 3)
    assert select_smoothing(uniform, build_training_data(make_graph().load_examples())) is not None
    assert select_smoothing(uniform, build_training_data(make_graph(class_offset=1).load_examples())) is None


def test_smoothed_self_ensemble_exports(make_graph):
    examples = make_graph().load_examples()
    trained = fit_family(examples, "gcn", members=2, epochs=8, rate=1e-5, smooth=True)
    assert [member.depths for member in trained.ensemble.members] == [[1], [2]]
    assert trained.ensemble.smoothing is not None and compute_accuracy(trained, examples) > 0.85
    assert_onnx_parity(trained, examples)


@pytest.mark.parametrize("fit_ensemble", [fit_adaptive_ensemble, fit_gradient_ensemble])
def test_ensemble_weights_favor_the_more_accurate_family(make_graph, fit_ensemble):
    examples = make_graph(features="sparse").load_examples()
    settings = select_settings(examples, TRAIN_ROWS, "gcn") | {"epochs": 64}
    edgeless = Candidate("appnp", (1,), settings | {"restart": 1.0})
    schedule = [(Candidate("gcn", (1,), settings), 1), (edgeless, 1)]
    ensemble = fit_ensemble(build_training_data(examples), schedule, Effort())
    assert sum(ensemble.weights) == pytest.approx(1) and ensemble.weights[0] > 0.7


def test_gradient_search_selects_the_depth_that_propagates(make_graph):
    examples = make_graph(features="sparse").load_examples()
    candidate = Candidate("appnp", (0, 3), select_settings(examples, TRAIN_ROWS, "appnp"))
    ensemble = fit_gradient_ensemble(build_training_data(examples), [(candidate, 0)], Effort())
    assert ensemble.members[0].depths == [3]


def test_proxy_subgraph_is_stratified_by_class(make_graph):
    examples = make_graph(node_count=8000, features=None, degree=2).load_examples()
    rows, nodes = sample_subgraph(examples, np.arange(4000), np.random.default_rng(0))
    assert len(rows) == 1200 and len(np.unique(nodes)) == len(nodes) < 4000
    assert np.allclose(np.bincount(examples.target[rows]), 0.3 * np.bincount(examples.target), atol=1)


def test_proxy_ranks_sage_first_under_heterophily(make_graph):
    examples = make_graph(class_offset=1, directed=True).load_examples(operators=[])
    examples.nodes.columns["node.structure"][:] = 0
    ranking = ProxyEvaluator(examples, np.arange(200), Effort()).rank_families(["appnp", "sage"])
    assert ranking[0].family == "sage"


@pytest.mark.parametrize(
    ("agreeing", "expected", "expected_taus"),
    [({"small", "medium"}, "small", [1]), ({"large"}, "large", [-1, -1, 1]), (set(), "full", [-1, -1, -1])],
)
def test_fastest_proxy_that_agrees_with_full_training_is_selected(
    make_graph, monkeypatch, agreeing, expected, expected_taus
):
    families = ["appnp", "gcn", "sage", "grand"]

    def evaluate_candidate(evaluator, candidate):
        sign = 1 if evaluator.proxy.name in {"full", *agreeing} else -1
        error = sign * families.index(candidate.family)
        return replace(candidate, error=error, seconds=evaluator.proxy.width_fraction)

    monkeypatch.setattr(ProxyEvaluator, "evaluate_candidate", evaluate_candidate)
    examples = make_graph().load_examples()
    evaluator, calibrations = select_proxy(examples, TRAIN_ROWS, families, Effort(), bag_count=1)
    assert evaluator.proxy.name == expected and calibrations[0].speed_up == 4
    assert [calibration.tau for calibration in calibrations] == pytest.approx(expected_taus)


def test_deadline_during_full_training_keeps_the_default_proxy_results(make_graph, monkeypatch):
    effort = Effort()

    def evaluate_candidate(evaluator, candidate):
        if evaluator.proxy.name == "full":
            monkeypatch.setattr(Effort, "should_stop", lambda *arguments: True)
        return candidate

    monkeypatch.setattr(ProxyEvaluator, "evaluate_candidate", evaluate_candidate)
    families = ["appnp", "gcn", "sage", "grand"]
    evaluator, _ = select_proxy(make_graph().load_examples(), TRAIN_ROWS, families, effort, bag_count=1)
    assert len(evaluator.rank_families(families)) == 3


def test_proxy_operator_reports_its_calibration(make_graph, monkeypatch):
    monkeypatch.setitem(COMMON_SETTINGS, "epochs", 16)
    examples = make_graph().load_examples(exclude=["gcnii", "graphmix", "gat", "dna", "tagcn"])
    trying = Trying([(TRAIN_ROWS, VALID_ROWS)], {"bags": 1}, Effort())
    proposal = ProxyEvaluation().propose(FeatureSet(examples), trying)
    assert {candidate.family for candidate in proposal.result} == {"appnp", "gcn", "sage", "grand"}
    table = proposal.sections[1].table
    assert table["proxy"][0] == "small" and table["Kendall tau"].between(-1, 1).all()


def test_default_proxy_is_selected_without_time_to_calibrate(make_graph):
    examples = make_graph().load_examples()
    families = ["appnp", "gcn", "sage", "grand"]
    evaluator, calibrations = select_proxy(examples, TRAIN_ROWS, families, Effort(0), bag_count=1)
    assert (evaluator.proxy.name, calibrations) == ("medium", [])


def test_training_stops_at_the_deadline(make_graph):
    examples = make_graph().load_examples()
    start_time = time.time()
    trained = fit_family(examples, "gcn", Effort(start_time + 0.5), members=50, epochs=10**6)
    assert time.time() - start_time < 10 and len(trained.ensemble.members) < 50


def test_replay_repeats_skipped_members_without_a_deadline(make_graph):
    examples = make_graph().load_examples()
    expired = Effort(time.time() - 1)
    assert len(fit_family(examples, "gcn", expired, members=3, epochs=8).ensemble.members) == 1
    replay = Effort(now=Clock(decisions=expired.now.decisions))
    assert len(fit_family(examples, "gcn", replay, members=3, epochs=8).ensemble.members) == 1


def test_replay_repeats_the_proxy_cutoff_without_a_deadline(make_graph):
    examples = make_graph().load_examples()
    expired = Effort(time.time() - 1)

    def rank_families(effort):
        ranking = ProxyEvaluator(examples, TRAIN_ROWS, effort, bag_count=1).rank_families(["gcn", "appnp"])
        return [candidate.family for candidate in ranking]

    assert rank_families(expired) == ["gcn"]
    assert rank_families(Effort(now=Clock(decisions=expired.now.decisions))) == ["gcn"]
