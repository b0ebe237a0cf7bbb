"""Small synthetic tasks, and helpers that run them independently of the clock."""

import json
import os
import re
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import numpy as np
import pandas as pd

import podium

COSTLY_OPERATORS = ["search", "autocross"]
RELEASED_ARCHIVES = sorted(Path(__file__).parent.glob("released/*.tar.xz"))


def extract_released_runs(directory):
    """Extract the runs that releases stored into `directory`, and return it."""
    for archive_path in RELEASED_ARCHIVES:
        with tarfile.open(archive_path) as archive:
            archive.extractall(directory, filter="data")
    return directory


def generate_customers(rows=600, seed=0):
    """Return a frame with a signal in `age` and `city`, and a binary, a multiclass and a numeric target."""
    rng = np.random.default_rng(seed)
    city = rng.integers(20, size=rows)
    age = rng.normal(40, 12, rows).round()
    signal = (age - 40) / 8 + np.sin(city * 2.0) * 1.5 + rng.normal(0, 0.5, rows)
    return pd.DataFrame(
        {
            "id": np.arange(rows) + seed * rows,
            "age": np.where(rng.random(rows) < 0.05, np.nan, age),
            "city": [f"city {number}" for number in city],
            "joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(900, size=rows), unit="D"),
            "noise": rng.normal(size=rows),
            "bought": np.where(signal > 0, "yes", "no"),
            "tier": np.array(["bronze", "gold", "silver"])[np.digitize(signal, [-1, 1])],
            "spend": np.exp(3 + signal / 2),
        }
    )


def make_customer_task(target="bought", metric="auc", rows=600, **keys):
    """Return a task on `customers`. `customers(200, seed=1)` holds the targets of its test set."""
    others = [name for name in ("bought", "tier", "spend") if name != target]
    train = generate_customers(rows).drop(columns=others)
    test = generate_customers(200, seed=1).drop(columns=[*others, target])
    return podium.Task(
        **{"train": train, "test": test, "id": "id", "target": target, "metric": metric} | keys
    )


def run_quick_task(task, out, *, budget=300, cores=1, seed=0, plugins=(), max_latency=None, **keys):
    """Run one LightGBM trial on three folds with no feature search, unless `task` or `keys` override that."""
    defaults = {"models": ["lightgbm"], "trials": 1, "folds": 3, "exclude": COSTLY_OPERATORS}
    unset = {name: value for name, value in defaults.items() if name not in task.model_fields_set}
    options = {"cores": cores, "seed": seed, "plugins": plugins, "max_latency": max_latency}
    return podium.run(task.with_keys(**unset | keys), budget, out, quiet=True, **options)


def write_task(task, directory):
    """Write `task` as task.toml and CSV files into `directory`, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    lines = []
    for name in sorted(task.model_fields_set):
        if isinstance(value := getattr(task, name), pd.DataFrame):
            value.to_csv(directory / f"{name}.csv", index=False)
            value = f"{name}.csv"
        lines.append(f"{name} = {json.dumps(value)}")
    (directory / "task.toml").write_text("\n".join(lines))
    return directory


def build_command(*arguments):
    return [sys.executable, "-m", "podium", *map(str, arguments)]


def run_cli(*arguments, **options):
    return subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=240, **options)


def start_dask_cluster(stack, directory, *worker_options):
    """Start a loopback Dask cluster that ends with `stack`. Return its address and its two workers."""
    unmanaged = {f"DASK_DISTRIBUTED__WORKER__MEMORY__{key}": "False" for key in ("TARGET", "SPILL", "PAUSE")}
    env = os.environ | unmanaged | {"DASK_TEMPORARY_DIRECTORY": str(directory)}

    def start_process(*arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", *arguments, *local]
        process = stack.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env))
        stack.callback(process.kill)
        address_matches = (
            re.search(r"(Scheduler at|Registered to): +(\S+)", line) for line in process.stderr
        )
        address = next(filter(None, address_matches))[2]
        threading.Thread(target=process.stderr.read, daemon=True).start()
        return address, process

    address, _ = start_process("scheduler", "--port", "0")
    options = ["--nthreads", "1", "--no-nanny", *worker_options]
    return address, [start_process("worker", address, *options)[1] for _ in range(2)]
