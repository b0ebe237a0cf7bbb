"""Live events on loopback: the delay until an answer changes, the write rate, scoring p99, and durability.

    python bench/speed/events.py DIRECTORY [--events 100000 5000000] [--rate 5000] [--kills 20]

The model is trained on history_scale.py's task with 100,000 events, and then refreshed with more cards up to
each size. The bundles are built in DIRECTORY once, and each measurement serves a copy.
"""

import argparse
import itertools
import multiprocessing
import os
import shutil
import signal
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
from history_scale import DAY_COUNT, START, TRANSACTIONS_PER_CARD, generate_ids, write_task
from serving_load import generate_load
from serving_setup import build_row_requests, parse_port

import podium
from podium.arrays import Rows, take_rows
from podium.bundle import build_request
from podium.errors import PodiumError
from podium.task import load_task
from podium_serve.client import Client
from podium_serve.events.compaction import compact_log
from podium_serve.local import LocalServer, serving

TRAINING_CARD_COUNT = 1000
WRITE_TOKEN = "benchmark"
TABLE = "transactions"
END = START + np.timedelta64(DAY_COUNT, "D")
PROBE_COUNT = 40
SCORING_RATE = 100


def generate_events(cards: np.ndarray, seconds: np.ndarray, seed: int) -> pd.DataFrame:
    """Return a transaction for each of `cards`, at `seconds` after `START`."""
    rng = np.random.default_rng(seed)
    count = len(cards)
    columns = {
        "card_id": cards,
        "merchant_id": rng.choice(generate_ids("M", TRAINING_CARD_COUNT), count),
        "purchased": START + seconds.astype("m8[s]"),
        "amount": rng.exponential(20, count).round(2),
        "installments": rng.integers(12, size=count),
        "authorized": rng.choice(np.array(["Y", "N"], object), count, p=[0.9, 0.1]),
        "category": rng.choice(np.array(list("ABC"), object), count),
        "city_id": rng.integers(300, size=count),
    }
    return pd.DataFrame(columns)


def generate_new_events(cards: np.ndarray, seed: int) -> pd.DataFrame:
    """Return a transaction for each of `cards`, in the hour after the stored ones end."""
    seconds = DAY_COUNT * 86_400 + np.random.default_rng(seed).integers(3600, size=len(cards))
    return generate_events(cards, seconds, seed)


def build_bundle(directory: Path, event_count: int) -> Path:
    """Return a bundle in `directory` that stores `event_count` events, and build it if it does not exist."""
    if not (directory / "run/result.json").exists():
        directory.mkdir(parents=True, exist_ok=True)
        write_task(directory, TRAINING_CARD_COUNT)
        keys = {"models": ["lightgbm"], "trials": 1, "folds": 3, "exclude": ["search", "autocross"]}
        podium.run(load_task(directory).with_keys(**keys), 600, directory / "run", cores=1, quiet=True)
    if not (bundle := directory / str(event_count)).exists():
        partial_bundle = shutil.copytree(
            directory / "run/model", tempfile.mkdtemp(dir=directory), dirs_exist_ok=True
        )
        if added_count := event_count - TRAINING_CARD_COUNT * TRANSACTIONS_PER_CARD:
            rng = np.random.default_rng(0)
            # One known card passes the key check.
            cards = generate_ids("C", event_count // TRANSACTIONS_PER_CARD)[TRAINING_CARD_COUNT - 1 :]
            seconds = rng.integers(DAY_COUNT * 86_400, size=added_count)
            podium.load(partial_bundle).refresh(
                {TABLE: generate_events(rng.choice(cards, added_count), seconds, 0)}
            )
        Path(partial_bundle).rename(bundle)
    return bundle


@contextmanager
def copy_bundle(bundle: Path) -> Iterator[Path]:
    """Yield a temporary copy of `bundle` beside it. Podium never writes to a file in place, so links do."""
    with tempfile.TemporaryDirectory(dir=bundle.parent) as directory:
        yield shutil.copytree(bundle, Path(directory) / "cards", copy_function=os.link)


@contextmanager
def serve_events(bundle: Path, compact_seconds: float) -> Iterator[LocalServer]:
    """Serve `bundle` with one worker that accepts events."""
    env = os.environ | {"PODIUM_WRITE_TOKEN": WRITE_TOKEN}
    with serving(bundle, "--accept-events", "--compact-seconds", compact_seconds, env=env) as server:
        yield server


def build_queries(bundle: Path, cards: np.ndarray) -> Rows:
    """Return a request to `bundle` for each of `cards`, after all new events."""
    frame = pd.DataFrame({"id": 0, "card_id": cards, "cutoff": END + np.timedelta64(2, "h"), "tier": 1})
    return build_request(podium.load(bundle).manifest, frame)


def write_events(
    address: str, cards: np.ndarray, batch_size: int, rate: float, seconds: float, seed: int
) -> float:
    """Append up to `rate` events a second for `cards` during `seconds`, and return the acknowledged rate."""
    events = generate_new_events(np.random.default_rng(seed).choice(cards, int(rate * seconds)), seed)
    with Client(address, "cards", write_token=WRITE_TOKEN) as client:
        start_time = time.perf_counter()
        for count in range(0, len(events), batch_size):
            time.sleep(max(start_time + count / rate - time.perf_counter(), 0))
            client.append_events(TABLE, events[count : count + batch_size])
            if (elapsed := time.perf_counter() - start_time) > seconds:
                break
    return min(count + batch_size, len(events)) / elapsed


def measure_delays(client: Client, cards: np.ndarray, queries: Rows) -> tuple[np.ndarray, int]:
    """Return the ms from sending one event to receiving the next answer, and how many answers changed."""
    events = generate_new_events(cards[:PROBE_COUNT], 1).assign(
        amount=500.0, purchased=END + np.timedelta64(90, "m")
    )
    delays = []
    changed_count = 0
    for index in range(PROBE_COUNT):
        query = take_rows(queries, slice(index, index + 1))
        before = client.score(query)["prediction"]
        start_time = time.perf_counter()
        client.append_events(TABLE, events[index : index + 1])
        changed_count += (client.score(query)["prediction"] != before).item()
        delays.append(1000 * (time.perf_counter() - start_time))
        time.sleep(0.023)
    return np.array(delays), changed_count


def measure_size(
    bundle: Path, event_count: int, options: argparse.Namespace, pool: ProcessPoolExecutor
) -> None:
    """Print the figures of `bundle`, which stores `event_count` events. `pool` runs the writer."""
    cards = generate_ids("C", event_count // TRANSACTIONS_PER_CARD)
    # The probed cards get no other events, and each scored card is likely to get some.
    probed_cards, active_cards = cards[:PROBE_COUNT], cards[PROBE_COUNT:5000]
    messages = build_row_requests(bundle, "cards", build_queries(bundle, active_cards[:512]))
    with copy_bundle(bundle) as copy, serve_events(copy, options.compact_seconds) as server:
        port = parse_port(server.address)
        arguments = server.address, active_cards, options.batch_size
        pool.submit(int).result()
        usual = generate_load(port, messages, options.seconds, connections=1, rate=SCORING_RATE)
        writer = pool.submit(write_events, *arguments, options.rate, options.seconds + 3, 2)
        time.sleep(0.5)
        loaded = generate_load(port, messages, options.seconds, connections=1, rate=SCORING_RATE)
        with server.client(write_token=WRITE_TOKEN) as client:
            delays, changed_count = measure_delays(client, probed_cards, build_queries(bundle, probed_cards))
        rate = writer.result()
        max_rate = pool.submit(write_events, *arguments, 20 * options.rate, 1, 3).result()
        compaction_count = len(server.get_events("compacted"))
    with copy_bundle(bundle) as copy:
        start_time = time.perf_counter()
        podium.load(copy).refresh({TABLE: generate_new_events(cards[:10], 4)})
        refresh_seconds = time.perf_counter() - start_time
    p50s, p99s = (
        [result.compute_percentile_ms(percent) for result in (usual, loaded)] for percent in (50, 99)
    )
    print(
        f"{event_count:,} stored events, writing {rate:,.0f} a second in batches of {options.batch_size} "
        f"(at most {max_rate:,.0f}), {compaction_count} compactions\n"
        f"  event to next answer: median {np.median(delays):.1f} ms, maximum {delays.max():.1f} ms; "
        f"{changed_count} of {PROBE_COUNT} answers changed\n"
        f"  scoring p50 {p50s[0]:.1f} to {p50s[1]:.1f} ms, p99 {p99s[0]:.1f} to {p99s[1]:.1f} ms "
        f"({p99s[1] / p99s[0]:.2f} times), statuses {dict(loaded.statuses)}\n"
        f"  batch refresh of 10 events: {refresh_seconds:.2f} s",
        flush=True,
    )


def count_lost_batches(bundle: Path, kill_count: int) -> tuple[int, int]:
    """Kill `kill_count` servers of `bundle` during writes, and count the lost and acknowledged batches."""

    rng = np.random.default_rng(0)
    numbers = itertools.count()
    acknowledged_cards = []

    def write_until_killed(server: LocalServer) -> None:
        with server.client("cards", write_token=WRITE_TOKEN, timeout=2) as client, suppress(PodiumError):
            for number in numbers:
                client.append_events(TABLE, generate_new_events(np.full(10, f"new {number}", object), number))
                acknowledged_cards.append(f"new {number}")

    with copy_bundle(bundle) as copy:
        writers = []
        for index in range(kill_count):
            with serve_events(copy, 3600) as server:
                writers.append(threading.Thread(target=write_until_killed, args=[server]))
                previous_count = len(acknowledged_cards)
                writers[-1].start()
                while len(acknowledged_cards) == previous_count and writers[-1].is_alive():
                    time.sleep(0.01)
                time.sleep(rng.uniform(0.1, 0.3))
                server.process.send_signal(signal.SIGSTOP)
                os.kill(server.get_events("loaded")[0]["pid"], signal.SIGKILL)
                server.process.kill()
            if index % 5 == 4:
                compact_log(copy)
        for writer in writers:
            writer.join()
        compact_log(copy)
        step = podium.load(copy).steps[0]
        counts = np.bincount(step.database.get_table(TABLE).columns["card_id"].array)
        stored = dict(zip(step.database.get_table(TABLE).columns["card_id"].labels, counts, strict=True))
    return sum(stored.get(card) != 10 for card in acknowledged_cards), len(acknowledged_cards)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--events", type=int, nargs="*", default=[100_000, 5_000_000])
    parser.add_argument("--rate", type=float, default=5000, help="events per second")
    parser.add_argument("--batch-size", type=int, default=250, help="events per call")
    parser.add_argument("--seconds", type=float, default=5, help="duration of each scoring load")
    parser.add_argument("--compact-seconds", type=float, default=60)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        for event_count in options.events:
            measure_size(build_bundle(options.directory, event_count), event_count, options, pool)
    if options.kills:
        lost_count, total_count = count_lost_batches(build_bundle(options.directory, 100_000), options.kills)
        print(f"{options.kills} kills lost {lost_count} of {total_count} acknowledged batches")
