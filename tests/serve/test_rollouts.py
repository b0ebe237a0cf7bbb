"""Default versions, aliases, canaries and shadows."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from podium import InputError
from podium.manifest import Input, Manifest
from podium.output_spec import ValueOutput
from podium_serve.local import serving
from podium_serve.models.rollout import parse_rollout
from podium_serve.wire.signature import Signature
from serve.probing import (
    build_columns,
    build_raw_request,
    get_output,
    get_status,
    read_metric,
    wait_until,
    write_bundle,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    """The models at start-up. Version V predicts 300 + V, and those with `extra_inputs` are incompatible."""
    root = tmp_path_factory.mktemp("models")
    for name in ("held", "recorded", "canary", "shadow", "rollback", "invalid"):
        write_bundle(root / name / "2", scale=2)
    for name in ("held", "recorded", "canary"):
        write_bundle(root / name / "10", scale=10, extra_inputs=["z"])
    for name in ("canary", "shadow", "rollback"):
        write_bundle(root / name / "3", scale=3)
    write_bundle(root / "shadow" / "4", extra_inputs=["z"])
    (root / "recorded" / ".default-version").write_text("10")
    (root / "invalid" / "rollout.toml").write_text("defualt = 2")
    manifest_path = root / "canary" / "3" / "manifest.json"
    manifest_path.write_text(manifest_path.read_text().replace('"rmse"', '"mae"'))
    return root


@pytest.fixture(scope="module")
def server(models_directory, env):
    with serving(models_directory, "--poll-seconds", 0.05, "--metrics-port", 0, env=env) as server:
        yield server


@pytest.fixture
def set_rollout(server, models_directory):
    def write_and_wait(name, text, event="routed"):
        event_count = len(server.get_events(event))
        (models_directory / name / ".new").write_text(text)
        (models_directory / name / ".new").replace(models_directory / name / "rollout.toml")
        wait_until(lambda: any(record["model"] == name for record in server.get_events(event)[event_count:]))

    return write_and_wait


def get_version(stub, name, version=""):
    response = stub.ModelInfer(build_raw_request(build_columns(z=[0.0]), name, version))
    assert get_output(response) == [300 + int(response.model_version)]
    return int(response.model_version)


def test_incompatible_version_needs_pin_to_become_default(server, stub, models_directory, set_rollout):
    directory = models_directory / "held"
    assert (get_version(stub, "held"), get_version(stub, "held", "10")) == (2, 10)
    assert "new input 'z'" in server.get_events("incompatible")[0]["reason"]
    write_bundle(directory / "11", scale=11)
    wait_until(lambda: get_version(stub, "held") == 11)
    set_rollout("held", "default = 10")
    assert get_version(stub, "held") == 10
    assert (directory / ".default-version").read_text() == "10"


def test_recorded_default_survives_restart(stub):
    assert get_version(stub, "recorded") == 10


def test_canary_gets_its_weight_unless_incompatible(server, stub, set_rollout):
    set_rollout("canary", "default = 2\ncanary = {3 = 0.1, 10 = 0.5}\naliases = {next = 3}")
    versions = [get_version(stub, "canary") for _ in range(300)]
    assert set(versions) == {2, 3} and 27 <= versions.count(3) <= 33
    assert read_metric(server, "podium_requests_total", model="canary", version="3") == versions.count(3)
    assert {get_version(stub, "canary", "2") for _ in range(20)} == {2}
    assert get_version(stub, "canary", "next") == 3
    frame = pd.DataFrame({"x": [1], "colour": ["red"], "order": [""]})
    with server.client("canary") as client:
        assert {client.predict(frame)["y"][0] for _ in range(20)} == {302, 303}


def test_shadow_is_compared_and_never_affects_response(server, stub, set_rollout):
    def count_shadow_requests(outcome):
        return read_metric(server, "podium_shadow_requests_total", outcome=outcome)

    request = build_raw_request(build_columns(), "shadow")
    for shadow_version, expected_outcome in [(3, "scored"), (4, "failed")]:
        set_rollout("shadow", f"default = 2\nshadow = {shadow_version}")
        assert [get_output(stub.ModelInfer(request)) for _ in range(5)] == [[302]] * 5
        wait_until(lambda outcome=expected_outcome: count_shadow_requests(outcome) == 5)
    assert read_metric(server, "podium_shadow_difference_sum", version="3", output="prediction") == 5


def test_rollback_under_load_fails_no_call(stub, models_directory, set_rollout):
    stop_event = threading.Event()

    def call_repeatedly():
        while not stop_event.wait(0.002):
            get_version(stub, "rollback")

    with ThreadPoolExecutor(3) as pool:
        callers = [pool.submit(call_repeatedly) for _ in range(3)]
        try:
            for version in (2, 3):
                set_rollout("rollback", f"default = {version}")
                assert get_version(stub, "rollback") == version
            shutil.rmtree(models_directory / "rollback" / "3")
            wait_until(lambda: get_version(stub, "rollback") == 2)
        finally:
            stop_event.set()
    assert [caller.exception() for caller in callers] == [None] * 3


def test_invalid_rollout_file_is_never_applied(stub, set_rollout):
    assert get_status(get_version, stub, "invalid")[0] == "NOT_FOUND"
    set_rollout("invalid", "aliases.stable = 2")
    set_rollout("invalid", "aliases.stable = ", "rollout_refused")
    assert get_version(stub, "invalid", "stable") == 2


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("defualt = 1", "'default'"),
        ("default = 1.5", "default is 1.5"),
        ("default = 1\ncanary = {2 = 10}", "canary.2 is 10"),
        ("default = 1\ncanary = {2 = 0.6, 3 = 0.6}", "sum to 1.2"),
        ("shadow = 2", "require default"),
        ("aliases = {3 = 2}", "aliases.3"),
    ],
)
def test_rollout_error_names_key_and_value(text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        parse_rollout(text.encode(), Path("rollout.toml"))


def test_signature_compatibility(models_directory):
    manifest = Manifest.model_validate_json((models_directory / "held/2/manifest.json").read_text())

    def find_incompatibility(**changes):
        return Signature(manifest.model_copy(update=changes)).find_incompatibility(Signature(manifest))

    assert find_incompatibility(inputs=manifest.inputs[1:]) is None
    assert (
        find_incompatibility(inputs=[*manifest.inputs, Input(name="z", role="number", is_list=True)]) is None
    )
    assert "'x'" in find_incompatibility(inputs=[Input(name="x", role="category"), *manifest.inputs[1:]])
    assert "'tags'" in find_incompatibility(inputs=manifest.inputs[:-1])
    assert "'prediction'" in find_incompatibility(outputs=manifest.outputs[1:])
    assert "classes" in find_incompatibility(classes=["b", "a"])
    assert "columns" in find_incompatibility(output_spec=ValueOutput(columns=["other"]))
