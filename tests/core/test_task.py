import pytest

from podium import InputError
from podium.task import load_task
from support import make_customer_task, run_cli, run_quick_task, write_task


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('wieght = "w"', "unknown key 'wieght'. Did you mean 'weight'"),
        ('kind = "tabel"', "Did you mean 'table'"),
        ("folds = 1", "folds: .*greater than or equal to 2"),
        ('[tables.x]\npath = "absent.csv"\non = "id"', "absent.csv does not exist"),
        ('[tables.x]\npath = "train.csv"\non = "id"\ntim = "t"', "Did you mean 'time'"),
        ("folds = ", "cannot be read as a task file"),
    ],
)
def test_invalid_task_file_error_names_cause(tmp_path, line, message):
    path = write_task(make_customer_task(), tmp_path) / "task.toml"
    path.write_text(f"{path.read_text()}\n{line}\n")
    with pytest.raises(InputError, match=message):
        load_task(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"target": "bougth"}, "no column 'bougth'. Did you mean 'bought'"),
        ({"metric": "acuracy"}, "Did you mean 'accuracy'"),
        ({"metric": "rmse"}, "column 'bought': '(yes|no)' is not a number"),
        ({"metric": "ndcg@3"}, "`query`"),
        ({"models": ["lightgmb"]}, "Did you mean 'lightgbm'"),
        ({"exclude": ["serch"]}, "Did you mean 'search'"),
        ({"weight": "noise"}, "column 'noise' holds -"),
        ({"blend": "linaer"}, "Did you mean 'linear'"),
    ],
)
def test_invalid_key_error_names_cause(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        run_quick_task(make_customer_task(), tmp_path, **keys)


@pytest.mark.slow
def test_cli_input_error_exits_2_without_traceback(tmp_path):
    process = run_cli("run", tmp_path / "absent.toml", "--out", tmp_path / "run")
    assert process.returncode == 2 and "absent.toml" in process.stderr and "Traceback" not in process.stderr
