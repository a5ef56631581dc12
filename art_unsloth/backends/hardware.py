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
    id: str = "0"  # its name in CUDA_VISIBLE_DEVICES; a number is nvidia-smi's index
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
    """The environment variables that make CUDA see only these GPUs, in this order."""
    # Left to itself, CUDA numbers the GPUs from the fastest down, and nvidia-smi by their slots.
    ids = ",".join(dict.fromkeys(gpu.id for gpu in gpus))
    return {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ids}


def pin_gpus() -> None:
    """Makes CUDA number the GPUs as `nvidia_gpus` does. CUDA reads this once, as it starts."""
    if len(_all_gpus()) > 1 and (gpus := nvidia_gpus()):
        os.environ.update(showing(gpus))


def driver_failure() -> str | None:
    """What nvidia-smi says, if it is installed and fails for another reason than having no GPU."""
    try:
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            _list_gpus(shutil.which("nvidia-smi"))
    except _DriverError as error:
        return str(error)
    return None


def free_memory_gib(gpu: Gpu) -> float:
    """The GPU's free memory right now, or 0 if the driver does not say."""
    with suppress(_DriverError):
        for _, uuid, mebibytes in _query(shutil.which("nvidia-smi"), "memory.free"):
            if uuid == gpu.uuid:
                return _number(mebibytes) / 1024
    return 0.0


def _all_gpus() -> list[Gpu]:
    with suppress(_DriverError):
        return list(_list_gpus(shutil.which("nvidia-smi")))
    return []


@functools.cache
def _list_gpus(program: str | None) -> list[Gpu]:
    """Cached, as nvidia-smi can take seconds to wake an idle GPU. A failure is not cached."""
    rows = _query(program, "name", "memory.total", "compute_cap", "driver_version")
    return [
        Gpu(name, _number(mebibytes) / 1024, _number(capability), driver, index, uuid)
        for index, uuid, name, mebibytes, capability, driver in rows
    ]


def _query(program: str | None, *fields: str) -> list[list[str]]:
    """A row from nvidia-smi for each GPU: its index, its UUID, and these fields."""
    if not program:
        return []
    columns = ["index", "uuid", *fields]
    command = [program, f"--query-gpu={','.join(columns)}", "--format=csv,noheader,nounits"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=20)
    except OSError:
        return []
    except subprocess.TimeoutExpired:
        raise _DriverError("it does not answer") from None
    if done.returncode not in (0, _NO_DEVICES):
        said = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise _DriverError(said or "it gives no reason")
    rows = [[cell.strip() for cell in line.split(",")] for line in done.stdout.splitlines()]
    return [row for row in rows if len(row) == len(columns)]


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
    """Shorten the time that torch's threads spin while they wait for each other.

    On a busy machine, spinning takes the CPU from the very thread that is awaited. A hundredth of
    the usual spin still bridges the gap between two operations. OpenMP reads this as torch loads.
    """
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")


def has_other_gpu() -> bool:
    """Whether torch is built for an Apple, AMD or Intel GPU, and so may use one."""
    if platform.system() == "Darwin":
        return platform.machine() == "arm64"
    with suppress(metadata.PackageNotFoundError):
        return any(build in metadata.version("torch") for build in ("rocm", "xpu"))
    return False


def runs_on_cpu(device: str) -> bool:
    """Whether this value of model.device means the CPU on this machine."""
    return device == "cpu" or (device == "auto" and not (nvidia_gpus() or has_other_gpu()))


def cache_folder() -> Path:
    """The folder for code that is generated or compiled for this machine."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "art-unsloth"


def ram_gib() -> float:
    """The machine's RAM, or the container's limit if that is lower."""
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
