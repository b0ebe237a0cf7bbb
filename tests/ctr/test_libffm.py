import gzip
import subprocess
import sys

import numpy as np
import pytest

import podium
from podium.effort import Effort
from podium.task import load_task
from podium_ctr.fm.out_of_core import train_from_disk
from podium_ctr.fm.training import TrainingConfig
from podium_ctr.sparse import libffm
from podium_ctr.sparse.hashed_rows import FIELD_SIZE
from podium_table.metrics import auc
from support import run_quick_task


def write_libffm_file(path, rows, seed):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(8, size=(2, rows))
    labels = (rng.logistic(size=rows) < 6 * ((a + b) % 2 - 0.5)).astype(int)
    lines = (
        f"{2 * y - 1} 0:{x}:1 2:{z}:1{' 2:99:0.5' * int(x > 5)}" for y, x, z in zip(labels, a, b, strict=True)
    )
    path.write_text("\n".join(lines) + "\n")
    return labels


@pytest.mark.parametrize("name", ["rows.txt", "rows.txt.gz"])
def test_read_frame_accepts_whitespace_and_line_end_variants(tmp_path, monkeypatch, name):
    monkeypatch.setattr(libffm, "BLOCK_BYTES", 7)
    text = "\ufeff+1 0:5:1\t3:7:-2.5e-1 \r\n\r\n-1\r\n1:2:.5".encode()
    (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)
    frame = libffm.read_frame(tmp_path / name)
    entries = libffm.parse_lines(libffm.validate_lines(frame["features"].to_numpy(object)))
    assert frame["label"].tolist() == pytest.approx([1, -1, np.nan], nan_ok=True)
    assert entries.keys.tolist() == [[5, 3 * FIELD_SIZE + 7], [0, 0], [FIELD_SIZE + 2, 0]]
    assert entries.values.tolist() == [[1, -0.25], [0, 0], [0.5, 0]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"1 0:1:1\n\n0 0:1:1 4:2\n", "line 3: '4:2'"),
        (b"1 0:1:nan", "line 1"),
        (b"\n", "no rows"),
        (b"\xff", "UTF-8"),
    ],
)
def test_read_frame_error_names_cause(tmp_path, text, message):
    (tmp_path / "rows.txt").write_bytes(text)
    with pytest.raises(podium.InputError, match=message):
        libffm.read_frame(tmp_path / "rows.txt")


@pytest.mark.slow
def test_libffm_directory_loads_as_task(tmp_path):
    write_libffm_file(tmp_path / "train.txt", 3000, 0)
    labels = write_libffm_file(tmp_path / "test.txt", 500, 1)
    run_quick_task(load_task(tmp_path), tmp_path / "run", models=["ffm"])
    submitted = np.loadtxt(tmp_path / "run" / "submission.csv")
    assert auc(labels, submitted) > 0.9
    assert podium.load(tmp_path / "run").predict(tmp_path / "test.txt")["label"].tolist() == pytest.approx(
        submitted
    )


@pytest.mark.slow
def test_train_from_disk_writes_bundle_with_two_threads(tmp_path, monkeypatch):
    monkeypatch.setattr(libffm, "BLOCK_BYTES", 4000)
    write_libffm_file(tmp_path / "train.txt", 4000, 0)
    labels = write_libffm_file(tmp_path / "test.txt", 500, 1)
    files = tmp_path / "train.txt", tmp_path / "test.txt", tmp_path / "model"
    assert train_from_disk(*files, TrainingConfig(epochs=500), Effort(threads=2)) < 500
    command = [sys.executable, "-m", "podium", "predict", files[2], files[1], "--out", tmp_path / "out.csv"]
    subprocess.run(command, check=True)
    assert auc(labels, np.loadtxt(tmp_path / "out.csv")) > 0.9
    with pytest.raises(podium.InputError, match="exists"):
        train_from_disk(*files, TrainingConfig(), Effort())
