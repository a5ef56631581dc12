"""The installed packages against requirements.txt and each other, with the fixing commands."""

import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion

from art_unsloth.extras import is_made_by_uv, pip_install
from art_unsloth.preflight.doctor.finding import Finding

GPU_PACKAGES = {"unsloth", "unsloth-zoo", "vllm", "vllm-bnb-plugin", "torchvision"}
FOR_EXAMPLES_AND_TESTS = {
    *("matplotlib", "stable-baselines3"),
    *("hypothesis", "playwright", "pytest", "pytest-xdist"),
}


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
        """A finding for each pin. The looser requirements are named only when unmet."""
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
        """For when the version is right, and the build or the files are not."""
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
