"""Packing the check for a machine that has no network, and only the packages of `THERE`."""

import shutil
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check.running import ROOT

THERE = ("torch", "triton", "transformers", "peft", "accelerate", "pyarrow", "pandas")
_COME_WITH_THOSE = ("huggingface-hub", "numpy", "safetensors", "sympy", "tokenizers")
_WANTED = (
    *("unsloth", "trl", "bitsandbytes", "datasets"),
    *("click", "docstring-parser", "gymnasium", "jsonschema", "math-verify", "ruamel.yaml"),
)
# Unsloth requires these, and trains a text model without them.
_LEFT_OUT = ("diffusers", "hf-transfer", "torchao", "torchvision", "xformers")
_OWN = (
    *("art_unsloth", "benchmarks", "presets", "requirements.txt"),
    *("tests/__init__.py", "tests/plain_grpo.py", "tests/tiny_models.py"),
    *("tests/unsloth_backend/__init__.py", "tests/unsloth_backend/pretend_gpu.py"),
)
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 35)] + ["manylinux2014_x86_64"]
_MOST_BYTES = 55 * 2**20
_STARTER = '''"""Unpacks the GPU check and runs it. `python run.py --help` lists its options."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

with tempfile.TemporaryDirectory() as folder:
    shutil.unpack_archive(Path(__file__).with_name("check.zip"), folder)
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([folder, f"{folder}/packages"])}
    command = [sys.executable, "-P", "-m", "benchmarks.gpu_check", *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=variables).returncode)
'''


def pack(destination):
    destination.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        _install(_needed(_WANTED), folder / "packages")
        for name in _OWN:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if (ROOT / name).is_dir():
                shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.pyc"))
            else:
                shutil.copy(ROOT / name, folder / name)
        archive = Path(shutil.make_archive(str(destination.resolve() / "check"), "zip", folder))
    (starter := destination / "run.py").write_text(_STARTER)
    size = archive.stat().st_size
    print(f"Packed {size / 2**20:.1f} MiB. On the GPU's machine, run: python3 {starter}")
    if size > _MOST_BYTES:
        sys.exit(f"That is more than {_MOST_BYTES >> 20} MiB.")


def _needed(names):
    """These installed packages, and all that they require which the machine lacks."""
    found, queue = set(), [Requirement(name) for name in names]
    absent = (*THERE, *_COME_WITH_THOSE, *_LEFT_OUT)  # from the pack
    for wanted in queue:
        if (name := canonicalize_name(wanted.name)) in found or name in absent:
            continue
        found.add(name)
        for each in map(Requirement, metadata.requires(name) or []):
            if not each.marker or each.marker.evaluate({"extra": "", "python_version": "3.12"}):
                queue.append(each)
    return found


def _install(names, folder):
    """In the versions that are installed here, built for Python 3.12."""
    command = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    command += ["--only-binary", ":all:", "--python-version", "3.12", "--target", folder]
    command += [f"--platform={platform}" for platform in _PLATFORMS]
    subprocess.run([*command, *(f"{n}=={metadata.version(n)}" for n in names)], check=True)
    for name in ("studio", "unsloth_cli", "bin"):  # Unsloth's own app is most of its wheel
        shutil.rmtree(folder / name, ignore_errors=True)
    for library in folder.glob("bitsandbytes/libbitsandbytes_*"):
        if library.stem not in ("libbitsandbytes_cpu", "libbitsandbytes_cuda130"):
            library.unlink()
