"""report.html contains its sections, and escapes text from the user's data."""

import os
import re
import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest

import podium
from support import make_customer_task, run_quick_task

pytestmark = pytest.mark.slow

HTML_COLUMN_NAME = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    task = make_customer_task()
    train = task.train.rename(columns={"age": HTML_COLUMN_NAME}).replace({"yes": "<b>yes</b>"})
    return (
        run_quick_task(task, tmp_path_factory.mktemp("run"), train=train, test=None, trials=2).folder
        / "report.html"
    )


def test_report_has_sections_and_escapes_user_text(report):
    page = report.read_text()
    titles = [
        "Leaderboard",
        "Fold scores",
        "Calibration",
        "Contributions",
        "Worst slices",
        "Top and bottom",
        "Columns",
        "Phases",
    ]
    assert all(f"<h3>{title}</h3>" in page for title in titles)
    assert "<img" not in page and "<b>" not in page and "&lt;b&gt;yes" in page
    importance = page.split("Permutation importance")[1]
    assert importance.index("&lt;img") < importance.index("noise")


def read_table_cells(page, title):
    rows = page.split(f"<h3>{title}</h3>")[1].split("</table>")[0].split("<tr>")[1:]
    header, *cells = (re.findall(r"<t[dh][^>]*>(.*?)</t[dh]>", row) for row in rows)
    return pd.DataFrame(cells, columns=header)


def test_worst_errors_are_listed_by_id_and_one_score_is_shown_everywhere(tmp_path, capsys):
    x = np.linspace(0, 9, 400)
    train = pd.DataFrame({"name": [f"n{index}" for index in range(400)], "x": x, "y": np.expm1(x)})
    # The first has the larger logarithmic error, and the second the larger absolute error.
    train.loc[[40, 390], "y"] = [60, 20_000]
    keys = {"models": ["lightgbm", "tfidf"], "trials": 1, "folds": 3, "exclude": ["search", "autocross"]}
    task = podium.Task(train=train, id="name", target="y", metric="rmsle", **keys)
    result = podium.run(task, 300, tmp_path, cores=1)
    page = (tmp_path / "report.html").read_text()
    worst = read_table_cells(page, "Worst errors").iloc[0]
    assert worst["name"] == "n40"
    assert float(worst["rmsle"]) == pytest.approx(np.log(61 / (1 + float(worst["predicted"]))), rel=0.01)
    log = capsys.readouterr().err
    assert "tuning rmsle: trial" in log and log.strip().endswith(result.format_score())
    assert f"{result.validation_score:.5g} <small>± {result.validation_standard_error:.2g}<" in page
    assert [row.name for row in result.leaderboard if row.status == "not applicable"] == ["tfidf"]
    assert list(read_table_cells(page, "Leaderboard")["trial"]) == ["lightgbm-1"]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_browser_renders_user_text_literally(report, tmp_path):
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking"]
    flags += ["disable-component-update", "disable-sync", f"user-data-dir={tmp_path}", "dump-dom"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags), report.as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, timeout=90).stdout
    assert re.search(r'aria-label="Contributions".*?<circle', page, re.DOTALL)
    assert "<polyline" in page and "&lt;img src=x" in page and "<img" not in page
