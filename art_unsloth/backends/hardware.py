"""What the machine has, found without importing torch."""

import functools
import os
import platform
import shutil
import subprocess
import sysconfig
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

GIB = 2**30
# Unsloth would allow 8 to 32 on a small card, though it measured no cost in memory up to 64.
VLLM_MOST_SEQUENCES = 64
VLLM_MIN_CONTEXT = 32  # for the guard's probes, however short the run's own episodes are
# The pinned torch is built for CUDA 13, and has no kernels for older cards.
MIN_COMPUTE_CAPABILITY = 7.5
MIN_DRIVER = 580
INSTALL_BUILD_TOOLS = "On Debian and Ubuntu: sudo apt install build-essential python3-dev"
_NO_DEVICES = 6  # nvidia-smi's exit status


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    compute_capability: float
    driver: str

    @property
    def has_old_driver(self) -> bool:
        return _number(self.driver.partition(".")[0]) < MIN_DRIVER


class _DriverError(Exception):
    pass


def nvidia_cards() -> list[Card]:
    """The cards that this process may use."""
    try:
        rows = _visible(_list_cards(shutil.which("nvidia-smi")), 4)
    except _DriverError:
        return []
    return [
        Card(name, _number(mebibytes) / 1024, _number(capability), driver)
        for name, mebibytes, capability, driver in rows
    ]


def driver_failure() -> str | None:
    """What nvidia-smi says, if it is installed and fails for another reason than having no card."""
    try:
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            _list_cards(shutil.which("nvidia-smi"))
    except _DriverError as error:
        return str(error)
    return None


def free_memory_gib() -> float:
    """Of the first card, just now. 0 if the driver does not say."""
    with suppress(_DriverError):
        for (mebibytes,) in _visible(_ask_driver(shutil.which("nvidia-smi"), "memory.free"), 1):
            return _number(mebibytes) / 1024
    return 0.0


@functools.cache
def _list_cards(program: str | None) -> str:
    """nvidia-smi can take seconds to wake an idle card. A failure is not remembered."""
    return _ask_driver(program, "name,memory.total,compute_cap,driver_version")


def _ask_driver(program: str | None, fields: str) -> str:
    if not program:
        return ""
    command = [program, f"--query-gpu=index,uuid,{fields}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except OSError:
        return ""
    except subprocess.TimeoutExpired:
        raise _DriverError("it does not answer") from None
    if done.returncode not in (0, _NO_DEVICES):
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise _DriverError(said or "it gives no reason")
    return done.stdout


def _visible(listing: str, fields: int) -> list[list[str]]:
    """The fields of each card that CUDA_VISIBLE_DEVICES leaves, in its order."""
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    rows = [row for row in rows if len(row) == 2 + fields]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for name in wanted for row in rows if _is_named(row[0], row[1], name)]
    return [row[2:] for row in rows]


def missing_build_tools() -> list[str]:
    """Triton compiles a little C the first time that it runs a kernel."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return ["a C compiler"] * (not has_compiler) + ["Python's headers"] * (not has_headers)


def _is_named(index: str, uuid: str, name: str) -> bool:
    return name == index or uuid.startswith(name) or name.startswith("MIG-")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # "[N/A]", on cards that share the system's memory
        return 0.0


def cpu_has_fast_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and several times slower than float32."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags


def has_other_gpu() -> bool:
    """Whether torch is built for Apple's, AMD's or Intel's, and so may take one."""
    if platform.system() == "Darwin":
        return platform.machine() == "arm64"
    with suppress(metadata.PackageNotFoundError):
        return any(build in metadata.version("torch") for build in ("rocm", "xpu"))
    return False


def cache_folder() -> Path:
    """For code that is generated for this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "art-unsloth"


def ram_gib() -> float:
    """The machine's, or a container's lower limit."""
    limits = [psutil.virtual_memory().total]
    for file in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(file).read_text()))
    return min(limits) / GIB


def describe_hardware() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "cpu_cores": os.cpu_count(),
        "ram_gib": round(ram_gib(), 1),
        "gpus": [asdict(card) for card in nvidia_cards()],
    }
