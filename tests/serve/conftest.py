import os
from pathlib import Path

import pytest

from podium_serve.local import serving
from serve.probing import open_stub, write_bundle


@pytest.fixture(scope="session")
def env(tmp_path_factory):
    """An environment in which the probe plugin is installed."""
    site = tmp_path_factory.mktemp("site")
    (info := site / "serving_probe-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: serving-probe\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[podium]\nprobe = serving_probe\n")
    inherited_paths = filter(None, [os.environ.get("PYTHONPATH")])
    path = os.pathsep.join(map(str, [site, Path(__file__).parent / "plugin", *inherited_paths]))
    return {name: value for name, value in os.environ.items() if name != "PODIUM_TOKEN"} | {
        "PYTHONPATH": path
    }


@pytest.fixture(scope="session")
def server(tmp_path_factory, env):
    """A shared server, for tests that do not change its state."""
    bundle = write_bundle(tmp_path_factory.mktemp("models") / "probe")
    limits = ["--max-rows", 3000, "--max-bytes", 100_000, "--max-queue", 16, "--max-streams", 2]
    with serving(bundle, "--metrics-port", 0, "--http-port", 0, "--log-requests", *limits, env=env) as server:
        yield server


@pytest.fixture
def stub(server):
    with open_stub(server) as stub:
        yield stub
