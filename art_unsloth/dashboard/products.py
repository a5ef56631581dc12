"""What has been made of a run: its exports and its evaluations, as they are found on disk."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from art_unsloth.deploy.exports.destination import RECORD
from art_unsloth.runs.files import Row
from art_unsloth.runs.folder import RunFolder

EXPORTS = "exports"
FORMAT_NAMES = {
    "merged": "A whole model, for Transformers or vLLM",
    "gguf": "A GGUF file, for llama.cpp or LM Studio",
    "ollama": "A GGUF file and a Modelfile, for Ollama",
    "adapter": "Only the LoRA adapter, for PEFT",
}


@dataclass(frozen=True)
class Product:
    path: Path
    facts: Row  # an export's record, or an evaluation's result

    @property
    def made(self) -> datetime:
        return datetime.fromtimestamp(self.path.stat().st_mtime)

    @property
    def files(self) -> list[Path]:
        found = sorted(self.path.rglob("*")) if self.path.is_dir() else [self.path]
        return [each for each in found if each.is_file() and each.resolve() == each]

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def exports(run: Path) -> list[Product]:
    found = []
    for path in _own(RunFolder(run).path / EXPORTS, "[!.]*"):
        with suppress(OSError, ValueError):
            if path.suffix == ".gguf" and path.is_file():
                found.append(Product(path, {"format": "gguf", **_from_card(path)}))
            elif path.is_dir():
                found.append(Product(path, json.loads((path / RECORD).read_bytes())))
    return found


def evaluations(run: Path) -> list[Product]:
    """Those that `eval` has made. The run's own is in its summary."""
    found = []
    for path in _own(RunFolder(run).evaluations, "eval-*.json"):
        with suppress(OSError, ValueError):
            found.append(Product(path, _result(path, path.stat().st_mtime_ns)))
    return found


def _own(folder: Path, pattern: str) -> list[Path]:
    """The newest comes first. A link is left out, as it may lead out of the runs folder."""
    found = (path for path in folder.glob(pattern) if path.resolve() == path)
    return sorted(found, key=lambda path: path.stat().st_mtime_ns, reverse=True)


def _from_card(gguf: Path) -> Row:
    """A lone file has no record, and only its model card says what it is."""
    card = gguf.with_suffix(".md")
    text = card.read_text("utf-8") if card.is_file() else ""
    said = re.search(r" after (\d+) steps of .* stored as (\w+) in GGUF", text)
    return {"step": int(said[1]), "precision": said[2]} if said else {}


@functools.lru_cache(maxsize=64)  # the file holds every reply, and is asked for at each refresh
def _result(file: Path, _changed: int) -> Row:
    result = json.loads(file.read_bytes())
    counts = {side: len(result[side]) for side in ("better", "worse")}
    return {key: value for key, value in result.items() if key != "rows"} | counts
