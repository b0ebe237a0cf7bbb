"""Roll-outs under load on loopback: a 10% canary, a shadow that scores and one that fails, and roll-backs.

    python bench/speed/rollouts.py [--seconds 3]

Every reply is compared with LightGBM's prediction for the version that it names.
"""

import argparse
import json
import math
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np
from serving_load import generate_load
from serving_setup import build_model, build_row_requests, parse_port, read_prediction

from podium_serve.local import LocalServer, serving
from podium_serve.wire.messages import InferResponse

POLL_SECONDS = 0.05


def write_rollout(directory: Path, text: str) -> None:
    """Replace the rollout.toml of the model `directory` with `text`."""
    (directory / ".rollout").write_text(text)
    (directory / ".rollout").replace(directory / "rollout.toml")


def measure_rollout(
    server: LocalServer, directory: Path, label: str, texts: list[str], seconds: float
) -> None:
    """Load `server` for `seconds`, while the model `directory` moves through the roll-outs `texts`."""
    answers = {path.parent.name: np.load(path) for path in directory.glob("*/answers.npy")}
    versions = Counter[str]()
    wrong_count = 0

    def check_reply(index: int, reply: bytes) -> None:
        nonlocal wrong_count
        versions[version := InferResponse.FromString(reply).model_version] += 1
        wrong_count += not math.isclose(read_prediction(reply), answers[version][index], abs_tol=1e-9)

    route_count = len(server.get_events("routed"))
    write_rollout(directory, texts[0])
    while len(server.get_events("routed")) == route_count:
        time.sleep(POLL_SECONDS)
    messages = build_row_requests(directory / "1", directory.name)
    for index, text in enumerate(texts[1:], 1):
        threading.Timer(seconds * index / len(texts), write_rollout, [directory, text]).start()
    result = generate_load(parse_port(server.address), messages, seconds, on_reply=check_reply)
    shares = ", ".join(
        f"{version}: {count / versions.total():.1%}" for version, count in sorted(versions.items())
    )
    print(
        f"{label:<16}{versions.total():>7,} calls, {result.statuses.total() - versions.total()} failed, "
        f"{wrong_count} wrong, p99 {result.compute_percentile_ms(99):.1f} ms; by version {shares}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="duration of each load")
    seconds = parser.parse_args().seconds
    with tempfile.TemporaryDirectory() as root:
        directory = Path(root, "model")
        for version in (1, 2, 3):
            build_model(directory / str(version), 50, seed=version)
        # Version 3 requires an input that no request has, so it fails every request as a shadow.
        manifest = json.loads((directory / "3/manifest.json").read_text())
        manifest["inputs"].append(manifest["inputs"][0] | {"name": "absent"})
        (directory / "3/manifest.json").write_text(json.dumps(manifest))
        scenarios = {
            "10% canary": ["default = 1\ncanary = {2 = 0.1}"],
            "shadow": ["default = 1\nshadow = 2"],
            "failing shadow": ["default = 1\nshadow = 3"],
            "roll-backs": ["default = 2", "default = 1"] * 2,
        }
        with serving(root, "--poll-seconds", POLL_SECONDS) as server:
            for label, texts in scenarios.items():
                measure_rollout(server, directory, label, texts, seconds)


if __name__ == "__main__":
    main()
