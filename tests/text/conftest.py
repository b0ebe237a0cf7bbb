"""Generated texts with planted signals."""

import numpy as np
import pandas as pd
import pytest

import podium

_SYLLABLES = ["ba", "ko", "mi", "ru", "ta", "zo", "fu", "po"]
WORDS = [a + b + "k" for a in _SYLLABLES for b in _SYLLABLES]


def _make_pairs(row_count, seed=0):
    """Two questions are duplicates if they differ in one word, unless that word is "red"."""
    rng = np.random.default_rng(seed)
    records = []
    for row in range(row_count):
        first = rng.choice(WORDS, 6, replace=False).tolist()
        kind = rng.choice(["same", "other", "red"], p=[0.5, 0.25, 0.25])
        second = list(first)
        for index in rng.choice(6, 4 if kind == "other" else 1, replace=False):
            second[index] = (
                "red"
                if kind == "red"
                else rng.choice(WORDS if kind == "other" else ["big", "old", "new", "wet"])
            )
        texts = rng.permutation([f"What is {' '.join(words)}?" for words in (first, second)])
        records.append((row, *texts, int(kind == "same")))
    return pd.DataFrame(records, columns=["id", "a", "b", "same"])


def _make_reviews(row_count, seed=0, chinese=False):
    """One word among the noise determines the label."""
    rng = np.random.default_rng(seed)
    noise = [chr(0x5E00 + index) for index in range(60)] if chinese else WORDS
    # In Chinese only the order of the two characters is informative.
    cue_words = (
        [["故事"], ["事故"], ["天气"]] if chinese else [["loved", "loving"], ["hated", "hates"], ["slept"]]
    )
    moods = rng.integers(3, size=row_count)
    texts = [rng.permutation([*rng.choice(noise, 7), rng.choice(cue_words[mood])]) for mood in moods]
    text = [("" if chinese else " ").join(words) for words in texts]
    return pd.DataFrame(
        {"id": range(row_count), "review": text, "mood": np.array(["glad", "sad", "bored"])[moods]}
    )


@pytest.fixture(scope="session")
def make_pairs():
    return _make_pairs


@pytest.fixture(scope="session")
def make_reviews():
    return _make_reviews


@pytest.fixture(scope="session")
def make_pair_task():
    def make_task(train=None, **keys):
        train = _make_pairs(400) if train is None else train
        defaults = {"id": "id", "target": "same", "metric": "logloss", "text_pairs": [("a", "b")]}
        return podium.Task(train=train, **defaults | keys)

    return make_task
