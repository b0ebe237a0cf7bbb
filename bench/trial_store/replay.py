"""replay.py STORE: learns the order of a portfolio from a trial store, and measures it on left-out tables.

A policy trains candidates in its order until its time runs out, and blends them on their out-of-fold
predictions. Its result is the blend's test error, relative to that of the blend of all candidates. Time is
counted in multiples of the table's median candidate, so that tables of all sizes have equal weight.
"""

import argparse
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import nnls
from store import StoredTable, load_store

from podium.arrays import Array
from podium.engine.ensemble.objective import make_objective
from podium.engine.ensemble.weights import fit_bagged_weights, fit_greedy_weights
from podium.engine.search.trial_queue import MAX_PROMOTION, MIN_COMPARED_MODELS

BUDGETS = (3, 6, 12, 24)
BASELINE = "lightgbm-base"
"""It runs first on every table, since it applies to all and needs no compilation."""
MIN_LARGE_ROWS = 2000
OTHER_GROUP_WEIGHT = 0.3
"""The weight of a table of another size or type, when an order is learnt for a group."""
MAX_ORDER_LENGTH = 14
SIMPLEX_PENALTY = 100


class TableReplay:
    """Blends subsets of one table's trials.

    Attributes:
        group: The table's size and type, on which a learnt order may depend.
        costs: The time of each candidate, relative to the median.
    """

    def __init__(self, table: StoredTable) -> None:
        examples = table.examples
        self._table = table
        self._names = list(table.trials)
        self._predictions = np.stack([trial.predictions for trial in table.trials.values()]).astype(float)
        rows = table.split.validated
        size = "large" if len(rows) >= MIN_LARGE_ROWS else "small"
        self.group = size, "classes" if examples.classes else "regression"
        median = np.median([trial.seconds for trial in table.trials.values()])
        self.costs = {name: trial.seconds / median for name, trial in table.trials.items()}
        target = examples.target[rows]
        target = np.eye(examples.width)[target.astype(int)] if examples.width > 1 else target[:, None]
        residuals = (self._predictions[:, rows] - target).reshape(len(self._names), -1)
        self._gram = residuals @ residuals.T / np.square(residuals).sum(axis=1).min()
        self._test_loss = make_objective(examples, table.split.parity_rows)
        self._test_predictions = self._predictions[:, table.split.parity_rows]
        self._blend = cache(self._blend_subset)
        self._min_loss = self._blend(frozenset(self._names))[0]

    def compute_regret(self, names: Sequence[str]) -> float:
        """Return the log of the test loss of a blend of `names`, relative to that of all candidates."""
        return math.log(self._blend(frozenset(names).intersection(self.costs))[0] / self._min_loss)

    def replay_order(self, order: Sequence[str], budget: float, *, promote: bool = False) -> float:
        """Return the regret of the candidates of `order` that fit in `budget`. The first always runs.

        With `promote`, a model's candidates move forward with its weight, as in the `TrialQueue`.
        """
        names: list[str] = []
        pending = [name for name in order if name in self.costs]
        while pending:
            is_promoted = (
                promote and len({self._table.trials[name].model for name in names}) >= MIN_COMPARED_MODELS
            )
            weights = self._blend(frozenset(names))[1] if is_promoted else Counter()
            name = min(
                pending,
                key=lambda name: (
                    order.index(name) * (1 - MAX_PROMOTION * weights[self._table.trials[name].model])
                ),
            )
            pending.remove(name)
            if not names or self.costs[name] <= budget:
                names.append(name)
                budget -= self.costs[name]
        return self.compute_regret(names)

    def replay_blend(self, fit_weights: Callable[..., Array]) -> float:
        """Return the test loss of all candidates, weighted by a function like `fit_greedy_weights`."""
        rows = self._table.split.validated
        weights = fit_weights(self._predictions[:, rows], make_objective(self._table.examples, rows))
        return self._test_loss(np.tensordot(weights, self._test_predictions, 1))

    def _blend_subset(self, names: frozenset[str]) -> tuple[float, Counter[str]]:
        """Return the test loss of a blend of `names`, and the weight of each model."""
        # Least squares on the simplex scores as greedy selection does, and is a thousand times as fast.
        indexes = sorted(map(self._names.index, names))
        gram = self._gram[np.ix_(indexes, indexes)] + 1e-6 * np.eye(len(indexes)) + SIMPLEX_PENALTY
        factor = np.linalg.cholesky(gram)
        weights = nnls(factor.T, np.linalg.solve(factor, np.full(len(indexes), SIMPLEX_PENALTY)))[0]
        weights /= weights.sum()
        weight_by_model: Counter[str] = Counter()
        for index, weight in zip(indexes, weights.tolist(), strict=True):
            weight_by_model[self._table.trials[self._names[index]].model] += weight
        return self._test_loss(np.tensordot(weights, self._test_predictions[indexes], 1)), weight_by_model


def learn_order(tables: Sequence[TableReplay], group: tuple[str, str] | None) -> list[str]:
    """Return candidates by greedy gain per second on `tables`, favoring those of `group` if it is given."""
    weights = np.array(
        [OTHER_GROUP_WEIGHT ** np.not_equal(table.group, group or table.group).sum() for table in tables]
    )
    costs = pd.DataFrame([table.costs for table in tables])
    # A candidate that few tables have would be chosen by their noise.
    mean_costs = costs.loc[:, costs.count() >= len(tables) / 4].mean()
    order = [BASELINE]

    def compute_gain_rate(name: str) -> float:
        has_candidate = np.array([name in table.costs for table in tables])
        gains = [table.compute_regret(order) - table.compute_regret([*order, name]) for table in tables]
        # The square root keeps one table with a large gain from deciding the order.
        damped = np.sign(gains) * np.sqrt(np.abs(gains))
        return np.average(damped[has_candidate], weights=weights[has_candidate]) / np.sqrt(mean_costs[name])

    while len(order) < MAX_ORDER_LENGTH:
        order.append(max(mean_costs.index.difference(order), key=compute_gain_rate))
    return order


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("--order", action="append", default=[], help="comma-separated candidates to compare")
    parser.add_argument(
        "--learn", action="store_true", help="also learn orders, leaving out each table in turn"
    )
    parser.add_argument("--blends", action="store_true", help="also compare bagged with greedy selection")
    options = parser.parse_args()
    tables = [TableReplay(table) for table in load_store(options.store).values() if BASELINE in table.trials]
    rows = []
    for table in tables:
        others = [other for other in tables if other is not table]
        orders = {f"order {index + 1}": text.split(",") for index, text in enumerate(options.order)}
        if options.learn:
            orders["learnt, left out"] = learn_order(others, None)
            orders["learnt by group, left out"] = learn_order(others, table.group)
        rows += [
            (
                policy + ", promoted" * promote,
                budget,
                100 * table.replay_order(order, budget, promote=promote),
            )
            for policy, order in orders.items()
            for budget in BUDGETS
            for promote in (False, True)
        ]
    regrets = pd.DataFrame(rows, columns=["policy", "budget", "regret"])
    print(f"Regret in percent, over {len(tables)} tables")
    print(regrets.pivot_table("regret", "policy", "budget", ["mean", "median", "sem"]).round(2).to_string())
    for group in (None, *sorted({table.group for table in tables})) if options.learn else ():
        print(group or "All tables", ",".join(learn_order(tables, group)))
    if options.blends:
        ratios = [
            table.replay_blend(fit_bagged_weights) / table.replay_blend(fit_greedy_weights)
            for table in tables
        ]
        print(f"Loss of bagged over greedy selection: {np.exp(np.log(ratios).mean()):.4f}")


if __name__ == "__main__":
    main()
