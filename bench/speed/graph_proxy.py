"""How well each proxy's ranking of the families agrees with full training, and its speed-up.

    python bench/speed/graph_proxy.py TASK... [--folds 3]

Full training fits one network of each family on each of `--folds` splits, at full width and epochs on the
whole graph. A proxy uses as many splits. All rank by Brier score. Their agreement is Kendall's tau.
"""

import argparse
from functools import partial

import numpy as np

from podium.effort import Effort
from podium.task import load_task
from podium_graph.architectures import PROXY_FAMILIES, find_unsuitable_reason
from podium_graph.domain import GraphDomain
from podium_graph.examples import require_node_examples
from podium_graph.networks.proxy_evaluation import FULL_TRAINING, PROXIES, ProxyEvaluator
from podium_graph.networks.proxy_selection import Calibration


def compare_rankings(task: str, fold_count: int) -> None:
    """Print each proxy's tau and speed-up on `task`, against full training on `fold_count` splits."""
    examples = require_node_examples(GraphDomain().load_examples(load_task(task), Effort()))
    families = [name for name in PROXY_FAMILIES if not find_unsuitable_reason(examples, name)]
    create_evaluator = partial(ProxyEvaluator, examples, np.arange(len(examples)), Effort())
    # The first training of a family loads its kernels, which is no part of either time.
    create_evaluator(1, PROXIES[0]).evaluate_families(families)
    reference = create_evaluator(fold_count, FULL_TRAINING).evaluate_families(families)
    print(task, *(f"{candidate.family} {candidate.error:.4f}" for candidate in reference), sep="\n  ")
    for proxy in PROXIES:
        proxied = create_evaluator(fold_count, proxy).evaluate_families(families)
        result = Calibration.from_candidates(proxy.name, proxied, reference)
        print(f"  {proxy.name} proxy: tau {result.tau:.2f}, {result.speed_up:.1f} times faster", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--folds", type=int, default=3)
    options = parser.parse_args()
    for task in options.tasks:
        compare_rankings(task, options.folds)
