"""Runs that a release stored still open, and reproduce their submissions.

Commit fd48aec wrote format-1-steps.tar.xz by write_fixtures.py, and commit 5008ab0 wrote format-1.tar.xz
from the tasks of bench/speed/sweep_tasks.py. Never write an archive again: add another for a new format.
"""

import json
import os
import shutil
import tarfile

import pandas as pd
import pytest

import podium
from podium import segmented_table
from podium.bundle import save_state
from podium.registry import get_installed_registry
from support import RELEASED_ARCHIVES, extract_released_runs, run_cli

pytestmark = pytest.mark.slow

UNRELEASED_STEPS = {"reconciled_forecast", "function"}
"""Steps that no release has written. The next release's archive must include them."""


def list_runs(archive_path):
    with tarfile.open(archive_path) as archive:
        return [name.split("/")[0] for name in archive.getnames() if name.endswith("/result.json")]


RUN_NAMES = [name for archive_path in RELEASED_ARCHIVES for name in list_runs(archive_path)]


@pytest.fixture(scope="module")
def runs_directory(tmp_path_factory):
    return extract_released_runs(tmp_path_factory.mktemp("released"))


def assert_repeats_submission(bundle, run_directory, tmp_path):
    bundle.predict(run_directory / "test.parquet").to_csv(tmp_path / "actual.csv", index=False)
    actual = pd.read_csv(tmp_path / "actual.csv")
    expected = pd.read_csv(run_directory / "submission.csv")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-4)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_released_bundle_repeats_its_submission(runs_directory, name, tmp_path):
    assert_repeats_submission(podium.load(runs_directory / name), runs_directory / name, tmp_path)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_released_bundle_repeats_its_submission_after_saving_again(runs_directory, name, tmp_path):
    """`refresh` and `blend` store a released bundle's steps with the current code."""
    bundle = podium.load(runs_directory / name)
    (tmp_path / "model").mkdir()
    shutil.copy(bundle.folder / "model.onnx", tmp_path / "model")
    save_state(tmp_path / "model", bundle.manifest, bundle.steps)
    assert_repeats_submission(podium.load(tmp_path / "model"), runs_directory / name, tmp_path)


@pytest.mark.parametrize("name", RUN_NAMES)
def test_released_bundle_is_explained_or_refused_by_kind(runs_directory, name):
    bundle = podium.load(runs_directory / name)
    rows = pd.read_parquet(runs_directory / name / "test.parquet")[:2]
    if bundle.manifest.kind in ("forecast", "graph", "recommend"):
        with pytest.raises(podium.InputError, match=f"kind='{bundle.manifest.kind}'"):
            bundle.explain(rows)
        return
    output = (
        bundle.manifest.classes[-1]
        if len(bundle.manifest.classes) > 2
        else bundle.manifest.answer.columns[-1]
    )
    total = bundle.explain(rows, output=output).loc[:, "base_value":].sum(axis=1)
    assert list(total) == pytest.approx(bundle.score(rows)["prediction"].reshape(2, -1)[:, -1], rel=1e-4)


def test_blend_shares_no_file_with_its_members(runs_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(segmented_table, "MIN_MAPPED_BYTES", 1)
    members = [shutil.copytree(runs_directory / "forecast", tmp_path / name) for name in "ab"]
    podium.blend(members, tmp_path / "blend", test=members[0] / "test.parquet")
    assert list((tmp_path / "blend").rglob("observations.parquet"))
    assert not [path for path in tmp_path.rglob("*.parquet") if path.stat().st_nlink > 1]


def test_fixtures_cover_every_built_in_step(runs_directory):
    manifests = [json.loads(path.read_bytes()) for path in runs_directory.rglob("manifest.json")]
    stored = {step["name"] for manifest in manifests for step in manifest["steps"]}
    assert stored | UNRELEASED_STEPS == {
        name for name, entry in get_installed_registry().entries["steps"].items() if entry.is_built_in
    }
    assert '"timeless":true' in (runs_directory / "timeless/model/steps/0/history.json").read_text()


def test_released_results_are_listed(runs_directory):
    listed = run_cli("runs", runs_directory, env=os.environ | {"COLUMNS": "250"})
    assert listed.returncode == 0, listed.stderr
    assert [name for name in RUN_NAMES if name not in listed.stdout] == []
