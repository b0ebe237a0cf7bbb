import numpy as np
import pytest

import podium_ctr
from podium.testing import conformance

pytestmark = pytest.mark.slow


def test_ctr_plugin_passes_conformance_checks(make_click_task):
    task, _ = make_click_task(
        users=200, rows=2000, operators=["codes", "behaviour"], folds=3, position="slot"
    )
    rows = np.arange(len(task.train))
    task = task.with_keys(train=task.train.assign(slot=rows % 3, dwell=rows % 7), training_only="dwell")
    checks = conformance(podium_ctr, task)
    assert {"behaviour", "fm", "ffm", "calibration"} <= {check.part for check in checks}
    for check in checks:
        check()
