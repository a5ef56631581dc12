"""The named benchmarks, each downloaded once."""

import http.client
import os
import shutil
import sys
import tempfile
import urllib.request
from pathlib import Path

from art_unsloth.errors import InputError, UnreachableError, describe

_RELEASES = "https://github.com/evalplus/{}_release/releases/download/{}"
URLS = {
    "humaneval": _RELEASES.format("humanevalplus", "v0.1.10/HumanEvalPlus.jsonl.gz"),
    "mbpp": _RELEASES.format("mbppplus", "v0.2.0/MbppPlus.jsonl.gz"),
    # The problems that release 6 added: the likeliest to be new to a model. All six take gigabytes.
    "livecodebench": "{hub}/datasets/livecodebench/code_generation_lite/resolve/main/test6.jsonl",
}
_SECONDS = 30
_STARTS = (b"\x1f\x8b", b'{"')  # gzip, or JSON Lines


def benchmark_file(name: str) -> Path:
    hub = os.environ.get("HF_ENDPOINT") or "https://huggingface.co"
    url = URLS[name].replace("{hub}", hub.rstrip("/"))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "art-unsloth" / "problems" / "-".join([name, *url.split("/")[-2:]])
    if path.exists():
        return path
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise _unreachable(name, url, "HF_HUB_OFFLINE is set")
    print(f"Downloading {url} to {path.parent}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            _fetch(name, url, partial := Path(folder) / path.name)
            partial.replace(path)
    except OSError as error:
        raise InputError(
            f"{path.parent} cannot be written to: {error.strerror or error}.",
            "Set XDG_CACHE_HOME to another folder, or pass a file with --problems.",
            "benchmark.name",
        ) from error
    return path


def _fetch(name: str, url: str, path: Path) -> None:
    with path.open("w+b") as file:
        try:
            with urllib.request.urlopen(url, timeout=_SECONDS) as response:
                shutil.copyfileobj(response, file)
                is_cut = bool(response.length)  # what the header promised, less what was read
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise _unreachable(name, url, describe(error)) from error
        file.seek(0)
        if is_cut or file.read(2) not in _STARTS:  # such as a proxy's page, which must not be kept
            raise _unreachable(name, url, "what came is cut short, or is not a file of problems")


def _unreachable(name: str, url: str, why: str) -> UnreachableError:
    return UnreachableError(
        f"{name} cannot be downloaded ({why}).",
        f"Fetch {url} some other way, and pass the file with --problems.",
        "benchmark.name",
    )
