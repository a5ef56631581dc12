"""What the machine has, found without importing torch."""

import functools
import os
import platform
import shutil
import subprocess
import sysconfig
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

GIB = 2**30
VLLM_MIN_CONTEXT = 32  # for the guard's probes, however short the run's own episodes are
# The pinned torch is built for CUDA 13, and has no kernels for older GPUs.
MIN_COMPUTE_CAPABILITY = 7.5
MIN_DRIVER = 580
INSTALL_BUILD_TOOLS = "On Debian and Ubuntu: sudo apt install build-essential python3-dev"
_NO_DEVICES = 6  # nvidia-smi's exit status


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    compute_capability: float
    driver: str
    id: str = "0"  # its name in CUDA_VISIBLE_DEVICES, where a number is nvidia-smi's
    uuid: str = ""

    @property
    def is_supported(self) -> bool:
        return self.compute_capability >= MIN_COMPUTE_CAPABILITY

    @property
    def has_bfloat16(self) -> bool:
        return self.compute_capability >= 8.0

    @property
    def has_old_driver(self) -> bool:
        return _number(self.driver.partition(".")[0]) < MIN_DRIVER


class _DriverError(Exception):
    pass


def nvidia_gpus(environment: Mapping[str, str] = os.environ) -> list[Gpu]:
    """The GPUs that a process may use. A run takes the first.

    GPUs that are too old come last. The others are in the order of CUDA_VISIBLE_DEVICES, or else
    the largest comes first.
    """
    gpus = _all_gpus()
    if (visible := environment.get("CUDA_VISIBLE_DEVICES")) is None:
        gpus.sort(key=lambda gpu: (-round(gpu.memory_gib), -gpu.compute_capability))
    else:
        names = [name.strip() for name in visible.split(",") if name.strip()]
        gpus = [replace(gpu, id=n) for n in names for gpu in gpus if _is_named(gpu, n)]
    return sorted(gpus, key=lambda gpu: not gpu.is_supported)


def showing(gpus: Sequence[Gpu]) -> dict[str, str]:
    """The variables with which CUDA sees these GPUs, in this order."""
    # Left to itself, CUDA numbers the GPUs from the fastest down, and nvidia-smi by their slots.
    ids = ",".join(dict.fromkeys(gpu.id for gpu in gpus))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ids}


def pin_gpus() -> None:
    """Makes CUDA number the GPUs as `nvidia_gpus` does. CUDA reads this once, as it starts."""
    if len(_all_gpus()) > 1 and (gpus := nvidia_gpus()):
        os.environ.update(showing(gpus))


def _all_gpus() -> list[Gpu]:
    try:
        rows = _rows(_list_gpus(shutil.which("nvidia-smi")), 6)
    except _DriverError:
        return []
    return [
        Gpu(name, _number(mebibytes) / 1024, _number(capability), driver, index, uuid)
        for index, uuid, name, mebibytes, capability, driver in rows
    ]


def driver_failure() -> str | None:
    """What nvidia-smi says, if it is installed and fails for another reason than having no GPU."""
    try:
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            _list_gpus(shutil.which("nvidia-smi"))
    except _DriverError as error:
        return str(error)
    return None


def free_memory_gib(gpu: Gpu) -> float:
    """Just now. 0 if the driver does not say."""
    with suppress(_DriverError):
        for _, uuid, mebibytes in _rows(_ask_driver(shutil.which("nvidia-smi"), "memory.free"), 3):
            if uuid == gpu.uuid:
                return _number(mebibytes) / 1024
    return 0.0


@functools.cache
def _list_gpus(program: str | None) -> str:
    """nvidia-smi can take seconds to wake an idle GPU. A failure is not remembered."""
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


def _rows(listing: str, cells: int) -> list[list[str]]:
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines()]
    return [row for row in rows if len(row) == cells]


def missing_build_tools() -> list[str]:
    """Triton compiles a little C the first time that it runs a kernel."""
    has_compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    return ["a C compiler"] * (not has_compiler) + ["Python's headers"] * (not has_headers)


def _is_named(gpu: Gpu, name: str) -> bool:
    return name == gpu.id or gpu.uuid.startswith(name) or name.startswith("MIG-")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:  # "[N/A]", on GPUs that share the system's memory
        return 0.0


def cpu_has_fast_bfloat16() -> bool:
    """Without these instructions bfloat16 is emulated, and several times slower than float32."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return "avx512_bf16" in flags or "amx_bf16" in flags


def share_cores() -> None:
    """torch's threads spin for milliseconds as they wait for each other.

    Beside busy programs, that takes the time of the very thread that they wait for. A hundredth of
    the usual spin still bridges the gap between two operations. OpenMP reads it as torch loads.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def has_other_gpu() -> bool:
    """Whether torch is built for Apple's, AMD's or Intel's, and so may take one."""
    if platform.system() == "Darwin":
        return platform.machine() == "arm64"
    with suppress(metadata.PackageNotFoundError):
        return any(build in metadata.version("torch") for build in ("rocm", "xpu"))
    return False


def runs_on_cpu(device: str) -> bool:
    """For a value of model.device."""
    return device == "cpu" or (device == "auto" and not (nvidia_gpus() or has_other_gpu()))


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
    shown = ("name", "memory_gib", "compute_capability", "driver")  # a UUID is not for sharing
    return {
        "system": platform.platform(),
        "cpu_cores": os.cpu_count(),
        "ram_gib": round(ram_gib(), 1),
        "gpus": [{name: getattr(gpu, name) for name in shown} for gpu in nvidia_gpus()],
    }
