"""The `doctor` command's checks of the installation: versions, GPU, driver and bitsandbytes.

A broken package can crash the process that imports it, so only a child process imports them.
"""

import platform
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from art_unsloth.backends.hardware import (
    INSTALL_BUILD_TOOLS,
    MIN_COMPUTE_CAPABILITY,
    MIN_DRIVER,
    Gpu,
    driver_failure,
    missing_build_tools,
    nvidia_gpus,
    pin_gpus,
)
from art_unsloth.children import Child, ChildEndedError, ChildError
from art_unsloth.extras import is_made_by_uv, pip_install

PROBE_SECONDS = 120.0
MAX_NF4_ERROR = 0.2  # relative; a sound round trip of normal values loses about 0.09

GPU_PACKAGES = {"unsloth", "unsloth-zoo", "vllm", "vllm-bnb-plugin", "torchvision"}
FOR_EXAMPLES_AND_TESTS = {
    *("matplotlib", "stable-baselines3"),
    *("hypothesis", "playwright", "pytest", "pytest-xdist"),
    *("langchain", "langchain-openai", "openai-agents", "pydantic-ai-slim"),
    *("mcp-server-git", "mcp-server-time", "renderers"),
    *("ipykernel", "nbclient", "nbformat"),
}


@dataclass(frozen=True)
class Finding:
    """One line of `doctor`'s report."""

    subject: str
    status: Literal["ok", "note", "problem"]
    detail: str
    fix: str | None = None


def examine() -> list[Finding]:
    pin_gpus()  # so that the kernels are tried on the GPU that a run would take
    gpus = nvidia_gpus()
    packages = Packages()
    return [
        Finding("python", "ok", f"{platform.python_version()}, at {sys.executable}"),
        *packages.examine_requirements(has_gpu=bool(gpus)),
        *packages.examine_conflicts(),
        *packages.examine_torch_build(),
        *examine_gpus(gpus),
        *(
            Finding("build tools", "problem", f"Triton needs {tool}.", INSTALL_BUILD_TOOLS)
            for tool in (missing_build_tools() if gpus else ())
        ),
        *examine_kernels(packages, has_gpu=bool(gpus)),
    ]


def examine_gpus(gpus: list[Gpu]) -> Iterator[Finding]:
    if not gpus and (failure := driver_failure()):
        fix = "Restart the machine, or reinstall the driver."
        yield Finding("driver", "problem", f"nvidia-smi fails: {failure}", fix)
        return
    if not gpus:
        detail = "No NVIDIA GPU answers nvidia-smi, so only the portable backend can run."
        yield Finding("GPU", "note", detail)
        return
    for position, gpu in enumerate(gpus):
        capability = gpu.compute_capability
        detail = f"{gpu.name}, {gpu.memory_gib:.1f} GiB, compute capability {capability}"
        if gpu.is_supported:
            yield Finding("GPU", "ok", detail)
        else:  # a run uses the first GPU only
            detail += f"; torch needs {MIN_COMPUTE_CAPABILITY} or more."
            fix = "Use a newer GPU, or set model.device=cpu."
            yield Finding("GPU", "note" if position else "problem", detail, fix)
    driver = gpus[0].driver
    if not gpus[0].has_old_driver:
        yield Finding("driver", "ok", driver)
    else:
        fix = f"Install NVIDIA driver {MIN_DRIVER} or newer (under WSL, on Windows itself)."
        yield Finding("driver", "problem", f"{driver} cannot run torch's CUDA 13 build.", fix)


def examine_kernels(packages: "Packages", *, has_gpu: bool) -> Iterator[Finding]:
    """Really run bitsandbytes. If it is broken, Unsloth loads 16-bit weights without a word."""
    with closing(Child(output=subprocess.DEVNULL)) as child:
        device, failure = _probe(child, torch_device)
        if failure:
            detail = f"torch does not load: {failure}"
            yield Finding("torch device", "problem", detail, packages.reinstall("torch"))
            return
        error, failure = _probe(child, nf4_error, device)
    if has_gpu and device != "cuda":
        fix = f"If the driver is new enough: {packages.reinstall('torch', 'torchvision')}"
        yield Finding("torch device", "problem", "torch does not see the GPU.", fix)
    else:
        yield Finding("torch device", "ok", f"torch runs on {device}.")
    if not failure and error < MAX_NF4_ERROR:
        yield Finding("4-bit", "ok", f"bitsandbytes quantises and restores a tensor on {device}.")
    else:
        cause = failure or f"a tensor comes back {error:.0%} wrong."
        detail = f"bitsandbytes fails on {device}: {cause}"
        yield Finding("4-bit", "problem", detail, packages.reinstall("bitsandbytes"))


def _probe(child: Child, function: Callable[..., Any], *arguments: Any) -> tuple[Any, str]:
    """The function's result in the child, or else why there is none."""
    try:
        return child.submit(function, *arguments).result(PROBE_SECONDS), ""
    except ChildEndedError as error:
        return None, f"it crashed, and {error}."
    except ChildError as error:
        return None, str(error)
    except TimeoutError:
        return None, f"it gave no answer in {PROBE_SECONDS:.0f} s."


def torch_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"


def nf4_error(device: str) -> float:
    """The relative error of a tensor that is quantised to 4 bits and restored."""
    import torch
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    weights = torch.randn(64, 64, generator=torch.Generator().manual_seed(0)).to(device)
    restored = dequantize_4bit(*quantize_4bit(weights, quant_type="nf4"))
    return float((restored - weights).norm() / weights.norm())


def requirements_file() -> Path:
    package = Path(__file__).parents[2]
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

    def examine_requirements(self, *, has_gpu: bool) -> Iterator[Finding]:
        """Report each pinned package. A looser requirement is reported only if it is unmet."""
        for name, wanted in self.required.items():
            if name not in self.installed:
                if name in GPU_PACKAGES and not has_gpu:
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
        """Unmet requirements of the packages that we depend on. Other packages are ignored."""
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
                fix = self._fix(name, wanted)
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
        return pip_install([*options, *wanted], has_pip="pip" in self.installed)

    def reinstall(self, *names: str) -> str:
        """The command for a package whose version is right, but whose build or files are not."""
        if "pip" not in self.installed and is_made_by_uv():
            return self.install(*names, options=tuple(f"--reinstall-package={n}" for n in names))
        return self.install(*names, options=("--force-reinstall",))

    def _fix(self, name: str, wanted: Requirement) -> str:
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
