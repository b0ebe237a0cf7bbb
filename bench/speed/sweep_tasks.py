"""The keys of a generated task of each kind, at a scale where 1 is a typical size."""

import numpy as np
import pandas as pd

START = pd.Timestamp("2022-01-01")


def sample_skewed_codes(rng: np.random.Generator, levels: int, size: int) -> np.ndarray:
    """Return `size` integers in [0, `levels`), with the low ones more frequent."""
    return (levels * rng.random(size) ** 2).astype(int)


def format_ids(prefix: str, codes: np.ndarray) -> pd.Series:
    """Return `codes` as strings that start with `prefix`."""
    return prefix + pd.Series(codes).astype(str)


def split_train_test(rows: pd.DataFrame, target: str) -> dict:
    """Return task keys that use the last quarter of `rows`, without `target`, as the test."""
    rows = rows.rename_axis("id").reset_index()
    train_count = 3 * len(rows) // 4
    return {
        "train": rows[:train_count],
        "test": rows[train_count:].drop(columns=target),
        "id": "id",
        "target": target,
    }


def generate_table_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a binary task with 40,000 rows for each unit of `scale`."""
    size = 40_000 * scale
    rows = pd.DataFrame(rng.normal(size=(size, 14)).round(3)).add_prefix("x")
    codes = [sample_skewed_codes(rng, levels, size) for levels in (4, 9, 30, 200, 1000, size // 20)]
    signal = rows.x0 * rows.x1 + np.sin(2 * rows.x2) + np.sin(codes[3]) + rng.logistic(size=size)
    rows = rows.assign(
        **{f"c{index}": format_ids("v", code) for index, code in enumerate(codes)}, won=(signal > 0) * 1
    )
    return split_train_test(rows, "won") | {"metric": "auc", "models": ["lightgbm"]}


def generate_history_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a regression task with 400,000 linked orders for each unit of `scale`."""
    user_count = 4000 * scale
    size = 400_000 * scale
    user_effects = rng.normal(size=user_count)
    user = rng.integers(user_count, size=size)
    orders = pd.DataFrame(
        {
            "user": format_ids("u", user),
            "at": START + pd.to_timedelta(rng.integers(30_000_000, size=size), unit="s"),
            "shop": format_ids("s", sample_skewed_codes(rng, 12, size)),
            "paid": np.exp(3 + user_effects[user] + rng.normal(size=size)).round(2),
        }
    )
    user = rng.integers(user_count, size=4 * user_count)
    day = np.sort(rng.integers(120, 340, 4 * user_count))
    rows = pd.DataFrame({"user": format_ids("u", user), "at": START + pd.to_timedelta(day, unit="D")})
    keys = split_train_test(rows.assign(spend=user_effects[user] + rng.normal(size=len(user))), "spend")
    tables = {"orders": {"path": orders, "on": "user", "time": "at"}}
    return keys | {"metric": "rmse", "time": "at", "tables": tables, "models": ["lightgbm"]}


def generate_text_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a paraphrase task with 6,000 text pairs for each unit of `scale`."""
    size = 6000 * scale
    words = np.array(["".join(rng.choice(list("bdfgklmnprtaeiou"), 6)) for _ in range(20_000)])
    first = sample_skewed_codes(rng, len(words), 12 * size).reshape(size, 12)
    same = rng.integers(2, size=size)
    is_changed = rng.random(first.shape) < np.where(same, 0.3, 0.55)[:, None]
    second = np.where(is_changed, rng.permuted(first, axis=0), first)
    a, b = ([" ".join(line) for line in words[codes]] for codes in (first, second))
    keys = split_train_test(pd.DataFrame({"a": a, "b": b, "same": same}), "same")
    return keys | {"metric": "logloss", "text_pairs": [["a", "b"]], "models": ["lightgbm"]}


def generate_ctr_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a click task with 80,000 rows for each unit of `scale`."""
    size = 80_000 * scale
    codes = [sample_skewed_codes(rng, levels, size) for levels in (3, 8, 24, 60, 300, 2000, 9000, size // 10)]
    signal = np.sin(codes[3]) * np.cos(codes[2]) + np.sin(codes[5]) / 2 - 1.5 + rng.logistic(size=size)
    rows = pd.DataFrame({f"c{index}": format_ids("v", code) for index, code in enumerate(codes)})
    keys = split_train_test(rows.assign(click=(signal > 0) * 1), "click")
    return keys | {"kind": "ctr", "metric": "logloss", "models": ["ffm"]}


def generate_recommend_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a next-item task with 5,000 users for each unit of `scale`."""
    user_count = 5000 * scale
    item_count = 4000 * scale
    clicks_per_user = 15
    user = np.arange(user_count * clicks_per_user) // clicks_per_user
    item = (
        sample_skewed_codes(rng, item_count, user_count)[user] + rng.laplace(0, 30, len(user)).astype(int)
    ) % item_count
    time = rng.uniform(0, 3e6, user_count)[user] + 90 * (np.arange(len(user)) % clicks_per_user)
    train = pd.DataFrame({"user": format_ids("u", user), "item": format_ids("i", item), "time": time})
    test = pd.DataFrame({"user": format_ids("u", np.arange(user_count // 4))})
    keys = {"kind": "recommend", "train": train, "test": test, "time": "time", "metric": "ndcg@20"}
    return keys | {"models": ["listwise"]}


def generate_forecast_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a forecast task with 400 daily series for each unit of `scale`."""
    series = 400 * scale
    days = pd.date_range(START, periods=528)
    weekly = np.sin(2 * np.pi * (np.arange(len(days)) / 7 + rng.random((series, 1))))
    sold = rng.poisson(rng.lognormal(3, 1, (series, 1)) * np.exp(weekly / 3))
    store = format_ids("s", np.arange(series).repeat(len(days)))
    rows = pd.DataFrame({"store": store, "day": np.tile(days, series), "sold": sold.ravel()})
    is_test = rows.day >= days[-28]
    keys = {"train": rows[~is_test], "test": rows[is_test].drop(columns="sold"), "target": "sold"}
    keys |= {"kind": "forecast", "series": "store", "time": "day", "metric": "mae"}
    return keys | {"models": ["global_lightgbm"]}


def generate_graph_task(rng: np.random.Generator, scale: int) -> dict:
    """Return a node classification task with 5,000 nodes for each unit of `scale`."""
    size = 5000 * scale
    class_count = 4
    label = np.arange(size) % class_count
    source = rng.integers(size, size=8 * size)
    target = sample_skewed_codes(rng, size, len(source))
    target = np.where(rng.random(len(source)) < 0.4, target - label[target] + label[source], target)
    features = rng.normal(size=(size, 32)) + 0.15 * rng.normal(size=(class_count, 32))[label]
    keys = split_train_test(pd.DataFrame({"label": label}), "label") | {"kind": "graph", "metric": "accuracy"}
    nodes = pd.DataFrame(features, dtype="float32").add_prefix("f").assign(id=np.arange(size))
    return keys | {
        "edges": pd.DataFrame({"source": source, "target": target}),
        "nodes": nodes,
        "models": ["gcn"],
    }


KINDS = {
    "table": generate_table_task,
    "history": generate_history_task,
    "text": generate_text_task,
    "ctr": generate_ctr_task,
    "recommend": generate_recommend_task,
    "forecast": generate_forecast_task,
    "graph": generate_graph_task,
}
