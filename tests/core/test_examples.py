"""The demo and the docs' code run as written."""

import re
import runpy
from pathlib import Path

import pandas as pd
import pytest

from podium.task import load_task
from support import COSTLY_OPERATORS

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()
]


def test_demo_serves_submitted_prediction(tmp_path, capsys):
    demo = runpy.run_path(str(ROOT / "examples" / "demo.py"))
    task = load_task(demo["TASK"]).with_keys(trials=1, exclude=COSTLY_OPERATORS)
    demo["main"](tmp_path / "demo", task, budget=300)
    submitted = pd.read_csv(tmp_path / "demo" / "submission.csv")["late"]
    assert f"over gRPC: {submitted[0]:.6f}" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documentation_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for block in re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE):
        exec(compile(block, page.name, "exec"), names)
    assert len(names) > 2
