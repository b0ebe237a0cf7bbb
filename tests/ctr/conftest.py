import numpy as np
import pandas as pd
import pytest

import podium


@pytest.fixture
def make_click_task():
    """Return a factory of a task whose clicks depend on the user's history, and its labelled test rows.

    With `signal="tag"`, a user clicks an item that shares a tag with any past click. With "place", only the
    click nearest to the request counts.
    """

    def make_task(signal="tag", users=500, rows=6000, **keys):
        rng = np.random.default_rng(0)
        tags = np.arange(300) % 12
        coordinates = rng.uniform([48, 2], [48.5, 2.7], size=(300, 2))
        past_items = rng.integers(300, size=(users, 6))
        user = rng.integers(users, size=rows)
        click_index = rng.integers(6, size=rows)
        clicked = rng.integers(2, size=rows)
        relevant_item = past_items[user, click_index]
        negative_item = (
            past_items[user, (click_index + rng.integers(1, 6, size=rows)) % 6]
            if signal == "place"
            else rng.integers(300, size=rows)
        )
        item = tags[np.where(clicked, relevant_item, negative_item)] + 12 * rng.integers(25, size=rows)
        frame = pd.DataFrame({"user": user, "item": item, "step": 6, "clicked": clicked})
        items = pd.DataFrame({"item": np.arange(300), "tags": [f"tag{tag} all" for tag in tags]})
        if signal == "place":
            frame[["lat", "lon"]] = coordinates[relevant_item] + rng.normal(0, 0.003, (rows, 2))
            items[["latitude", "longitude"]] = coordinates
        history = pd.DataFrame(
            {
                "user": np.repeat(np.arange(users), 6),
                "item": past_items.ravel(),
                "step": np.tile(range(6), users),
            }
        )
        tables = {
            "history": {"path": history, "on": "user", "time": "step"},
            "items": {"path": items, "on": "item"},
        }
        task_keys = {"kind": "ctr", "target": "clicked", "metric": "auc", "time": "step", "time_per": "user"}
        task_keys |= {
            "categorical": ["user", "item"],
            "tables": tables,
            "operators": ["codes", "behaviour"],
            "folds": 2,
        }
        return podium.Task(train=frame[1000:], **task_keys | keys), frame[:1000]

    return make_task
