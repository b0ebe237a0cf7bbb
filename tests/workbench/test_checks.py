"""Each check detects its injected defect, with no false positives."""

import numpy as np
import pandas as pd
import pytest

import podium
from support import make_customer_task, run_cli, run_quick_task, write_task

RNG = np.random.default_rng(0)


def run_checks(task):
    return {name: " ".join(findings) for name, findings in podium.check(task).items() if findings}


def add_column(task, name, train, test):
    return task.with_keys(train=task.train.assign(**{name: train}), test=task.test.assign(**{name: test}))


@pytest.mark.parametrize(("target", "metric"), [("bought", "auc"), ("tier", "logloss"), ("spend", "rmse")])
def test_clean_data_gives_no_findings(target, metric):
    assert run_checks(make_customer_task(target, metric)) == {}


def make_leaky_task():
    task = make_customer_task()
    return add_column(task, "refund", (task.train["bought"] == "yes") + RNG.normal(0, 0.1, 600), np.nan)


@pytest.mark.slow
def test_check_command_and_run_report_leak(tmp_path):
    process = run_cli("check", write_task(make_leaky_task(), tmp_path / "task"))
    assert process.returncode == 1 and "giveaways: Column 'refund'" in process.stdout
    result = run_quick_task(make_leaky_task(), tmp_path / "run")
    assert "'refund' alone explains" in result.warnings[0]
    assert "alone explains" in (tmp_path / "run" / "report.html").read_text()


def test_drift_names_its_column():
    task = make_customer_task()
    assert (
        "mostly by 'noise'."
        in run_checks(task.with_keys(test=task.test.assign(noise=task.test["noise"] + 2)))["drift"]
    )


def test_duplicates_check_reports_fraction():
    task = make_customer_task()
    test = pd.concat([task.test[:150], task.train[:50].drop(columns="bought").assign(id=range(5000, 5050))])
    assert run_checks(task.with_keys(test=test))["duplicates"].startswith("25% of the test's rows")


@pytest.mark.parametrize("format_id", [int, "p{}".format])
def test_entity_check_passes_once_group_is_set(format_id):
    patients = [format_id(row // 5) for row in range(800)]
    task = add_column(make_customer_task(), "patient", patients[:600], patients[600:])
    assert 'set group = "patient"' in run_checks(task)["straddling"]
    assert run_checks(task.with_keys(group="patient")) == {}
    assert run_checks(task.with_keys(group="patient", validator="kfold")) == {}


def test_entity_check_uses_target_without_test_table():
    patient = np.arange(600) // 4
    train = pd.DataFrame({"patient": patient, "y": RNG.normal(size=150)[patient] + RNG.normal(0, 0.5, 600)})
    assert (
        "'patient' straddle" in run_checks(podium.Task(train=train, target="y", metric="rmse"))["straddling"]
    )


@pytest.mark.parametrize(("start", "is_short"), [("2021-01-01", True), ("2018-01-01", False)])
def test_short_history_check_reports_uncovered_window(start, is_short):
    visits = pd.DataFrame({"city": "city 1", "at": pd.date_range(start, "2024-01-01")})
    task = make_customer_task(time="joined", tables={"visits": {"path": visits, "on": "city", "time": "at"}})
    assert (
        "table 'visits' does not cover the last 112d" in run_checks(task).get("short_history", "")
    ) == is_short


def test_drift_check_ignores_boolean_spelling():
    assert (
        run_checks(
            add_column(make_customer_task(), "member", ["TRUE", "FALSE"] * 300, ["True", "False"] * 100)
        )
        == {}
    )
