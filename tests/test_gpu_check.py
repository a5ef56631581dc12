"""The GPU check, rehearsed in part. docs/benchmarks.md says how to rehearse all of it."""

import json
import subprocess
import sys
import zipfile

import pytest

from benchmarks.gpu_check.__main__ import PRETEND_GPU
from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.running import run_parts
from tests.conftest import ROOT

pytestmark = pytest.mark.slow


def check(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_check", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_rehearsed_part_reports_its_figures_and_says_that_it_is_no_gpus(tmp_path):
    name, file = "trials of llama-8b, torch, 4-bit, float16", tmp_path / "report.json"
    done = check("--pretend", "--only", name, "--report", file)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(file.read_text())
    assert report["is_rehearsal"] and "CPU" in report["gpu"]
    part = report["parts"][name]
    assert part["guard_gap"] < part["guard_limit"]
    assert all(0 < part[f"{what}_error"] < 0.05 for what in ("gradient", "adamw", "merge"))


def test_a_part_that_fails_stops_only_those_that_need_it(tmp_path):
    parts = [
        Part("broken", "weights:save", {"model": "no such model", "is_whole": True}),
        Part("dependent", "machine:describe", after="broken"),
        Part("independent", "machine:describe"),
    ]
    results = dict(run_parts(parts, PRETEND_GPU, tmp_path, 600, is_rehearsal=True))
    assert [results[part.name]["status"] for part in parts] == ["failed", "failed", "ok"]
    assert "KeyError: 'no such model'" in results["broken"]["log"]


def test_parts_that_the_time_does_not_reach_are_reported_and_fail_the_check(tmp_path):
    done = check("--pretend", "--minutes", 0.001, "--report", tmp_path / "report.json")
    parts = json.loads((tmp_path / "report.json").read_text())["parts"]
    assert done.returncode == 1 and parts["learning on unsloth"]["status"] == "late"


def test_the_pack_is_small_and_holds_what_the_bare_machine_lacks(tmp_path):
    done = check("--pack", tmp_path)
    assert done.returncode == 0, done.stderr
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 55 * 2**20
    names = set(zipfile.ZipFile(tmp_path / "check.zip").namelist())
    assert "packages/bitsandbytes/libbitsandbytes_cuda130.so" in names
    assert {"packages/unsloth/", "packages/trl/", "presets/qwen-test.yaml"} <= names
    assert not {"packages/torch/", "packages/vllm/"} & names
    assert any("pydantic_core" in name and "cpython-312" in name for name in names)
