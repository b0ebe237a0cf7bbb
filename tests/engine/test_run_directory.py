"""Podium replaces only files that it wrote, and publishes a run's outputs together."""

import os
import shutil
import subprocess
import sys
import tarfile
from itertools import count
from pathlib import Path

import pandas as pd
import pytest

import podium
from podium import cli
from podium.engine.artifacts import run_directory
from podium.engine.artifacts.run_directory import RunDirectory
from support import make_customer_task, write_task

QUICK_KEYS = {"models": ["linear"], "trials": 1, "folds": 2, "exclude": ["search", "autocross"]}


def make_task(**keys):
    return make_customer_task(rows=200, **QUICK_KEYS | keys)


def run_task(task, output_directory, **options):
    return podium.run(task, 300, output_directory, **{"cores": 1, "quiet": True} | options)


def read_files(directory):
    """Return the contents of each file by relative path, without lock files."""
    paths = (path for path in directory.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_file(path, text="the user's own"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def assert_refused(task, output_directory, message, **options):
    expected = read_files(output_directory)
    with pytest.raises(podium.InputError, match=message):
        run_task(task, output_directory, **options)
    assert read_files(output_directory) == expected


@pytest.fixture(scope="module")
def task_directory(tmp_path_factory):
    return write_task(make_task(), tmp_path_factory.mktemp("task"))


@pytest.fixture(scope="module")
def shared_run(task_directory, tmp_path_factory):
    return run_task(task_directory, tmp_path_factory.mktemp("run")).folder


@pytest.fixture
def finished_run(shared_run, tmp_path):
    return shutil.copytree(shared_run, tmp_path / "run")


@pytest.fixture
def released_run(tmp_path):
    with tarfile.open(Path(__file__).parents[1] / "released" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path / "released", filter="data")
    directory = tmp_path / "released" / "table"
    write_file(directory / ".work" / "lock", "")
    write_file(directory / ".work" / ("a" * 20) / "split", "cmissing_module\nSplit\n.")
    return directory


@pytest.mark.parametrize("option", ["overwrite", "more"])
@pytest.mark.parametrize("name", ["model/weights.bin", "submission.csv", "result.json", ".work/a/notes.txt"])
def test_user_files_are_refused(tmp_path, name, option):
    write_file(tmp_path / name)
    assert_refused(make_task(), tmp_path, "Podium did not write", **{option: True})
    assert [path.name for path in tmp_path.iterdir()] == [name.split("/")[0]]


@pytest.mark.slow
def test_failed_run_does_not_claim_later_user_files(tmp_path):
    with pytest.raises(podium.InputError, match="absent"):
        run_task(make_task(id="absent"), tmp_path)
    write_file(tmp_path / "submission.csv")
    assert_refused(make_task(), tmp_path, "submission.csv, which Podium did not write")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["submission.csv", "model/notes.txt"])
def test_modified_outputs_are_refused(task_directory, finished_run, name):
    write_file(finished_run / name)
    assert_refused(task_directory, finished_run, "has been modified", overwrite=True)


@pytest.mark.slow
def test_data_directory_can_be_the_output_directory(tmp_path):
    task = make_task()
    task.test.to_parquet(tmp_path / "test.parquet")
    expected = read_files(tmp_path)
    for _ in range(2):
        run_task(task.with_keys(test=tmp_path / "test.parquet"), tmp_path, overwrite=True)
    assert expected.items() < read_files(tmp_path).items()


@pytest.mark.slow
def test_output_that_is_now_an_input_is_refused(finished_run, tmp_path):
    (tmp_path / "link.csv").symlink_to(finished_run / "submission.csv")
    task = make_task(sample_submission=tmp_path / "link.csv")
    assert_refused(task, finished_run, "would replace the input", overwrite=True)
    assert_refused(make_task(), finished_run, "would replace the input", overwrite=True, plan=finished_run)
    assert_refused(make_task(), finished_run, "--cache", overwrite=True, cache=finished_run / "model")


@pytest.mark.slow
def test_commands_refuse_to_replace_inputs(task_directory, finished_run, tmp_path):
    (tmp_path / "link").symlink_to(task_directory)
    expected = read_files(task_directory), read_files(finished_run)
    for output in (task_directory / "train.csv", tmp_path / "link" / "test.csv"):
        with pytest.raises(podium.InputError, match="would replace the input"):
            cli.features(task_directory, output)
        with pytest.raises(podium.InputError, match="would replace the input"):
            cli.predict(finished_run / "model", task_directory / "test.csv", output)
    for name in ("oof.parquet", "model/manifest.json", "model"):
        with pytest.raises(podium.InputError, match="--out"):
            cli.predict(finished_run, task_directory / "test.csv", finished_run / name)
    assert (read_files(task_directory), read_files(finished_run)) == expected


@pytest.mark.slow
def test_blend_replaces_only_its_own_outputs(shared_run, finished_run, tmp_path):
    output_directory = tmp_path / "blend"
    write_file(output_directory / "test.parquet")
    for _ in range(2):
        podium.blend([shared_run, finished_run], output_directory, overwrite=True)
    assert (output_directory / "test.parquet").read_text() == "the user's own"
    write_file(output_directory / "report.html")
    with pytest.raises(podium.InputError, match=r"report\.html"):
        podium.blend([shared_run, finished_run], output_directory, overwrite=True)


@pytest.mark.slow
def test_unfinished_overwrite_keeps_the_run_and_resumes(task_directory, finished_run, capsys):
    expected = read_files(finished_run)
    with pytest.raises(podium.InputError, match="fastest model"):
        run_task(task_directory, finished_run, overwrite=True, max_latency=0.001, quiet=False)
    assert "Resumed" not in capsys.readouterr().err
    assert expected.items() < read_files(finished_run).items()
    run_task(task_directory, finished_run, overwrite=True, quiet=False)
    assert "Resumed" in capsys.readouterr().err
    assert len(list(finished_run.glob(".work/*/"))) == 1


def test_every_state_of_a_commit_is_consistent(tmp_path, monkeypatch):
    names = ["model/model.onnx", "submission.csv", "oof.parquet", "result.json"]

    def commit_outputs(path, text):
        directory = RunDirectory(path, [])
        with directory.lock([name.split("/")[0] for name in names], may_replace=True, remedy=""):
            for name in names:
                write_file(directory.staging_directory / name, text)
            directory.commit()

    def read_outputs(path):
        return [(path / name).read_text() for name in names if (path / name).exists()]

    def rename_or_fail(source, target):
        if next(call_numbers) == failing_call:
            shutil.copytree(output_directory, killed_directory)
            raise PermissionError("in use")
        return source.replace(target)

    for failing_call in range(6):
        output_directory = tmp_path / f"failed{failing_call}"
        killed_directory = tmp_path / f"killed{failing_call}"
        commit_outputs(output_directory, "old")
        call_numbers = count()
        with monkeypatch.context() as patch:
            patch.setattr(Path, "rename", rename_or_fail)
            with pytest.raises(podium.InputError, match="in use"):
                commit_outputs(output_directory, "new")
        assert read_outputs(output_directory) == ["old"] * 4
        outputs = read_outputs(killed_directory)
        assert len(set(outputs)) == 1
        assert (killed_directory / "result.json").exists() == (len(outputs) == 4)
        commit_outputs(killed_directory, "third")
        assert read_outputs(killed_directory) == ["third"] * 4


@pytest.mark.slow
def test_released_run_survives_more_and_can_be_overwritten(released_run, capsys):
    assert_refused(make_task(), released_run, "another version", more=True)
    write_file(released_run / "notes.txt")
    task = make_task()
    run_task(task, released_run, overwrite=True, quiet=False)
    assert "Ignoring the jobs" in capsys.readouterr().err
    assert (released_run / "notes.txt").exists()
    expected = podium.load(released_run).predict(task.test)
    pd.testing.assert_frame_equal(pd.read_csv(released_run / "submission.csv"), expected, check_dtype=False)


def test_later_file_in_a_released_run_is_refused(released_run):
    write_file(released_run / "submission.csv")
    os.utime(released_run / "result.json", (0, (released_run / "submission.csv").stat().st_mtime - 3600))
    assert_refused(make_task(), released_run, "Podium did not write", overwrite=True)


@pytest.mark.slow
def test_jobs_of_other_source_code_are_never_loaded(task_directory, finished_run, monkeypatch):
    monkeypatch.setattr(run_directory, "compute_code_hash", lambda: "0" * 8)
    assert_refused(task_directory, finished_run, "another version", more=True)


@pytest.mark.slow
def test_kernels_compile_without_a_writable_cache_directory(tmp_path):
    write_file(tmp_path / "file")
    write_file(tmp_path / "kernel.py", "import numba, podium\nnumba.njit(cache=True)(lambda: 1)()")
    environment = {
        name: value for name, value in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")
    }
    # Root can write anywhere, so exclude the source tree and put the home directory below a file.
    environment["NUMBA_CACHE_LOCATOR_CLASSES"] = "UserProvidedCacheLocator,UserWideCacheLocator"
    environment["HOME"] = str(tmp_path / "file" / "home")
    subprocess.run([sys.executable, tmp_path / "kernel.py"], env=environment, check=True)


def test_unknown_output_format_is_refused_before_reading(tmp_path):
    with pytest.raises(podium.InputError, match=r"answers\.docx"):
        cli.features(tmp_path / "absent", tmp_path / "answers.docx")
    with pytest.raises(podium.InputError, match=r"answers\.docx"):
        cli.predict(tmp_path / "absent", tmp_path / "absent.csv", tmp_path / "answers.docx")
