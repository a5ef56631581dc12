"""The folder through which adapters reach the server."""

import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from art_unsloth.config.schema import GrpoSettings
from art_unsloth.errors import InputError


@dataclass(frozen=True)
class Parcel:
    name: str
    path: Path
    server_path: str

    @property
    def load_request(self) -> dict[str, str]:
        return {"lora_name": self.name, "lora_path": self.server_path}


@contextmanager
def new_parcel(grpo: GrpoSettings, scratch: Path) -> Iterator[Parcel]:
    """An empty folder for one adapter, removed afterwards.

    Its name is never used again, by any run: vLLM keys its prefix cache on it.
    """
    name = f"art-unsloth-{secrets.token_hex(8)}"
    shared = Path(grpo.vllm_adapter_dir or scratch).absolute()
    try:
        (shared / name).mkdir(parents=True)
    except OSError as error:
        cause = f"Adapters cannot be written into {shared}: {error.strerror}."
        fix = "Name a folder that you can write and the server can read."
        raise InputError(cause, fix, "grpo.vllm_adapter_dir") from error
    try:
        theirs = PurePosixPath(grpo.vllm_server_adapter_dir or shared)
        yield Parcel(name, shared / name, str(theirs / name))
    finally:
        shutil.rmtree(shared / name, ignore_errors=True)
