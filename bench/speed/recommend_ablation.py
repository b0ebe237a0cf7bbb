"""The contribution of each component of the debiasing pipeline, on held-out clicks.

    python bench/speed/recommend_ablation.py TASK

Each line trains the item-to-item ranker on two folds of users, and scores all of their held-out clicks.
"""

import argparse
from dataclasses import replace

import numpy as np

from podium.effort import Effort
from podium.models import Data
from podium.task import load_task
from podium_recommend import metrics
from podium_recommend.domain import POSITIVE_WEIGHT, RecommendDomain
from podium_recommend.rankers.item_pairs import ItemPairs
from podium_recommend.sources import find_sources

CONTEST_BOOST = 2.43


def predict_out_of_fold(examples, weight=None, **settings):
    """Return [examples, 1] click probabilities from `ItemPairs` with `settings`, on two folds of users."""
    x = np.column_stack([examples.columns[name] for name in examples.roles])
    weight = examples.fit_weight if weight is None else weight
    fold_rows = [np.flatnonzero(examples.group % 2 == half) for half in (0, 1)]
    folds = [Data(x[rows], [], examples.target[rows], weight[rows], rows, examples) for rows in fold_rows]
    probabilities = np.empty((len(examples), 1))
    for train, valid in (folds, folds[::-1]):
        trained = ItemPairs().fit(train, None, {**ItemPairs.defaults, "links": 15, **settings}, Effort())
        probabilities[valid.rows] = 1 / (1 + np.exp(-trained.predict(valid)))
    return probabilities


def print_scores(label, examples, probabilities, boost=CONTEST_BOOST):
    """Print the NDCG of `probabilities` on all items and on the rarer half, with rare items' `boost`."""
    step = examples.retrieval
    rows = np.arange(len(examples))
    step = replace(step, config=replace(step.config, adjustment=replace(step.config.adjustment, boost=boost)))
    full, half = (
        replace(examples, steps=[step], metric=replace(metric, k=examples.metric.k)).judge(rows)(
            probabilities
        )
        for metric in (metrics.NDCG, metrics.NDCG_HALF)
    )
    print(f"{label:32} full {full:.4f}  half {half:.4f}", flush=True)


def main(path):
    task = load_task(path).with_keys(rare_boost=1, rare_weight=6.5, settings={"item_pairs": {"links": 15}})
    examples = RecommendDomain().load_examples(task, Effort())
    probabilities = predict_out_of_fold(examples)
    print_scores("everything", examples, probabilities)
    print_scores("no adjustment", examples, probabilities, boost=1)
    print_scores(
        "no weighted loss",
        examples,
        predict_out_of_fold(examples, np.where(examples.target, POSITIVE_WEIGHT, 1)),
    )
    print_scores("mean for max", examples, predict_out_of_fold(examples, aggregate="mean"))
    print_scores("two links", examples, predict_out_of_fold(examples, links=2))
    print_scores("no crosses", examples, predict_out_of_fold(examples, crosses=0))
    one_hop_sources = [
        name for name, source in find_sources(None, Effort().registry).items() if not source.path
    ]
    examples = RecommendDomain().load_examples(task.with_keys(candidate_sources=one_hop_sources), Effort())
    print_scores("no walks", examples, predict_out_of_fold(examples))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task")
    main(parser.parse_args().task)
