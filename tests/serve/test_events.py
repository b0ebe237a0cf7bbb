"""Events that are appended to a served model: checks, access, durability, workers and compaction."""

import os
import re
import shutil
import signal
import sqlite3
import sys
import tarfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import podium
from history.test_joins import build_profile
from podium import InputError
from podium.bundle import save_state
from podium.bundle.storage import replace_state
from podium.expressions import Column
from podium.manifest import Answer, Input, Manifest, Tensor
from podium.onnx_graph import Graph
from podium.parsing import NUMBER_STYLE_KEY, to_text
from podium_serve.events import compaction
from podium_serve.events.compaction import compact_log
from podium_serve.events.live_bundle import WAL_FLUSH_ENTRY_COUNT, LiveBundle
from podium_serve.events.log import EventLog, get_log_path
from podium_serve.local import serving
from podium_serve.settings import read_write_token
from podium_serve.wire.event_frames import read_event_frame, write_event_frame
from podium_serve.wire.messages import StatusError
from podium_table.history.aggregation.specs import Aggregation, EventGroup
from podium_table.history.storage.columns import ColumnRef
from serve.probing import (
    build_json_request,
    build_raw_request,
    call_rest,
    get_output,
    open_stub,
    wait_until,
    write_bundle,
)

pytestmark = pytest.mark.slow

WRITE_TOKEN = "write-secret"
START = 1.7e9


def make_sales(user, *values):
    return pd.DataFrame({"user": user, "at": START + np.arange(len(values)), "value": values})


def write_sum_bundle(directory, table="sales"):
    """Write a bundle that predicts the sum of a user's values. The user "ann" has a sum of 3."""
    rows = pd.DataFrame({"user": ["ann", "bob", "cyd"], "at": START + 100})
    profile = build_profile({table: {"path": make_sales("ann", 1.0, 2.0), "on": "user", "time": "at"}}, rows)
    step = profile.build_step({"total": [Aggregation("sum", EventGroup(table), ColumnRef(table, "value"))]})
    graph = Graph({"total": np.zeros(1)})
    model = graph.finish({"prediction": (graph.value(Column("total") * 1.0), np.zeros(1))})
    manifest = Manifest(
        podium_version="0",
        kind="table",
        metric="rmse",
        classes=[],
        inputs=[Input(name="user", role="category"), Input(name="at", role="number")],
        graph_inputs=[],
        outputs=[Tensor(name="prediction", dtype="float64", shape=[-1])],
        steps=[],
        answer=Answer(id=None, columns=["y"]),
        batch_rows=1000,
    )
    directory.mkdir(parents=True)
    save_state(directory, manifest, [step])
    (directory / "model.onnx").write_bytes(model.SerializeToString())
    return directory


def build_query(user):
    return {"user": np.array([user], object), "at": np.array([START + 100])}


def get_total(scorer, user):
    return scorer.score(build_query(user))["prediction"].item()


def open_live_bundle(directory):
    return LiveBundle(podium.load(directory, threads=1), EventLog(directory))


def append_frame(live_bundle, frame, table="sales", request_id=""):
    request = write_event_frame(frame)
    request.table, request.id = table, request_id
    return live_bundle.append_request(request)


@pytest.fixture(scope="module")
def server(tmp_path_factory, env):
    root = tmp_path_factory.mktemp("models")
    for version, table in [("1", "sales"), ("2", "visits"), ("3", "sales")]:
        write_sum_bundle(root / "spend" / version, table)
    write_bundle(root / "probe")
    tokens = {"PODIUM_TOKEN": "read-secret", "PODIUM_WRITE_TOKEN": WRITE_TOKEN}
    with serving(root, "--accept-events", "--http-port", 0, "--max-rows", 50, env=env | tokens) as server:
        yield server


@pytest.fixture
def client(server):
    with server.client("spend", token="read-secret", write_token=WRITE_TOKEN) as client:
        yield client


def test_append_reaches_each_version_that_reads_the_table_once(server, client):
    for _ in range(2):
        assert client.append_events("sales", make_sales("bob", 4.0, 8.0)) == ["3", "1"]
    assert get_total(client, "bob") == 12
    with server.client("spend", version=1, token="read-secret", write_token=WRITE_TOKEN) as older:
        assert older.append_events("sales", make_sales("bob", 16.0)) == ["1"]
        assert (get_total(older, "bob"), get_total(client, "bob")) == (28, 12)


@pytest.mark.parametrize(
    ("table", "frame", "message"),
    [
        ("sales", make_sales("ann", 1.0).drop(columns="value"), "has no column 'value'"),
        ("sales", make_sales("ann", "7", "seven"), "column 'value': 'seven'"),
        ("sales", make_sales("ann", 1.0).assign(at=START * 1000), "in one unit"),
        ("sales", make_sales(["12345678", "22345678", "32345678"], 1.0, 1.0, 1.0), "matches no key"),
        ("sales", make_sales("ann", 1.0)[:0], "has no rows"),
        ("sale", make_sales("ann", 1.0), "uses no table 'sale'"),
    ],
)
def test_invalid_events_are_refused_whole(client, table, frame, message):
    with pytest.raises(InputError, match=message):
        client.append_events(table, frame)
    assert get_total(client, "ann") == 3


def test_each_token_allows_only_its_own_calls(server):
    with (
        server.client("spend", token="read-secret") as reader,
        pytest.raises(InputError, match="write token"),
    ):
        reader.append_events("sales", make_sales("ann", 5.0))
    with (
        server.client("spend", token=WRITE_TOKEN) as writer,
        pytest.raises(InputError, match="UNAUTHENTICATED"),
    ):
        get_total(writer, "ann")
    with (
        server.client("probe", write_token=WRITE_TOKEN) as writer,
        pytest.raises(InputError, match="stores no table"),
    ):
        writer.append_events("sales", make_sales("ann", 5.0))


def test_rest_appends_under_the_write_token_and_the_limits(server, client):
    def post_values(token, *values):
        body = build_json_request(
            {name: column.to_numpy() for name, column in make_sales("cyd", *values).items()}
        )
        headers = {"Authorization": f"Bearer {token}"}
        return call_rest(server, "/v2/models/spend/events/sales", body | {"id": "a"}, headers)

    assert post_values("read-secret", 1.0)[0] == 401
    assert post_values(WRITE_TOKEN, *[1.0] * 51)[0] == 413
    assert post_values(WRITE_TOKEN, 5.0) == (
        200,
        {"model_name": "spend", "model_versions": ["3", "1"], "id": "a"},
    )
    assert get_total(client, "cyd") == 5


def test_write_token_must_be_requested_and_distinct(monkeypatch):
    monkeypatch.setenv("PODIUM_WRITE_TOKEN", WRITE_TOKEN)
    assert read_write_token(False, None, None) is None
    with pytest.raises(InputError, match="differs"):
        read_write_token(True, None, WRITE_TOKEN)
    monkeypatch.delenv("PODIUM_WRITE_TOKEN")
    with pytest.raises(InputError, match="needs a write token"):
        read_write_token(True, None, None)


def test_events_reach_every_worker_and_survive_compaction_and_a_kill(tmp_path, env):
    directory = write_sum_bundle(tmp_path / "spend")
    options = ["--accept-events", "--workers", 2, "--poll-seconds", 0.05, "--compact-seconds", 1]

    def assert_every_connection_answers(total):
        for _ in range(16):
            with open_stub(server) as stub:
                assert get_output(stub.ModelInfer(build_raw_request(build_query("ann"), "spend"))) == [total]

    with (
        serving(directory, *options, env=env | {"PODIUM_WRITE_TOKEN": WRITE_TOKEN}) as server,
        server.client(write_token=WRITE_TOKEN) as client,
    ):
        client.append_events("sales", make_sales("ann", 4.0))
        assert_every_connection_answers(7)
        wait_until(lambda: len(server.get_events("loaded")) == 4)
        assert get_total(podium.load(directory), "ann") == 7
        client.append_events("sales", make_sales("ann", 8.0))
        assert_every_connection_answers(15)
        client.append_events("sales", make_sales("ann", 16.0))
        server.process.kill()
        for pid in {record["pid"] for record in server.get_events("loaded")}:
            os.kill(pid, signal.SIGKILL)
    with serving(directory, env=env) as server, server.client(write_token=WRITE_TOKEN) as client:
        assert get_total(client, "ann") == 31
        with pytest.raises(InputError, match="--accept-events"):
            client.append_events("sales", make_sales("ann", 32.0))


def test_compaction_applies_each_entry_once_and_remembers_request_ids(tmp_path):
    directory = write_sum_bundle(tmp_path / "spend")
    stale = open_live_bundle(directory)
    for value in (4.0, 8.0):
        assert append_frame(open_live_bundle(directory), make_sales("ann", value), request_id="same")
        assert (compact_log(directory), compact_log(directory)) == (1, 0)
    podium.load(directory).refresh({"sales": make_sales("ann", 16.0)})
    live_bundle = open_live_bundle(directory)
    assert (live_bundle.sequence, live_bundle.log.read_request(1)) == (2, None)
    assert not append_frame(live_bundle, make_sales("ann", 4.0), request_id="same")
    assert get_total(live_bundle.apply_entries(), "ann") == 31
    with pytest.raises(StatusError, match="has been compacted"):
        stale.apply_entries()


def test_compaction_keeps_a_bundle_that_is_deployed_meanwhile(tmp_path, monkeypatch):
    directory = write_sum_bundle(tmp_path / "spend")
    append_frame(open_live_bundle(directory), make_sales("ann", 4.0))

    def deploy_bundle(*_):
        shutil.rmtree(directory)
        write_sum_bundle(directory, "visits")

    with monkeypatch.context() as patch, pytest.raises(InputError, match="replaced during"):
        patch.setattr(compaction, "flush_paths", deploy_bundle)
        compact_log(directory)
    # The new bundle has no table "sales", so the entry is set aside.
    assert compact_log(directory) == 1
    assert get_total(podium.load(directory), "ann") == 3
    with closing(sqlite3.connect(get_log_path(directory))) as connection:
        assert connection.execute("SELECT sequence FROM rejected").fetchall() == [(1,)]


def test_replacement_bundle_gets_only_uncompacted_entries(tmp_path):
    directory = write_sum_bundle(tmp_path / "spend")
    append_frame(open_live_bundle(directory), make_sales("ann", 4.0))
    compact_log(directory)
    append_frame(open_live_bundle(directory), make_sales("ann", 8.0))
    shutil.rmtree(directory)
    write_sum_bundle(directory)
    assert get_total(open_live_bundle(directory).apply_entries(), "ann") == 11
    assert compact_log(directory) == 1
    assert get_total(podium.load(directory), "ann") == 11


def test_replacement_bundle_skips_a_compaction_that_was_killed_after_its_rename(tmp_path, monkeypatch):
    directory = write_sum_bundle(tmp_path / "spend")
    append_frame(open_live_bundle(directory), make_sales("ann", 4.0))

    def replace_state_and_exit(*arguments):
        replace_state(*arguments)
        raise SystemExit

    monkeypatch.setattr(compaction, "replace_state", replace_state_and_exit)
    with pytest.raises(SystemExit):
        compact_log(directory)
    assert get_total(open_live_bundle(directory).apply_entries(), "ann") == 7
    shutil.rmtree(directory)
    write_sum_bundle(directory)
    assert get_total(open_live_bundle(directory).apply_entries(), "ann") == 3


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/smaps")
def test_preload_state_makes_the_mapped_indexes_resident(tmp_path):
    directory = write_sum_bundle(tmp_path / "spend")
    pattern = re.escape(str(directory.resolve())) + r"/steps/0/view0/\S+\n(?:.*\n)*?Rss: +(\d+)"

    def read_resident_kilobytes():
        return [int(size) for size in re.findall(pattern, Path("/proc/self/smaps").read_text())]

    bundle = podium.load(directory)
    assert min(read_resident_kilobytes()) == 0
    bundle.preload_state()
    assert min(read_resident_kilobytes()) > 0


def test_frame_keeps_its_values_on_the_wire():
    times = pd.to_datetime(["2024-03-31 00:00:00", None])
    typed = pd.DataFrame(
        {
            "naive": times,
            "local": times.tz_localize("Europe/Paris"),
            "wait": times - times[0],
            "id": [2**60, 1],
        }
    )
    frame = typed.assign(
        code=pd.array([2**60 + 1, None]), price=pd.array([1.234, None]), shop=pd.Categorical(["007", None])
    )
    frame.attrs[NUMBER_STYLE_KEY] = "1.234,5"
    actual = read_event_frame(write_event_frame(frame))
    pd.testing.assert_frame_equal(actual[typed.columns], typed)
    assert [to_text(actual[name]).tolist() for name in ("code", "shop")] == [
        [str(2**60 + 1), ""],
        ["007", ""],
    ]
    np.testing.assert_array_equal(actual["price"].to_numpy(float), [1.234, np.nan])
    assert actual.attrs[NUMBER_STYLE_KEY] == "1.234,5"


NEW_ROWS = {
    "behaviour": ("history", {"user": np.arange(60), "item": np.arange(60)[::-1], "step": 5.5}),
    "recommend_content": ("train", {"user": np.arange(40), "item": 79, "time": 1000 * np.arange(40) + 3}),
    "forecast_updates": ("updates", {"shop": range(4), "day": pd.Timestamp("2024-01-31"), "sold": 500}),
    "large_table": (
        "sales",
        {"user": range(30), "at": pd.Timestamp("2024-01-20"), "value": 900, "product": 1},
    ),
}


@pytest.mark.parametrize("name", NEW_ROWS)
def test_appended_rows_give_the_answers_of_a_refresh(name, tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released/format-1-steps.tar.xz") as archive:
        archive.extractall(
            tmp_path, [member for member in archive if member.name.startswith(f"{name}/")], filter="data"
        )
    directory = tmp_path / name / "model"
    rows = tmp_path / name / "test.parquet"
    table, frame = NEW_ROWS[name][0], pd.DataFrame(NEW_ROWS[name][1])
    refreshed = podium.load(shutil.copytree(directory, tmp_path / "copy"), threads=1)
    before = refreshed.predict(rows)
    refreshed.refresh({table: frame})
    expected = refreshed.predict(rows)
    assert not expected.equals(before)
    live_bundle = open_live_bundle(directory)
    for part in (frame[:1], frame, frame):
        append_frame(live_bundle, part, table)
    replayed = open_live_bundle(directory).apply_entries()
    compact_log(directory)
    for bundle in (live_bundle.apply_entries(), replayed, podium.load(directory)):
        pd.testing.assert_frame_equal(bundle.predict(rows), expected, check_exact=True)


def test_appends_flush_the_wal_before_sqlite_does(tmp_path):
    live_bundle = open_live_bundle(write_sum_bundle(tmp_path / "spend"))
    for amount in range(WAL_FLUSH_ENTRY_COUNT):
        request = write_event_frame(make_sales("ann", 10.0 + amount))
        request.table = "sales"
        live_bundle.append_request(request)
    database_without_wal = shutil.copy(live_bundle.log.path, tmp_path / "copy.sqlite")
    with closing(sqlite3.connect(database_without_wal)) as connection:
        assert connection.execute("SELECT count(*) FROM entries").fetchone() == (WAL_FLUSH_ENTRY_COUNT,)


def test_append_pauses_for_scoring_but_is_not_starved(tmp_path):
    live_bundle = open_live_bundle(write_sum_bundle(tmp_path / "spend"))
    request = write_event_frame(make_sales("ann", 4.0))
    request.table = "sales"
    totals = []

    def score_and_stay_busy(timeout):
        totals.append(get_total(live_bundle.apply_entries(), "ann"))
        time.sleep(timeout)

    assert live_bundle.append_request(request, score_and_stay_busy)
    # The first pause takes all the time that an append may wait.
    assert totals == [3]
    assert get_total(live_bundle.apply_entries(), "ann") == 7
