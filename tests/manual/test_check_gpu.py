"""scripts/check_gpu.py must not report as good what failed or hung."""

import importlib
from pathlib import Path

import pytest
from helpers import ROOT

CASES = """
import pytest

@pytest.mark.parametrize("value", [1, 2, 3])
def test_sum(value):
    assert value < 3, "a | b\\nc"

def test_ranks():
    pytest.skip("needs two GPUs")
"""


@pytest.fixture
def check_gpu(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("check_gpu")


def test_the_table_names_each_failed_case_and_each_skip(check_gpu, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "xdist.plugin")
    Path("tests").mkdir()
    Path("tests/test_cuda_new.py").write_text(CASES)
    rows = check_gpu.run_tests("cuda", 0, 60, Path.cwd())
    expected = [("ranks", "1 skipped"), ("sum", "2 passed"), ("sum[3]", "FAILED")]
    assert [row[:2] for row in rows[:-1]] == expected and rows[-1].result.startswith("FAILED")
    table = check_gpu.markdown(rows)
    assert r"a \| b c" in table and "needs two GPUs" in table and len(table.splitlines()) == 6


@pytest.mark.parametrize(
    ("code", "detail"),
    [("import time; time.sleep(60)", "ran out of time"), ("1 / 0", "ZeroDivisionError"), ("pass", "exit status 0")],
)
def test_a_stage_that_hangs_or_breaks_or_measures_nothing_has_failed(check_gpu, code, detail):
    seconds = check_gpu.GRACE_SECONDS + (0.2 if "sleep" in code else 30)
    (row,) = check_gpu.run_stage("stage", ["-c", code], seconds, Path.cwd(), list)
    assert row.result.startswith("FAILED") and detail in row.detail
