"""Writes the runs of format-1-steps.tar.xz with the Podium that is on the path.

    python tests/released/write_fixtures.py OUTPUT_DIRECTORY [NAME ...]

Commit fd48aec wrote every run in the archive. Only commit 5008ab0 could propose a `timeless` group, so that
commit trained `timeless`, and fd48aec then stored its steps and its submission again (`NAME` = `resave`).
The temporary directories that two result.json files named were replaced by relative paths.
"""

import shutil
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

import podium
from podium.onnx_graph import Graph

SMALL_MODELS = {"lightgbm": {"num_leaves": 4, "learning_rate": 0.3}}


def train_run(output_directory, frame, target, **keys):
    """Train one small model on all but the last 40 rows of `frame`, which are the test."""
    test = frame[-40:].drop(columns=[*np.atleast_1d(target), *keys.pop("train_only", [])])
    defaults = {"models": ["lightgbm"], "trials": 1, "folds": 2, "exclude": ["search", "autocross"]}
    defaults |= {"train": frame[:-40], "test": test, "target": target, "settings": SMALL_MODELS}
    podium.run(podium.Task(**defaults | keys), 900, output_directory, cores=1, quiet=True)


def write_behaviour(output_directory, rng, models=("lightgbm",)):
    history = pd.DataFrame({"user": np.arange(360) // 6, "step": np.arange(360) % 6})
    history["item"] = (history["user"] % 6 + 6 * rng.integers(10, size=360)).astype(int)
    items = pd.DataFrame({"item": range(60), "tags": [f"tag{item % 6} all" for item in range(60)]})
    items[["latitude", "longitude"]] = rng.uniform([48, 2], [48.5, 2.7], (60, 2))
    frame = pd.DataFrame({"user": rng.integers(60, size=500), "item": rng.integers(60, size=500), "step": 6})
    frame[["lat", "lon"]] = rng.uniform([48, 2], [48.5, 2.7], (500, 2))
    frame["clicked"] = ((frame["user"] % 6 == frame["item"] % 6) | (rng.random(500) < 0.1)).astype(int)
    tables = {
        "history": {"path": history, "on": "user", "time": "step"},
        "items": {"path": items, "on": "item"},
    }
    keys = {"kind": "ctr", "time": "step", "time_per": "user", "categorical": ["user", "item"]}
    keys |= {"tables": tables, "operators": ["codes", "behaviour"], "models": models}
    train_run(output_directory, frame, "clicked", metric="auc", **keys)


def write_behaviour_sequences(output_directory, rng):
    write_behaviour(output_directory, rng, models=["din"])


def write_tokens(output_directory, rng):
    """Both `tokens` and `top_position`."""
    topics, position = rng.integers(8, size=(500, 2)), rng.integers(1, 5, size=500)
    frame = pd.DataFrame({"topics": [f"t{a} t{b}:0.5" for a, b in topics], "position": position})
    frame["clicked"] = (topics[:, 0] - position + rng.normal(size=500) > 1).astype(int)
    keys = {"kind": "ctr", "multi_valued": ["topics"], "position": "position", "train_only": ["position"]}
    train_run(output_directory, frame, "clicked", metric="logloss", models=["ffm"], **keys)


def write_each_target(output_directory, rng):
    frame = pd.DataFrame(rng.normal(size=(300, 2)), columns=["x", "z"])
    frame = frame.assign(width=10 * frame["x"], height=frame["z"] - frame["x"])
    train_run(output_directory, frame, ["width", "height"], metric="rmse")


def write_sentence_encoder(output_directory, rng):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["?", *(f"w{index}" for index in range(50))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    graph = Graph({"input_ids": np.zeros((1, 1), np.int64)})
    vectors = graph.op("Gather", rng.normal(size=(51, 8)).astype(np.float32), graph.input("input_ids"))
    model = graph.finish({"tokens": (vectors, np.zeros((1, 1, 8), np.float32))})
    model.graph.output[0].type.tensor_type.ClearField("shape")
    first, is_same = rng.choice(words[1:], (300, 4)), rng.integers(2, size=300)
    second = np.where(is_same[:, None], first[:, ::-1], rng.choice(words[1:], (300, 4)))
    notes = [" ".join(row) for row in rng.choice(words[1:], (300, 9))]
    frame = pd.DataFrame({"a": map(" ".join, first), "b": map(" ".join, second), "note": notes})
    with TemporaryDirectory() as directory:
        tokenizer.save(f"{directory}/tokenizer.json")
        Path(directory, "model.onnx").write_bytes(model.SerializeToString())
        keys = {"settings": SMALL_MODELS | {"sentence_encoder": {"model": directory}}}
        keys |= {"text_pairs": [["a", "b"]], "exclude": ["text", "search", "autocross"]}
        train_run(output_directory, frame.assign(same=is_same), "same", metric="logloss", **keys)


def write_nested(output_directory, rng):
    cities = pd.DataFrame({"city": [f"city {index}" for index in range(12)], "size": rng.normal(size=12)})
    city, age = rng.integers(12, size=400), rng.normal(size=400)
    frame = pd.DataFrame({"city": cities["city"].to_numpy()[city], "age": age})
    frame["spend"] = cities["size"].to_numpy()[city] + age
    tables = {"cities": {"path": cities, "on": "city"}}
    with TemporaryDirectory() as directory, chdir(directory):
        members = [Path("plain"), Path("joined")]
        train_run(members[0], frame, "spend", metric="rmse", ignore=["city"])
        train_run(members[1], frame, "spend", metric="rmse", ignore=["age", "city"], tables=tables)
        podium.blend(members, output_directory, test=frame[-40:].drop(columns="spend"))


def write_timeless(output_directory, rng):
    user, step = np.divmod(np.arange(600), 4)
    history = pd.DataFrame({"user": user, "item": (40 * rng.random(600) ** 3).astype(int), "step": step})
    skipped = history.assign(clicked=0, item=rng.integers(40, size=600))
    frame = pd.concat([history.assign(clicked=1), skipped]).query("step > 0").sort_values("step")
    keys = {"time": "step", "time_per": "user", "categorical": ["user", "item"], "operators": ["history"]}
    tables = {"history": {"path": history, "on": "item", "time": "step"}}
    train_run(output_directory, frame.reset_index(drop=True), "clicked", metric="auc", tables=tables, **keys)


def write_resave(output_directory, rng):
    from podium.bundle import save_state

    run_directory = output_directory.with_name("timeless")
    bundle = podium.load(run_directory)
    bundle.predict(run_directory / "test.parquet").to_csv(run_directory / "submission.csv", index=False)
    with TemporaryDirectory() as directory:
        shutil.copy(bundle.folder / "model.onnx", directory)
        save_state(Path(directory), bundle.manifest, bundle.steps)
        shutil.rmtree(bundle.folder)
        shutil.copytree(directory, bundle.folder)


def write_large_table(output_directory, rng):
    """Events that stay on disk, with an attribute table under them."""
    days = pd.date_range("2024-01-01", periods=90)
    sales = pd.DataFrame({"user": rng.integers(30, size=900), "at": rng.choice(days, 900)})
    sales = sales.assign(
        value=sales["user"] + rng.normal(size=900).round(1), product=rng.integers(5, size=900)
    )
    frame = pd.DataFrame({"user": rng.integers(30, size=300), "at": np.sort(rng.choice(days[30:], 300))})
    frame["spend"] = frame["user"] + rng.normal(size=300)
    with TemporaryDirectory() as directory:
        sales.to_parquet(f"{directory}/sales.parquet")
        products = pd.DataFrame({"product": range(5), "price": [1.5, 2, 4, 8, 9]})
        tables = {"sales": {"path": f"{directory}/sales.parquet", "on": "user", "time": "at"}}
        tables["products"] = {"path": products, "on": "product", "parent": "sales"}
        settings = SMALL_MODELS | {"history": {"large_table": 100, "features": 12}}
        keys = {"time": "at", "tables": tables, "operators": ["history"], "settings": settings}
        train_run(output_directory, frame, "spend", metric="rmse", **keys)


def write_labels(output_directory, rng):
    """Text labels, a date, booleans, codes with leading zeros and a text column."""
    frame = pd.DataFrame(
        {"member": rng.random(400) < 0.5, "zip": rng.choice(["01067", "10115", "04109"], 400)}
    )
    frame["joined"] = pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(900, size=400), unit="D")
    mood = rng.choice(["loved", "hated"], 400)
    frame["review"] = [f"we {word} the meal at table {rng.integers(999)} on this day" for word in mood]
    signal = 1.0 * frame["member"] + (frame["zip"] == "01067") + (mood == "hated") + rng.random(400)
    frame["status"] = np.where(signal > 2.4, "fraud", "legit")
    train_run(output_directory, frame, "status", metric="auc", models=["lightgbm", "tfidf"], trials=3)


def write_forecast_updates(output_directory, rng, models=("global_lightgbm",)):
    """Updates, origins, holidays, coordinates and a covariate."""
    frame = pd.MultiIndex.from_product(
        [range(4), pd.date_range("2023-10-01", periods=130)], names=["shop", "day"]
    ).to_frame(index=False)
    frame = frame.assign(
        lat=48 + frame["shop"] / 9, lon=2 + frame["shop"] % 2, promo=rng.integers(2, size=520)
    )
    frame["sold"] = rng.poisson(20 + 9 * frame["promo"] + 15 * (frame["day"].dt.day_of_week == 5))
    later = frame[frame["day"] >= "2024-01-25"]
    test = later.drop(columns="sold").assign(
        origin=np.where(later["day"] < "2024-02-01", "2024-01-25", "2024-02-01")
    )
    keys = {"kind": "forecast", "series": "shop", "time": "day", "origin": "origin", "holidays": "US"}
    keys |= {"train": frame.drop(later.index), "test": test, "updates": later, "max_examples": 1500}
    keys |= {"models": models, "settings": {}}
    train_run(output_directory, frame, "sold", metric="mae", **keys)


def write_forecast_sequences(output_directory, rng):
    write_forecast_updates(output_directory, rng, models=["seq2seq"])


def write_recommend_content(output_directory, rng):
    """Item tags, and queries at the time of a logged click."""
    user = np.arange(1200) // 10
    clicks = pd.DataFrame({"user": user, "item": (user % 5 * 16 + rng.integers(20, size=1200)) % 80})
    clicks["time"] = 1000 * user + np.arange(1200) % 10 // 2
    items = pd.DataFrame(
        {"item": range(80), "tags": [f"tag{item // 16} tag{item % 7}x" for item in range(80)]}
    )
    test = clicks.groupby("user", as_index=False)["time"].max()[:40]
    keys = {"kind": "recommend", "time": "time", "metric": "ndcg@5", "allow_seen": False, "trials": 1}
    task = podium.Task(train=clicks, test=test, tables={"items": {"path": items, "on": "item"}}, **keys)
    podium.run(task.with_keys(exclude=["search"]), 900, output_directory, cores=1, quiet=True)


def write_multiclass(output_directory, rng):
    """No step, and integer labels under a label metric."""
    frame = pd.DataFrame({"x": rng.normal(size=400), "city": rng.choice(list("abcdef"), 400)})
    frame["grade"] = np.digitize(frame["x"] + (frame["city"] < "c"), [-0.3, 0.8]) + 9
    train_run(output_directory, frame, "grade", metric="accuracy", models=["lightgbm", "linear"], trials=3)


def write_node_lookup(output_directory, rng):
    frame = pd.DataFrame({"id": range(300), "label": np.array(["a", "b", "c"])[np.arange(300) % 3]})
    source = rng.integers(300, size=900)
    target = np.where(
        rng.random(900) < 0.6, source + 3 * rng.integers(99, size=900), rng.integers(300, size=900)
    )
    edges = pd.DataFrame({"source": source, "target": target % 300, "weight": rng.integers(1, 4, 900)})
    nodes = pd.DataFrame(rng.normal(size=(300, 4)).round(2)).add_prefix("f").assign(id=range(300))
    keys = {"kind": "graph", "id": "id", "edges": edges, "nodes": nodes}
    train_run(output_directory, frame, "label", metric="accuracy", **keys)


if __name__ == "__main__":
    for run_name in sys.argv[2:]:
        globals()[f"write_{run_name}"](Path(sys.argv[1], run_name).absolute(), np.random.default_rng(0))
