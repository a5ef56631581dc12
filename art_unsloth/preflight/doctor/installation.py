"""Whether this environment can train: versions, GPU, driver and bitsandbytes.

Nothing here imports what it examines, since a broken package may take the process down with it.
"""

import json
import platform
import subprocess
import sys
from collections.abc import Iterator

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
from art_unsloth.preflight.doctor.finding import Finding
from art_unsloth.preflight.doctor.packages import Packages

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
        yield Finding("card", "note", detail)
        return
    for position, gpu in enumerate(gpus):
        capability = gpu.compute_capability
        detail = f"{gpu.name}, {gpu.memory_gib:.1f} GiB, compute capability {capability}"
        if gpu.is_supported:
            yield Finding("card", "ok", detail)
        else:  # a run uses the first GPU only
            detail += f"; torch needs {MIN_COMPUTE_CAPABILITY} or more."
            fix = "Use a newer GPU, or set model.device=cpu."
            yield Finding("card", "note" if position else "problem", detail, fix)
    driver = gpus[0].driver
    if not gpus[0].has_old_driver:
        yield Finding("driver", "ok", driver)
    else:
        fix = f"Install NVIDIA driver {MIN_DRIVER} or newer (under WSL, on Windows itself)."
        yield Finding("driver", "problem", f"{driver} cannot run torch's CUDA 13 build.", fix)


def examine_kernels(packages: Packages, *, has_gpu: bool) -> Iterator[Finding]:
    """Unsloth falls back to 16-bit in silence when bitsandbytes is broken, so really run it."""
    results, failure = _run_probe()
    if (device := results.get("device")) is None:
        detail = f"torch does not load: {failure}"
        yield Finding("torch device", "problem", detail, packages.reinstall("torch"))
        return
    if has_gpu and device != "cuda":
        fix = f"If the driver is new enough: {packages.reinstall('torch', 'torchvision')}"
        yield Finding("torch device", "problem", "torch does not see the GPU.", fix)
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
