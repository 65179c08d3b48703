"""`make gpu-check` names each failure and carries on, shown on stand-in tests that need no card."""

from pathlib import Path

import pytest

from benchmarks import gpu_check

TESTS = """
import os, pathlib, pytest
pytestmark = pytest.mark.cuda

def test_fails(): assert 1 == 2
def test_is_logged_at_once(): assert "test_fails" in pathlib.Path("../failures.log").read_text()
def test_crashes(): os._exit(9)
def test_last(): pathlib.Path("reached").touch()
"""


@pytest.fixture
def check(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(gpu_check.ROOT))
    Path("work/tests").mkdir(parents=True)
    Path(gpu_check.STARTED).touch()
    return gpu_check.Check(tmp_path, tmp_path / "work")


def test_failed_and_crashed_tests_are_named_and_the_rest_still_run(check):
    Path("work/tests/test_some.py").write_text(TESTS)
    check.tests([], 120)
    assert Path("failures.log").read_text().splitlines() == [
        "FAILED tests/test_some.py::test_fails: assert 1 == 2",
        "FAILED tests/test_some.py::test_crashes: crashed its process, or hung (exit status 9)",
    ]
    assert Path("work/reached").exists()


def test_a_part_is_stopped_at_its_time_limit(check):
    assert not check.part("benchmark", ["-c", "import time; time.sleep(600)"], 0)
    assert Path("failures.log").read_text() == "FAILED benchmark: stopped at its time limit of 0 s\n"


def test_missing_packages_are_named(check):
    assert not check.has_packages({"project": {"dependencies": ["torch>=2", "not-installed>=1"]}}, None)
    assert "lacks not-installed>=1. Install" in Path("failures.log").read_text()
