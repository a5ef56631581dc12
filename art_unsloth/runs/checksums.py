"""Checksums that tell whether a checkpoint, a model or a file still holds what a run left."""

import functools
import hashlib
import json
from pathlib import Path

from art_unsloth.runs import files

MANIFEST = "complete.json"
_MODEL_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_SAMPLES_A_FILE, _SAMPLE_BYTES = 128, 4096


def write_manifest(checkpoint: Path) -> None:
    sums = {file.name: checksum(file) for file in checkpoint.iterdir() if file.name != MANIFEST}
    files.write_json(checkpoint / MANIFEST, sums)


def is_whole(checkpoint: Path) -> bool:
    return (checkpoint / MANIFEST).is_file() and not damaged_files(checkpoint)


def damaged_files(checkpoint: Path) -> list[str]:
    """Those that are missing, or differ from the manifest. Without a manifest there are none."""
    try:
        listed = json.loads((checkpoint / MANIFEST).read_bytes()).items()
    except FileNotFoundError:
        return []
    except (OSError, ValueError, AttributeError):
        return [MANIFEST]
    return [name for name, recorded in listed if not _matches(checkpoint / name, recorded)]


def _matches(file: Path, recorded: str | int) -> bool:
    """Format 1 recorded only sizes."""
    try:
        return recorded == (file.stat().st_size if isinstance(recorded, int) else checksum(file))
    except OSError:
        return False


def checksum(path: Path) -> str:
    """The SHA-256 of a file, or a digest of a model's folder."""
    if path.is_dir():
        return _model_digest(path)
    status = path.stat()
    return _sha256(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@functools.lru_cache(maxsize=256)  # a checkpoint is asked about often, and may take a gigabyte
def _sha256(file: Path, _version: tuple[int, ...]) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _model_digest(model: Path) -> str:
    """The weights are sampled, as reading all of them would take a minute."""
    digest = hashlib.sha256()
    for small in filter(Path.is_file, map(model.joinpath, _MODEL_FILES)):
        digest.update(small.read_bytes())
    for weights in sorted([*model.glob("*.safetensors")] or model.glob("pytorch_model*.bin")):
        with weights.open("rb") as file:
            size = weights.stat().st_size
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES_A_FILE)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
