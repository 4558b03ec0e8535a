"""The benchmark's process runner, which needs no GPU."""

import json
import multiprocessing
import os
import time
from functools import partial

import pytest

from benchmarks.processes import Limits, run_jobs

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def take_a_turn(row, *, then=None):
    row.record(prepared=time.monotonic())
    with row.alone():
        began = time.monotonic()
        time.sleep(0.02)
        row.record(turn=[began, time.monotonic()])
        if then:
            then()
    row.record(resumed=time.monotonic())


def run_in_processes(tmp_path, jobs):
    limits = Limits(working=2, alive=8, timeout=60, turn_timeout=3)
    path = tmp_path / "run.json"
    run_jobs(jobs, multiprocessing.get_context("fork"), limits, {"rows": {}}, path)
    return json.loads(path.read_text())["rows"]


def test_a_job_has_its_turn_while_the_others_are_idle(tmp_path):
    rows = run_in_processes(tmp_path, dict.fromkeys("abc", take_a_turn)).values()
    moments = [moment for turn in sorted(row["turn"] for row in rows) for moment in turn]
    assert moments == sorted(moments)
    assert max(row["prepared"] for row in rows) <= moments[0]
    assert min(row["resumed"] for row in rows) >= moments[-1]


def test_a_job_that_raises_dies_or_hangs_costs_only_its_own_row(tmp_path):
    rows = run_in_processes(
        tmp_path,
        {
            "raises": partial(take_a_turn, then=lambda: 1 / 0),
            "dies": partial(take_a_turn, then=lambda: os._exit(3)),
            "hangs": partial(take_a_turn, then=lambda: time.sleep(60)),
            "works": take_a_turn,
        },
    )
    assert all("turn" in row for row in rows.values())
    assert "errors" not in rows["works"]
    assert "ZeroDivisionError" in rows["raises"]["errors"]["job"]["message"]
    assert "exit code 3" in rows["dies"]["errors"]["job"]["message"]
    assert rows["hangs"]["errors"]["job"]["message"] == "timed out"
    assert "take_a_turn" in rows["hangs"]["errors"]["job"]["traceback"]
