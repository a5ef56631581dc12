"""Whether this environment can train: versions, card, driver and bitsandbytes.

Nothing here imports what it examines, since a broken package may take the process down with it.
"""

import json
import platform
import shlex
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from art_unsloth.backends.hardware import (
    INSTALL_BUILD_TOOLS,
    MIN_COMPUTE_CAPABILITY,
    MIN_DRIVER,
    Card,
    driver_failure,
    missing_build_tools,
    nvidia_cards,
)

MIN_PYTHON = (3, 11)
GPU_PACKAGES = {"unsloth", "unsloth-zoo", "vllm", "vllm-bnb-plugin", "torchvision"}
FOR_EXAMPLES_AND_TESTS = {
    *("matplotlib", "stable-baselines3"),
    *("hypothesis", "playwright", "pytest", "pytest-xdist"),
}
PROBE_SECONDS = 120.0
MAX_NF4_ERROR = 0.2  # relative; a sound round trip of normal values loses about 0.09

# Each result is printed as soon as it is known, so that a crash shows how far it got.
_PROBE = """
import json, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
print("\\nprobe", json.dumps({"device": device}), flush=True)
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(device)
restored = dequantize_4bit(*quantize_4bit(weights, quant_type="nf4"))
error = float((restored - weights).norm() / weights.norm())
print("\\nprobe", json.dumps({"error": error}), flush=True)
"""


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None


def examine() -> list[Finding]:
    cards = nvidia_cards()
    packages = Packages()
    return [
        examine_python(),
        *packages.examine_requirements(has_card=bool(cards)),
        *packages.examine_conflicts(),
        *packages.examine_torch_build(),
        *examine_cards(cards),
        *(
            Finding("build tools", "problem", f"Triton needs {tool}.", INSTALL_BUILD_TOOLS)
            for tool in (missing_build_tools() if cards else ())
        ),
        *examine_kernels(packages, has_card=bool(cards)),
    ]


def examine_python() -> Finding:
    version = platform.python_version()
    if sys.version_info >= MIN_PYTHON:
        return Finding("python", "ok", f"{version}, at {sys.executable}")
    fix = "Make a new environment with Python {}.{} or newer.".format(*MIN_PYTHON)
    return Finding("python", "problem", f"{version} is too old.", fix)


def requirements_file() -> Path:
    package = Path(__file__).parents[1]
    in_wheel = package / "requirements.txt"
    return in_wheel if in_wheel.exists() else package.parent / "requirements.txt"


class Packages:
    """What is installed, by its metadata, beside what requirements.txt asks for."""

    def __init__(self, search_path: list[str] | None = None) -> None:
        self.installed: dict[str, metadata.Distribution] = {}
        for package in metadata.distributions(path=search_path or sys.path):
            # A half-removed package has no name. Of two copies, Python imports the first.
            if (name := package.metadata["Name"]) and package.version:
                self.installed.setdefault(canonicalize_name(name), package)
        lines = requirements_file().read_text(encoding="utf-8").splitlines()
        self.required = _applicable([line.partition("#")[0] for line in lines])

    def examine_requirements(self, *, has_card: bool) -> Iterator[Finding]:
        """A finding for each pin. The looser requirements are named only when unmet."""
        for name, wanted in self.required.items():
            if name not in self.installed:
                if name in GPU_PACKAGES and not has_card:
                    yield Finding(name, "note", "Not installed; only a GPU needs it.")
                elif name not in FOR_EXAMPLES_AND_TESTS:
                    yield Finding(name, "problem", "Not installed.", self.install(name))
                continue
            version = self.installed[name].version
            if not _allows(wanted, version):
                detail = f"{version} is installed, but this release needs {_spelled(wanted)}."
                yield Finding(name, "problem", detail, self.install(name))
            elif str(wanted.specifier).startswith("=="):
                yield Finding(name, "ok", version)

    def examine_conflicts(self) -> list[Finding]:
        """Unmet requirements of the packages that ours pull in. Others cannot hurt a run."""
        findings = []
        used = [name for name in self.required if name in self.installed]
        for name in used:  # grows as it goes
            package = self.installed[name]
            for other, wanted in _applicable(package.requires or []).items():
                found = self.installed.get(other)
                if found and other not in used:
                    used.append(other)
                if found and _allows(wanted, found.version):
                    continue
                state = f"{other} {found.version} is installed" if found else "it is not installed"
                detail = f"{name} {package.version} needs {_spelled(wanted)}, but {state}."
                fix = self._mend(name, wanted)
                findings.append(Finding("conflict", "problem", detail, fix))
        return findings or [Finding("conflicts", "ok", "The packages' own requirements agree.")]

    def examine_torch_build(self) -> Iterator[Finding]:
        torch, vision = self.installed.get("torch"), self.installed.get("torchvision")
        if torch and vision and "+cpu" in torch.version and "+cpu" not in vision.version:
            detail = f"torchvision {vision.version} fails to import beside torch {torch.version}."
            yield Finding("torch build", "problem", detail, self.reinstall("torch", "torchvision"))

    def install(self, *names: str, options: tuple[str, ...] = ()) -> str:
        """The command that installs these as required, in this very environment."""
        wanted = [_spelled(self.required[n]) if n in self.required else n for n in names]
        python = shlex.quote(sys.executable)
        arguments = shlex.join([*options, *wanted])
        if "pip" in self.installed:
            return f"{python} -m pip install {arguments}"
        if _made_by_uv():
            return f"uv pip install --python {python} {arguments}"
        return f"{python} -m ensurepip && {python} -m pip install {arguments}"

    def reinstall(self, *names: str) -> str:
        """For when the version is right, and the build or the files are not."""
        if "pip" not in self.installed and _made_by_uv():
            return self.install(*names, options=tuple(f"--reinstall-package={n}" for n in names))
        return self.install(*names, options=("--force-reinstall",))

    def _mend(self, name: str, wanted: Requirement) -> str:
        # Naming both sides makes the installer move whichever has strayed from its pin.
        if (other := canonicalize_name(wanted.name)) in self.required:
            return self.install(name, other)
        return self.install(name) if name in self.required else self.install(_spelled(wanted))


def _applicable(lines: list[str]) -> dict[str, Requirement]:
    """The requirements that hold on this machine with no extras, by package."""
    requirements: dict[str, Requirement] = {}
    for line in lines:
        try:
            requirement = Requirement(line.strip())
        except InvalidRequirement:  # a blank line, an installer's option, or outdated metadata
            continue
        if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
            first = requirements.setdefault(canonicalize_name(requirement.name), requirement)
            first.specifier &= requirement.specifier
    return requirements


def _allows(requirement: Requirement, version: str) -> bool:
    try:
        return requirement.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False


def _spelled(requirement: Requirement) -> str:
    return f"{requirement.name}{requirement.specifier}"


def _made_by_uv() -> bool:
    settings = Path(sys.prefix, "pyvenv.cfg")
    return settings.exists() and "\nuv =" in settings.read_text(encoding="utf-8")


def examine_cards(cards: list[Card]) -> Iterator[Finding]:
    if not cards and (failure := driver_failure()):
        fix = "Restart the machine, or reinstall the driver."
        yield Finding("driver", "problem", f"nvidia-smi fails: {failure}", fix)
        return
    if not cards:
        detail = "No NVIDIA card answers nvidia-smi, so only the portable backend can run."
        yield Finding("card", "note", detail)
        return
    for position, card in enumerate(cards):
        capability = card.compute_capability
        detail = f"{card.name}, {card.memory_gib:.1f} GiB, compute capability {capability}"
        if capability >= MIN_COMPUTE_CAPABILITY:
            yield Finding("card", "ok", detail)
        else:  # a run uses the first card only
            detail += f"; torch needs {MIN_COMPUTE_CAPABILITY} or more."
            fix = "Choose a newer card with CUDA_VISIBLE_DEVICES, or set model.device=cpu."
            yield Finding("card", "note" if position else "problem", detail, fix)
    driver = cards[0].driver
    if not cards[0].has_old_driver:
        yield Finding("driver", "ok", driver)
    else:
        fix = f"Install NVIDIA driver {MIN_DRIVER} or newer (under WSL, on Windows itself)."
        yield Finding("driver", "problem", f"{driver} cannot run torch's CUDA 13 build.", fix)


def examine_kernels(packages: Packages, *, has_card: bool) -> Iterator[Finding]:
    """Unsloth falls back to 16-bit in silence when bitsandbytes is broken, so really run it."""
    results, failure = _run_probe()
    if (device := results.get("device")) is None:
        detail = f"torch does not load: {failure}"
        yield Finding("torch device", "problem", detail, packages.reinstall("torch"))
        return
    if has_card and device != "cuda":
        fix = f"If the driver is new enough: {packages.reinstall('torch', 'torchvision')}"
        yield Finding("torch device", "problem", "torch does not see the card.", fix)
    else:
        yield Finding("torch device", "ok", f"torch runs on {device}.")
    if (error := results.get("error")) is not None and error < MAX_NF4_ERROR:
        yield Finding("4-bit", "ok", f"bitsandbytes quantises and restores a tensor on {device}.")
    else:
        cause = failure if error is None else f"a tensor comes back {error:.0%} wrong."
        detail = f"bitsandbytes fails on {device}: {cause}"
        yield Finding("4-bit", "problem", detail, packages.reinstall("bitsandbytes"))


def _run_probe() -> tuple[dict, str]:
    """What the probe reported, and why it stopped if that is not everything."""
    command = [sys.executable, "-P", "-c", _PROBE]
    try:
        done = subprocess.run(command, capture_output=True, timeout=PROBE_SECONDS)
        output, errors = done.stdout, done.stderr.decode(errors="replace").strip().splitlines()
        failure = errors[-1] if errors else f"it ended with status {done.returncode}."
        if done.returncode < 0:
            failure = f"it crashed with signal {-done.returncode}."
    except subprocess.TimeoutExpired as timeout:
        output, failure = timeout.stdout or b"", f"no answer in {PROBE_SECONDS:.0f} s."
    reports = [json.loads(line[6:]) for line in output.splitlines() if line.startswith(b"probe {")]
    return {key: value for report in reports for key, value in report.items()}, failure
