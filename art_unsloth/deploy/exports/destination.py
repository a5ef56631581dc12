"""Where an export goes: a folder or a file, and then perhaps the Hugging Face hub."""

import fnmatch
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub as hub
from filelock import FileLock, Timeout
from safetensors import SafetensorError

from art_unsloth.errors import InputError, RunError, excerpt
from art_unsloth.model_files import NEW_TOKEN, hub_reason
from art_unsloth.runs import files
from art_unsloth.runs.folder import SEEN_TASKS
from art_unsloth.training.terminal import StopRequests

CARD = "README.md"
RECORD = "export.json"  # it also marks a folder as one that --overwrite may replace
MODELFILE = "Modelfile"
_ELSEWHERE = "Choose another --out."
logger = logging.getLogger(__name__)

_ACCESS = f"Check the connection, and that your token may write. {NEW_TOKEN}"


@dataclass(frozen=True)
class Destination:
    path: Path
    format: str
    overwrite: bool

    @classmethod
    def claim(
        cls, out: str | Path, format: str, overwrite: bool, keep: Sequence[Path]
    ) -> "Destination":
        """Checks `out` without writing anything. `keep` are the export's inputs."""
        try:
            path = Path(out).expanduser().resolve()
            path.exists()
        except (OSError, RuntimeError, ValueError) as error:
            raise InputError(f"--out cannot be {excerpt(str(out))}: {error}", _ELSEWHERE) from error
        destination = cls(path, format, overwrite)
        if destination.is_file and str(out).endswith(os.sep):
            fix = f"Name the file itself, such as {path / 'model.gguf'}."
            raise InputError(f"{out} is a folder, and this export is a file.", fix)
        nearest = next((each for each in path.parents if os.path.exists(each)), path)  # noqa: PTH110
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            raise InputError(f"Cannot write into {nearest}.", _ELSEWHERE)
        if not destination.is_file:
            if any(each.exists() and each.resolve().is_relative_to(path) for each in keep):
                raise InputError(f"{path} holds what the export is made from.", _ELSEWHERE)
            if path == Path.cwd() or path.is_mount():
                cause = f"An export replaces its whole folder, and {path} is in use."
                raise InputError(cause, f"Name a folder inside it, such as {path / format}.")
        destination._require_free()
        return destination

    @property
    def is_file(self) -> bool:
        return self.format == "gguf" or (self.format == "ollama" and self.path.suffix == ".gguf")

    @property
    def gguf_name(self) -> str:
        return self.path.name if self.is_file else "model.gguf"

    @property
    def card(self) -> Path:
        if self.is_file:  # not README.md, because the folder may have one already
            return self.path.with_name(f"{self.path.name.removesuffix('.gguf')}.md")
        return self.path / CARD

    @contextmanager
    def staged(self) -> Iterator[tuple[Path, Path]]:
        """Yields a hidden folder to fill and a scratch folder, and then moves the first into place.

        Ctrl-C and SIGTERM wait until the final renames are done.
        """
        stop = StopRequests()
        try:
            with stop.listening(), self._hidden_folder() as hidden:
                new, scratch, old = (hidden / name for name in ("new", "scratch", "old"))
                for folder in (new, scratch, old):
                    shutil.rmtree(folder, ignore_errors=True)  # a killed export may have left it
                    folder.mkdir()
                with stop.safe_to_interrupt():
                    yield new, scratch
                    for file in new.iterdir():
                        files.sync(file)
                self._require_free()  # again, as minutes may have passed
                self._swap(new, old)
        except (OSError, SafetensorError) as error:
            fix = "Check the free disk space and your permissions. Nothing was replaced."
            raise RunError(f"Cannot write {self.path}: {error}", fix) from error

    def targets(self) -> list[Path]:
        if not self.is_file:
            return [self.path]
        modelfile = [self.path.with_name(MODELFILE)] if self.format == "ollama" else []
        return [self.card, *modelfile, self.path]

    def _require_free(self) -> None:
        for target in filter(Path.exists, reversed(self.targets())):
            if self.is_file:
                if not target.is_file():
                    fix = f"Name the file itself, such as {self.path / 'model.gguf'}."
                    raise InputError(f"{target} is not a file, but this export is one.", fix)
                if target == self.path and self.overwrite and not _is_gguf(target):
                    raise InputError(f"{target} is not an earlier export.", _ELSEWHERE)
            elif not target.is_dir():
                raise InputError(f"{target} is a file, but this export is a folder.", _ELSEWHERE)
            elif not any(target.iterdir()):
                continue
            elif not (target / RECORD).is_file():
                cause = f"{target} already holds files that are not an export."
                raise InputError(cause, "Name a new or empty folder in --out.")
            if not self.overwrite:
                fix = "Choose another --out, or replace it with --overwrite."
                raise InputError(f"{target} already exists.", fix)

    @contextmanager
    def _hidden_folder(self) -> Iterator[Path]:
        """It lies beside the result, because only a rename within one file system is atomic."""
        hidden = self.path.with_name(f".{self.path.name}.partial")
        with ExitStack() as cleanup:
            for parent in reversed(self.path.parents):
                if not parent.exists():
                    cleanup.callback(_remove_if_empty, parent)
            hidden.mkdir(parents=True, exist_ok=True)
            try:
                cleanup.enter_context(FileLock(hidden / "lock", timeout=0))
            except Timeout:
                cause = f"Another export is writing {self.path}."
                raise InputError(cause, "Wait for it to end, or choose another --out.") from None
            cleanup.callback(shutil.rmtree, hidden, ignore_errors=True)
            yield hidden

    def _swap(self, new: Path, old: Path) -> None:
        moves = [(each, old / each.name) for each in self.targets() if each.exists()]
        moves += [(new / each.name if self.is_file else new, each) for each in self.targets()]
        with ExitStack() as undo:
            for source, target in moves:
                source.rename(target)
                undo.callback(target.rename, source)
            undo.pop_all()


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"")


def reach_repository(name: str, public: bool, format: str) -> str:
    """Returns OWNER/NAME. It finds what would stop the upload before the long export starts."""
    from huggingface_hub.utils import validate_repo_id

    try:
        validate_repo_id(name)
    except ValueError as error:
        raise InputError(f"--push cannot be {name!r}.", "Name it as OWNER/NAME.") from error
    try:
        user = hub.HfApi().whoami()
        if ((user.get("auth") or {}).get("accessToken") or {}).get("role") == "read":
            raise InputError(f"Cannot push to {name}: your token may only read.", _ACCESS)
        repository = name if "/" in name else f"{user['name']}/{name}"
        _files_on_hub(repository, public, format)
    except InputError:
        raise
    except Exception as error:  # the client lets its HTTP library's own errors through
        raise InputError(f"Cannot push to {name}: {hub_reason(error)}", _ACCESS) from error
    return repository


def upload(export: Destination, repository: str, public: bool) -> str:
    """Returns the URL. It makes one commit, so that the repository never holds half an export."""
    logger.info("Uploading to %s.", repository)
    written = export.targets() if export.is_file else sorted(export.path.iterdir())
    added = {CARD if file == export.card else file.name: file for file in written}
    added.pop(SEEN_TASKS, None)  # its digests would let anyone confirm a guess at a private task
    try:
        url = hub.HfApi().create_repo(repository, private=not public, exist_ok=True)
        others = [n for n in _files_on_hub(repository, public, export.format) if n not in added]
        # Transformers would load an earlier export's single file in place of the new shards.
        stale = fnmatch.filter(others, "model*.safetensors*") if export.format == "merged" else []
        changes: list[hub.CommitOperation] = [hub.CommitOperationDelete(name) for name in stale]
        changes += [hub.CommitOperationAdd(name, file) for name, file in added.items()]
        message = f"Upload the {export.format} export"
        hub.HfApi().create_commit(repository, changes, commit_message=message)
    except Exception as error:
        cause = f"{export.path} is written and checked, but not uploaded: {hub_reason(error)}"
        raise RunError(cause, f"{_ACCESS} Then send it with `hf upload`.") from error
    return str(url)


def _files_on_hub(repository: str, public: bool, format: str) -> list[str]:
    """A repository's visibility is never changed, as that would also affect its other files."""
    from huggingface_hub.errors import RepositoryNotFoundError

    try:
        found = hub.HfApi().model_info(repository)
    except RepositoryNotFoundError:
        return []
    if not found.private and not public:
        fix = "Add --public to upload there all the same, or name another repository."
        raise InputError(f"{repository} exists and is public.", fix)
    if found.private and public:
        fix = "Leave --public out, or make it public in its settings on the hub."
        raise InputError(f"{repository} exists and is private.", fix)
    names = [file.rfilename for file in found.siblings or ()]
    if format == "merged" and "adapter_config.json" in names:
        cause = f"{repository} holds an adapter, which Transformers would load instead."
        raise InputError(cause, "Name another repository, or delete the adapter on the hub.")
    return names
