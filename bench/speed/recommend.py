"""Retrieval's speed, memory and latency.

    python bench/speed/recommend.py race TASK --peer-python PYTHON_WITH_IMPLICIT
    python bench/speed/recommend.py scale [--clicks 10000000 --items 500000]
    python bench/speed/recommend.py latency RUN QUERIES

`race` builds the click graphs of all retrieving sources, and retrieves and fuses their candidates for every
user, on one thread. The content graph does not depend on clicks, so only its walks are timed. implicit's
cosine item-KNN does the same with one graph. Both start from numbered clicks, return as many items, and
are timed in CPU seconds. `scale` writes a generated task and runs it.
"""

import argparse
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from timeit import repeat

import numpy as np
import pandas as pd
from footprint import measure_run

import podium
from podium.arrays import take_rows
from podium.bundle import build_request
from podium.effort import Effort
from podium.task import load_task
from podium_recommend.data.click_log import ClickLog
from podium_recommend.domain import RecommendDomain
from podium_recommend.retrieval.index import GraphWalker, ItemIndex
from podium_recommend.retrieval.rank_fusion import fuse_rankings, retrieve_candidates
from podium_recommend.sources import CLICK, Route, build_graphs, find_sources

NEIGHBOR_COUNT = 100

PEER_SCRIPT = f"""
import sys, time, timeit, warnings
import numpy as np, scipy.sparse
from implicit.nearest_neighbours import CosineRecommender
warnings.simplefilter("ignore")
users, items = np.load(sys.argv[1])
def fit_and_recommend():
    user_items = scipy.sparse.csr_matrix((np.ones(len(users)), (users, items)))
    model = CosineRecommender(K={NEIGHBOR_COUNT}, num_threads=1)
    model.fit(user_items, show_progress=False)
    model.recommend(np.arange(user_items.shape[0]), user_items, N=int(sys.argv[2]))
print(min(timeit.repeat(fit_and_recommend, timer=time.process_time, number=1, repeat=int(sys.argv[3]))))
"""


def benchmark_retrieval(options):
    """Print the seconds that Podium and implicit take to build their graphs and retrieve for all users."""
    # An expired deadline limits this to the rounds that measure the quotas. It also compiles the kernels.
    effort = Effort(deadline=0)
    step = RecommendDomain().examples(load_task(options.task), effort).retrieval
    plan, log = step.config.plan, step.index.clicks
    all_users = np.arange(log.shape[0])
    retrieving = {name for route in plan.routes if route.retrieves for name in route.path}
    sources = find_sources(sorted(retrieving & step.index.graphs.keys()), effort.registry)

    def index_clicks():
        clicks = ClickLog.from_arrays(log.users, log.items, log.times, log.shape, log.median_gap)
        return clicks, clicks.get_history(all_users, np.full(len(all_users), np.nan))

    def retrieve_from_all_sources():
        clicks, history = index_clicks()
        index = replace(step.index, clicks=clicks, graphs=step.index.graphs | build_graphs(sources, clicks))
        walker = replace(step, index=index).build_walker(history, step.users)
        fuse_rankings(walker, plan, step.item_scale, retrieve_candidates(walker, plan, step.item_scale))

    def retrieve_from_one_source():
        clicks, history = index_clicks()
        graph = replace(CLICK.build, neighbours=NEIGHBOR_COUNT)(clicks)
        route = Route("click", ("click",), "all", True)
        walker = GraphWalker(ItemIndex(clicks, {"click": graph}, {}), history)
        walker.retrieve_top_k(route, plan.candidate_count, allows_repeats=False)

    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory) / "clicks.npy", [log.users, log.items])
        arguments = [path, str(plan.candidate_count), str(options.repeats)]
        peer_seconds = float(subprocess.check_output([options.peer_python, "-c", PEER_SCRIPT, *arguments]))
    print(f"implicit: {peer_seconds:.3f} s")
    jobs = {
        f"all {len(plan.quotas)} sources": retrieve_from_all_sources,
        "one source": retrieve_from_one_source,
    }
    for label, retrieve in jobs.items():
        seconds = min(repeat(retrieve, timer=time.process_time, number=1, repeat=options.repeats))
        print(f"Podium, {label}: {seconds:.3f} s, {peer_seconds / seconds:.2f} times implicit's speed")


def benchmark_scale(options):
    """Print the time and memory of a run on generated users, who each click 20 items near a popular one."""
    rng = np.random.default_rng(0)
    click_count = options.clicks
    users = np.arange(click_count) // 20
    center_items = (options.items * rng.random(users[-1] + 1) ** 2).astype(int)
    items = (center_items[users] + rng.laplace(0, 100, click_count).astype(int)) % options.items
    times = rng.uniform(0, 3e6, len(center_items))[users] + 60 * (np.arange(click_count) % 20)
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        pd.DataFrame({"user": users, "item": items, "time": times}).to_parquet(directory / "clicks.parquet")
        pd.DataFrame({"user": np.arange(1000)}).to_parquet(directory / "queries.parquet")
        keys = {"kind": "recommend", "train": "clicks.parquet", "test": "queries.parquet", "time": "time"}
        lines = [f'{key} = "{value}"' for key, value in keys.items()]
        (directory / "task.toml").write_text("\n".join([*lines, 'metric = "ndcg@50"', "allow_seen = false"]))
        limits = ["--budget", "600", "--trials", "1", "--cores", str(options.cores)]
        print(f"{click_count:,} clicks:", measure_run(directory, "--out", directory / "run", *limits))


def benchmark_latency(options):
    """Print the median and p99 latency of one query to the bundle of `options.run`."""
    bundle = podium.load(options.run, threads=1)
    rows = build_request(bundle.manifest, pd.read_csv(options.queries).head(1100))
    seconds = []
    for index in range(len(next(iter(rows.values())))):
        row = take_rows(rows, slice(index, index + 1))
        start_time = time.perf_counter()
        bundle.score(row)
        seconds.append(time.perf_counter() - start_time)
    median, p99 = 1000 * np.quantile(seconds[len(seconds) // 11 :], [0.5, 0.99])
    print(f"One list: median {median:.2f} ms, p99 {p99:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    race_parser, scale_parser, latency_parser = map(commands.add_parser, ("race", "scale", "latency"))
    race_parser.set_defaults(job=benchmark_retrieval)
    race_parser.add_argument("task")
    race_parser.add_argument("--repeats", type=int, default=3)
    race_parser.add_argument(
        "--peer-python", required=True, help="an interpreter with implicit: see bench/README.md"
    )
    scale_parser.set_defaults(job=benchmark_scale)
    scale_parser.add_argument("--clicks", type=int, default=10_000_000)
    scale_parser.add_argument("--items", type=int, default=500_000)
    scale_parser.add_argument("--cores", type=int, default=2)
    latency_parser.set_defaults(job=benchmark_latency)
    latency_parser.add_argument("run")
    latency_parser.add_argument("queries")
    arguments = parser.parse_args()
    arguments.job(arguments)
