import runpy
import sys
import tomllib
from importlib import metadata

import pytest
from packaging.requirements import Requirement

import art_unsloth as au
from art_unsloth import extras
from art_unsloth.backends import choice
from art_unsloth.backends.hardware import Gpu
from art_unsloth.preflight.doctor import FOR_EXAMPLES_AND_TESTS, GPU_PACKAGES
from tests.conftest import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]


def versions(lines):
    parsed = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {each.name.replace("_", "-"): each.specifier for each in parsed}


def test_a_checkout_and_a_wheel_with_every_extra_need_the_same():
    everything = PROJECT["dependencies"] + [line for each in EXTRAS.values() for line in each]
    listed = (ROOT / "requirements.txt").read_text().splitlines() + EXTRAS["reasoning-gym"]
    assert versions(everything) == versions(listed)


def test_doctor_knows_what_is_optional():
    assert versions(EXTRAS["gpu"]).keys() == GPU_PACKAGES
    assert versions(EXTRAS["examples"] + EXTRAS["test"]).keys() == FOR_EXAMPLES_AND_TESTS


def test_a_gpu_without_the_gpu_extra_gets_its_install_command(monkeypatch, tmp_path):
    def missing(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(choice, "nvidia_gpus", lambda: [Gpu("a GPU", 8, 8.6, "580")])
    monkeypatch.setattr(choice, "missing_build_tools", list)
    monkeypatch.setattr(choice.metadata, "version", missing)
    config = au.load_config("qwen-test")
    with pytest.raises(au.InputError, match=r"pip install -r \S+requirements.txt"):
        choice.choose_backend(config)
    monkeypatch.setattr(extras, "_CHECKOUT", tmp_path)
    with pytest.raises(au.InputError, match=r"pip install 'art-unsloth\[gpu\]'"):
        choice.choose_backend(config)


def test_an_environment_without_pip_gets_a_command_that_works_there(monkeypatch, tmp_path):
    (tmp_path / "pyvenv.cfg").write_text("home = /usr/bin\nuv = 0.9.0\n")
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(metadata, "distributions", lambda name: [])
    assert extras.install_command("gpu").startswith("uv pip install --python ")


def test_the_example_names_the_command_for_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(SystemExit, match=r"stable_baselines3.*pip install"):
        runpy.run_path(ROOT / "examples" / "tetris_dqn.py")
