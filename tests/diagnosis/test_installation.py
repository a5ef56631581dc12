"""The doctor's findings, on made-up installations and GPUs."""

import os
import shlex
import sys

import pytest

from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.preflight import doctor
from art_unsloth.preflight.doctor import Packages, examine_gpus, examine_kernels

PINS = """
# A comment
unsloth==2026.1; sys_platform != "nowhere"
trl==1.15.0  # another
torch==2.13.0
torchvision==0.28.0
elsewhere==1; sys_platform == "nowhere"
rich>=14
pytest>=8
"""
SOUND = {
    "unsloth": ["2026.1", "trl>=1.0,<=1.15.0", "tyro>=1", 'flash>=9; extra == "fast"'],
    "trl": ["1.15.0"],
    "torch": ["2.13.0"],
    "torchvision": ["0.28.0", "torch==2.13.0"],
    "rich": ["15.0"],
    "tyro": ["1.0"],
    "pip": ["25.0"],
}
PYTHON = shlex.quote(sys.executable)
PIP = f"{PYTHON} -m pip install"


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """Write the sound set as dist-info folders, with changes: [version, *requirements] or None."""
    (tmp_path / "requirements.txt").write_text(PINS)
    monkeypatch.setattr(
        "art_unsloth.preflight.doctor.requirements_file",
        lambda: tmp_path / "requirements.txt",
    )

    def installed(**changes):
        for name, package in (SOUND | changes).items():
            if package:
                version, *requirements = package
                lines = [f"Name: {name}", f"Version: {version}"]
                lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
                folder = tmp_path / f"{name}-{version}.dist-info"
                folder.mkdir()
                (folder / "METADATA").write_text("\n".join(lines))
        return Packages([str(tmp_path)])

    return installed


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def listing(*gpus):
        rows = [f"{i}, GPU-{i}, Some GPU, 24576, {gpu}" for i, gpu in enumerate(gpus)]
        program = tmp_path / "nvidia-smi"
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{row}'\n" for row in rows))
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    return listing


def package_findings(packages, has_gpu=True):
    return [
        *packages.examine_requirements(has_gpu=has_gpu),
        *packages.examine_conflicts(),
        *packages.examine_torch_build(),
    ]


def problems(findings):
    return {finding.subject: finding for finding in findings if finding.status == "problem"}


def test_a_sound_set_lists_its_pins(installed, tmp_path):
    (tmp_path / "half_removed-1.dist-info").mkdir()
    findings = package_findings(installed(unrelated=["1.0", "trl<1"]))
    assert {finding.status for finding in findings} == {"ok"}
    subjects = [finding.subject for finding in findings]
    assert subjects == ["unsloth", "trl", "torch", "torchvision", "conflicts"]


def test_a_trl_newer_than_unsloth_allows(installed):
    found = problems(package_findings(installed(trl=["1.16.0"])))
    assert set(found) == {"trl", "conflict"}
    assert found["conflict"].detail == (
        "unsloth 2026.1 needs trl<=1.15.0,>=1.0, but trl 1.16.0 is installed."
    )
    assert found["conflict"].fix == f"{PIP} unsloth==2026.1 trl==1.15.0"


@pytest.mark.parametrize(
    ("changes", "subject", "arguments"),
    [
        ({"rich": ["13.0"]}, "rich", "'rich>=14'"),
        ({"rich": ["not.a.version"]}, "rich", "'rich>=14'"),
        ({"tyro": None}, "conflict", "unsloth==2026.1"),
        ({"tyro": ["1.0", "old>=2"], "old": ["1"]}, "conflict", "'old>=2'"),
        (
            {"torch": ["2.13.0+cpu"]},
            "torch build",
            "--force-reinstall torch==2.13.0 torchvision==0.28.0",
        ),
    ],
)
def test_one_fault_is_one_problem_with_its_command(installed, changes, subject, arguments):
    found = problems(package_findings(installed(**changes)))
    assert {name: finding.fix for name, finding in found.items()} == {subject: f"{PIP} {arguments}"}


@pytest.mark.parametrize(
    ("made_by", "command"),
    [
        ("uv = 0.13", f"uv pip install --python {PYTHON} --reinstall-package=trl trl==1.15.0"),
        ("", f"{PYTHON} -m ensurepip && {PIP} --force-reinstall trl==1.15.0"),
    ],
)
def test_commands_work_without_pip(installed, tmp_path, monkeypatch, made_by, command):
    (tmp_path / "pyvenv.cfg").write_text(f"home = /usr/bin\n{made_by}\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert installed(pip=None).reinstall("trl") == command


def test_gpu_packages_matter_only_with_a_gpu(installed):
    packages = installed(unsloth=None, torchvision=None, trl=None, torch=["2.13.0+cpu"])
    assert set(problems(package_findings(packages))) == {"unsloth", "torchvision", "trl"}
    without_gpu = package_findings(packages, has_gpu=False)
    assert set(problems(without_gpu)) == {"trl"}
    assert [f.subject for f in without_gpu if f.status == "note"] == ["unsloth", "torchvision"]


@pytest.mark.parametrize(
    ("gpus", "statuses"),
    [
        ([], ["note"]),
        (["7.5, 580.65.06"], ["ok", "ok"]),
        (["6.1, 580.65.06"], ["problem", "ok"]),
        (["8.9, 575.57"], ["ok", "problem"]),
        (["12.0, 590.1", "6.1, 590.1"], ["ok", "note", "ok"]),
    ],
)
def test_gpus_then_driver(nvidia_smi, gpus, statuses):
    nvidia_smi(*gpus)
    findings = list(examine_gpus(nvidia_gpus()))
    assert [finding.status for finding in findings] == statuses
    assert all(finding.fix for finding in problems(findings).values())


FAKE_TORCH = """
from unittest.mock import MagicMock
cuda, Generator, randn = MagicMock(), MagicMock(), MagicMock()
cuda.is_available.return_value = False
"""
FAKE_BITSANDBYTES = """
from unittest.mock import MagicMock
quantize_4bit, dequantize_4bit = MagicMock(), MagicMock()
dequantize_4bit().__sub__().norm().__truediv__.return_value = float("{}")
"""


@pytest.fixture
def libraries(tmp_path, monkeypatch):
    """Puts source in the place of torch and bitsandbytes, for child processes only."""

    def install(torch, bitsandbytes=""):
        (package := tmp_path / "fakes" / "bitsandbytes").mkdir(parents=True)
        (package / "__init__.py").touch()
        (package / "functional.py").write_text(bitsandbytes)
        package.with_name("torch.py").write_text(torch)
        monkeypatch.setenv("PYTHONPATH", str(package.parent))

    return install


@pytest.mark.parametrize(
    ("torch", "bitsandbytes", "has_gpu", "subject", "words"),
    [
        ("import no_torch", "", False, "torch device", "No module named 'no_torch'"),
        (FAKE_TORCH, FAKE_BITSANDBYTES.format(0.1), True, "torch device", "not see the GPU"),
        (FAKE_TORCH, FAKE_BITSANDBYTES.format(0.9), False, "4-bit", "90% wrong"),
        (FAKE_TORCH, FAKE_BITSANDBYTES.format("nan"), False, "4-bit", "wrong"),
        (FAKE_TORCH, "import signal; signal.raise_signal(9)", False, "4-bit", "crashed"),
    ],
    ids=["no torch", "no GPU", "wrong values", "NaN", "crash"],
)
def test_a_broken_library_is_a_finding(
    installed, libraries, torch, bitsandbytes, has_gpu, subject, words
):
    libraries(torch, bitsandbytes)
    (finding,) = problems(examine_kernels(installed(), has_gpu=has_gpu)).values()
    assert finding.subject == subject and words in finding.detail and finding.fix


def test_a_library_that_hangs_is_a_finding(installed, libraries, monkeypatch):
    libraries("import time; time.sleep(60)")
    monkeypatch.setattr(doctor, "PROBE_SECONDS", 0.2)
    (finding,) = examine_kernels(installed(), has_gpu=False)
    assert finding.status == "problem" and "no answer" in finding.detail


@pytest.mark.slow
def test_this_installation_with_the_real_torch_and_bitsandbytes():
    statuses = {finding.subject: finding.status for finding in doctor.examine()}
    assert [statuses[subject] for subject in ("python", "trl", "4-bit")] == ["ok"] * 3
