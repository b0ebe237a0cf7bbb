from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import podium
from podium.bundle.runtime import create_runtime
from podium.effort import Effort
from podium.onnx_graph import Graph
from podium_ctr.fm.training import Block, Trainer, TrainingConfig
from podium_ctr.fm.vocabulary import Vocabulary, count_keys
from podium_ctr.sparse.hashed_rows import FIELD_SIZE, HashedRows
from podium_table.metrics import auc
from support import run_quick_task


def generate_entries(rng, fields, rows=40, slots=6):
    """Several features may share a field, and some slots are empty. No row has a feature twice."""
    numbers = np.array([rng.permutation(3 * fields)[:slots] for _ in range(rows)])
    values = rng.normal(size=numbers.shape) * (rng.random(numbers.shape) < 0.8)
    return HashedRows((numbers % fields * FIELD_SIZE + numbers).astype(np.int32), values.astype(np.float32))


def build_trainer(entries, seed, **config):
    vocabulary = Vocabulary.from_counts(count_keys(entries), min_count=1, max_size=1000)
    return Trainer(vocabulary, TrainingConfig(spread=1.0, **config), 0.3, True, Effort(seed=seed))


def iterate_reference_pairs(vectors, field_indices, ids, values):
    """libffm's formula, pair by pair."""
    for (a, x), (b, z) in combinations(zip(ids, values, strict=True), 2):
        f, g = (field_indices[index] if vectors.shape[1] > 1 else 0 for index in (a, b))
        yield a, b, f, g, x * z


def compute_reference_score(parameters, ids, values):
    w = parameters.vectors.astype(float)
    pairs = iterate_reference_pairs(w, parameters.vocabulary.field_indices, ids, values)
    return (
        parameters.intercept
        + values @ parameters.linear[ids]
        + sum(x * w[a, g] @ w[b, f] for a, b, f, g, x in pairs)
    )


@pytest.mark.slow
@pytest.mark.parametrize("field_aware", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_update_matches_reference_adagrad(field_aware, seed):
    rng = np.random.default_rng(seed)
    entries = generate_entries(rng, fields=3 + 2 * seed)
    trainer = build_trainer(entries, seed, field_aware=field_aware, penalty=0.01)
    labels = np.column_stack([rng.integers(2, size=40), rng.uniform(0.5, 2, 40)]).astype(np.float32)
    block = Block(*trainer.vocabulary.encode_entries(entries), labels)
    squares = 1.0
    for row in range(10):
        before = trainer.copy_parameters()
        used = block.values[row] != 0
        ids = block.ids[row, used]
        values = block.values[row, used]
        w = before.vectors.astype(float)
        score = compute_reference_score(before, ids, values)
        error = (1 / (1 + np.exp(-score)) - labels[row, 0]) * labels[row, 1]
        gradient = np.zeros_like(w)
        gradient[ids] = 0.01 * w[ids]
        for a, b, f, g, x in iterate_reference_pairs(w, before.vocabulary.field_indices, ids, values):
            gradient[a, g] += error * x * w[b, f]
            gradient[b, f] += error * x * w[a, g]
        squares = squares + gradient**2
        assert trainer.run_block(block, np.array([row]), 0.2)[row] == pytest.approx(score, abs=1e-5)
        assert trainer.copy_parameters().vectors == pytest.approx(
            w - 0.2 * gradient / np.sqrt(squares), abs=1e-3
        )


@pytest.mark.parametrize("field_aware", [True, False])
@pytest.mark.parametrize(("fields", "factors"), [(3, 6), (12, 12)])
def test_scores_factors_and_onnx_graph_match_reference(field_aware, fields, factors):
    rng = np.random.default_rng(0)
    parameters = build_trainer(generate_entries(rng, fields), 0, field_aware=field_aware).copy_parameters()
    entries = generate_entries(rng, fields + 1)  # New keys, and a new field.
    outputs = parameters.predict(entries)
    expected = [
        compute_reference_score(parameters, *row)
        for row in zip(*parameters.vocabulary.encode_entries(entries), strict=True)
    ]
    assert outputs.shape[1] == 1 + factors
    assert outputs[:, 0] == pytest.approx(expected, abs=1e-5)
    assert outputs[:, 1:].sum(axis=1) + parameters.intercept == pytest.approx(expected, abs=1e-5)

    feed = {"keys": entries.keys.astype(np.int64), "values": entries.values.astype(float)}
    graph = Graph(feed)
    model = graph.finish({"out": (parameters.emit(graph, *map(graph.input, feed)), outputs)})
    assert create_runtime(model.SerializeToString())(feed)["out"] == pytest.approx(outputs, abs=1e-5)


def generate_interactions(rows, seed):
    """Return rows whose only signal is the interaction of the user with the ad's tags."""
    rng = np.random.default_rng(seed)
    embeddings = np.random.default_rng(0).normal(size=(2, 20, 2))
    user = rng.integers(20, size=rows)
    tags = rng.integers(20, size=(rows, 2))
    logits = 2 * np.einsum("nk,ntk->n", embeddings[0, user], embeddings[1, tags])
    return pd.DataFrame(
        {
            "user": [f"u{number}" for number in user],
            "tags": [f"t{first} t{second}:1.0" for first, second in tags],
            "price": rng.normal(size=rows),
            "clicked": (rng.logistic(size=rows) < logits).astype(int),
        }
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["fm", "ffm"])
def test_model_learns_interaction_with_multi_valued_column(tmp_path, model):
    task = podium.Task(
        kind="ctr", train=generate_interactions(5000, 1), target="clicked", metric="auc", multi_valued="tags"
    )
    run_quick_task(task, tmp_path, models=[model])
    bundle = podium.load(tmp_path)
    test = generate_interactions(1000, 2)
    test.loc[0, "tags"] = ""
    test.loc[1, "tags"] = "new " * 100
    scores = bundle.predict(test)["clicked"]
    assert auc(test.clicked.to_numpy(), scores.to_numpy()) > 0.85
    for row in range(4):
        assert bundle.predict(test[row : row + 1])["clicked"].item() == pytest.approx(scores[row], rel=1e-4)


@pytest.mark.slow
def test_ffm_fits_regression_on_categories(tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.integers(10, size=(2, 3000))
    frame = pd.DataFrame({"a": a, "b": b, "y": 500 + 10 * (a - 4.5) * (b - 4.5)})
    task = podium.Task(train=frame, target="y", metric="rmse", categorical=["a", "b"])
    assert run_quick_task(task, tmp_path, models=["ffm"]).validation_score < 0.2 * frame.y.std()
