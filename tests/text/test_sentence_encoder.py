"""The encoder, on a tiny model written here, in which "wN" and "vN" are synonyms."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest

import podium
import podium_text
from podium.effort import Effort
from podium.onnx_graph import Graph
from podium.task import load_task
from podium.testing import conformance
from podium_table.domain import TableDomain
from podium_text.embeddings.encoder import SentenceEncoder
from podium_text.embeddings.settings import EncoderSettings
from podium_text.embeddings.step import fit_sentence_features
from support import run_quick_task

pytestmark = pytest.mark.slow

SYNSET_COUNT = 3000


def write_encoder(directory, scales_by_batch=False):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", *(f"{letter}{index}" for letter in "wv" for index in range(SYNSET_COUNT))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    directory.mkdir()
    tokenizer.save(directory / "tokenizer.json")
    synset_vectors = np.random.default_rng(0).normal(size=(SYNSET_COUNT, 16)).astype(np.float32)
    synset_vectors[:, 0] = np.where(np.arange(SYNSET_COUNT) % 2, 3, -3)
    table = np.vstack([np.ones((1, 16), np.float32), synset_vectors, synset_vectors])
    graph = Graph({"input_ids": np.zeros((1, 1), np.int64)})
    vectors = graph.op("Gather", table, graph.input("input_ids"))
    if scales_by_batch:
        vectors = graph.op("Div", vectors, graph.op("ReduceL2", vectors))
    model = graph.finish({"tokens": (vectors, np.zeros((1, 1, 16), np.float32))})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return str(directory)


def make_paraphrases(row_count, seed=0):
    """No pair shares a word, so only the encoder can detect duplicates."""
    rng = np.random.default_rng(seed)
    first = rng.integers(SYNSET_COUNT, size=(row_count, 4))
    same = rng.integers(2, size=row_count)
    second = np.where(same[:, None], first, rng.integers(SYNSET_COUNT, size=(row_count, 4)))
    a, b = (
        [" ".join(f"{x}{index}" for index in row) for row in side]
        for x, side in (("w", first), ("v", second))
    )
    return pd.DataFrame({"id": range(row_count), "a": a, "b": b, "same": same})


def test_encoder_matches_synonyms_and_is_stored_in_bundle(make_pair_task, tmp_path):
    settings = {"sentence_encoder": {"model": write_encoder(tmp_path / "encoder")}}
    task = make_pair_task(make_paraphrases(200), settings=settings, exclude=["text", "search", "autocross"])
    run_quick_task(task, tmp_path / "run")
    shutil.rmtree(tmp_path / "encoder")
    bundle = podium.load(tmp_path / "run")
    test = make_paraphrases(50, seed=1)
    test.loc[0, ["a", "same"]] = ["", 0]
    batch_predictions = bundle.predict(test)["same"]
    assert ((batch_predictions > 0.5) == test["same"]).mean() > 0.95
    assert [
        bundle.predict(test[index : index + 1])["same"].item() for index in range(5)
    ] == batch_predictions[:5].tolist()
    assert not any(str(tmp_path) in json.dumps(path.read_text()) for path in bundle.folder.rglob("*.json"))


def test_encoder_passes_conformance_checks(make_pair_task, tmp_path):
    settings = {"sentence_encoder": {"model": write_encoder(tmp_path / "encoder")}}
    task = make_pair_task(make_paraphrases(200), settings=settings)
    checks = [check for check in conformance(podium_text, task) if check.part == "sentence_encoder"]
    assert {check.part for check in checks} == {"sentence_encoder"}
    for check in checks:
        check()


def test_single_column_gets_principal_components(tmp_path):
    numbers = np.random.default_rng(0).integers(SYNSET_COUNT, size=(200, 3))
    frame = pd.DataFrame({"note": [" ".join(f"w{index}" for index in row) for row in numbers]})
    frame["odd"] = (numbers % 2).sum(axis=1) >= 2
    settings = {"sentence_encoder": {"model": write_encoder(tmp_path / "encoder")}}
    task = podium.Task(
        train=frame, target="odd", metric="auc", settings=settings, operators=["sentence_encoder"]
    )
    assert abs(podium.select_features(task)["sentence_0(note)"].corr(frame["odd"])) > 0.8


def test_batch_dependent_model_encodes_one_text_at_a_time(tmp_path):
    encoder = SentenceEncoder.from_settings(
        EncoderSettings(model=write_encoder(tmp_path / "encoder", scales_by_batch=True))
    )
    texts = ["w1 w2", "w3 w4", "w5 w6"]
    np.testing.assert_array_equal(
        encoder.embed_tokens(texts, threads=2)[0], encoder.embed_tokens(texts[:1])[0]
    )


def test_timeout_raises_budget_error_with_required_time(make_pair_task, tmp_path):
    encoder = SentenceEncoder.from_settings(EncoderSettings(model=write_encoder(tmp_path / "encoder")))
    examples = TableDomain().examples(load_task(make_pair_task(make_paraphrases(600))), Effort())
    with pytest.raises(podium.BudgetError, match="needs about"):
        fit_sentence_features(encoder, examples, Effort(), timeout_seconds=0)


@pytest.mark.parametrize(
    ("settings", "corrupt_file", "message"),
    [
        ({"modle": "x"}, None, "Did you mean 'model'"),
        ({"pooling": "max"}, None, "pooling"),
        ({"model": "./nowhere"}, None, "is not a directory"),
        ({"file": "other.onnx"}, None, "other.onnx does not exist"),
        ({}, "model.onnx", "cannot encode text"),
        ({}, "tokenizer.json", "cannot encode text"),
    ],
)
def test_invalid_settings_raise_descriptive_input_error(
    make_pair_task, tmp_path, settings, corrupt_file, message
):
    settings = {"model": write_encoder(tmp_path / "encoder")} | settings
    if corrupt_file:
        (tmp_path / "encoder" / corrupt_file).write_text("{")
    task = make_pair_task(make_paraphrases(40), settings={"sentence_encoder": settings}, exclude=["text"])
    with pytest.raises(podium.InputError, match=message):
        podium.select_features(task)
