"""What the machine has, found without importing torch."""

import os
import platform
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

GIB = 2**30


@dataclass(frozen=True)
class Card:
    name: str
    memory_gib: float
    compute_capability: float
    driver: str


def nvidia_cards() -> list[Card]:
    """The cards that CUDA would see, in its order."""
    fields = "index,uuid,name,memory.total,compute_cap,driver_version"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=20, check=True)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.stdout.splitlines()]
    rows = [row for row in rows if len(row) == 6]
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        wanted = [name.strip() for name in visible.split(",") if name.strip()]
        rows = [row for name in wanted for row in rows if _is_named(row[0], row[1], name)]
    return [
        Card(name, _number(mebibytes) / 1024, _number(capability), driver)
        for _, _, name, mebibytes, capability, driver in rows
    ]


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


def describe_hardware() -> dict[str, Any]:
    return {
        "system": platform.platform(),
        "cpu_cores": os.cpu_count(),
        "ram_gib": round(psutil.virtual_memory().total / GIB, 1),
        "gpus": [asdict(card) for card in nvidia_cards()],
    }
