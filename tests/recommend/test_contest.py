"""The directory layout of the Debiasing contest."""

import numpy as np
import pandas as pd
import pytest

import podium
from podium.task import load_task
from recommend.click_logs import generate_walks, run_task


def write_contest(directory, clicks, answers):
    """Write two phases that share most of their training clicks, with random item vectors."""
    rng = np.random.default_rng(0)
    train = directory / "underexpose_train"
    train.mkdir(parents=True)
    for phase in (0, 1):
        test_directory = directory / "underexpose_test" / f"underexpose_test_click-{phase}"
        test_directory.mkdir(parents=True)
        files = {
            train / f"underexpose_train_click-{phase}.csv": clicks[clicks["user"] % 11 > 1 + phase],
            test_directory / f"underexpose_test_click-{phase}.csv": clicks[clicks["user"] % 11 == phase],
            test_directory / f"underexpose_test_qtime-{phase}.csv": answers.loc[
                answers["user"] % 11 == phase, ["user", "time"]
            ],
        }
        for path, frame in files.items():
            frame.to_csv(path, header=False, index=False)
    vectors = rng.normal(size=(150, 2, 128)).round(3).tolist()
    rows = [f"{item},{text},{image}" for item, (text, image) in enumerate(vectors)]
    (train / "underexpose_item_feat.csv").write_text("\n".join(rows))
    (train / "underexpose_user_feat.csv").write_text("0,8.0,M,4.0\n1,,F,\n2,3.0,,1.0\n")


@pytest.fixture
def contest(tmp_path):
    clicks, answers = (
        frame.assign(
            user=frame["user"].str[1:].astype(int),
            item=frame["item"].str[1:],
            time=0.98 + frame["time"] / 1e7,
        )
        for frame in generate_walks(users=220, length=4)
    )
    write_contest(tmp_path / "contest", clicks, answers)
    return tmp_path / "contest", clicks, answers


@pytest.mark.slow
def test_contest_directory_runs_unmodified_and_writes_contest_submission(contest, tmp_path):
    directory, clicks, answers = contest
    task = load_task(directory)
    assert len(task.train) == len(clicks)
    result = run_task(task, tmp_path / "run", candidates=50, rare_boost=2.4, folds=2)
    assert result.metric == "ndcg@50_half"
    assert {"cosine(items.text, last)", "cosine(items.image, last)"} < set(result.features)

    lists = pd.read_csv(tmp_path / "run" / "submission.csv", header=None, index_col=0, dtype=str)
    assert lists.shape == (40, 50) and (lists.nunique(axis=1) == 50).all()
    true_items = answers.set_index("user")["item"][lists.index.astype(int)].to_numpy(str)
    assert (lists.to_numpy(str)[:, :10] == true_items[:, None]).any(axis=1).mean() > 0.6
    predictions = podium.load(tmp_path / "run").predict(next(directory.rglob("*qtime-0.csv")))
    assert predictions.to_numpy()[:, 1:].tolist() == lists.head(20).to_numpy().tolist()


@pytest.mark.parametrize("text", ["", "1,2\n", "1,2,noon\n", "1;2;0,98,\n"])
def test_damaged_file_raises_input_error(contest, text):
    next(contest[0].rglob("*train_click-1.csv")).write_text(text)
    with pytest.raises(podium.InputError, match=r"train_click-1\.csv cannot be read"):
        load_task(contest[0])


@pytest.mark.parametrize("spelling", ["{}.0,{}.0,{}", "{}, {}, {}"])
def test_duplicate_clicks_are_dropped_under_any_id_spelling(contest, spelling):
    directory, clicks, _ = contest
    path = next(directory.rglob("*train_click-1.csv"))
    path.write_text("\n".join(spelling.format(*line.split(",")) for line in path.read_text().splitlines()))
    assert len(load_task(directory).train) == len(clicks)
