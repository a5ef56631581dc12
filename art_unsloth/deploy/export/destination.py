"""Where an export goes. It is made aside, and takes its place only once it has passed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError

from art_unsloth.errors import InputError, RunError, excerpt
from art_unsloth.runs import files
from art_unsloth.training.terminal import StopRequests

CARD = "README.md"
RECORD = "export.json"  # also what marks a folder as one that --overwrite may replace
MODELFILE = "Modelfile"
_ELSEWHERE = "Choose another --out."


@dataclass(frozen=True)
class Destination:
    path: Path
    format: str
    overwrite: bool

    @classmethod
    def claim(
        cls, out: str | Path, format: str, overwrite: bool, keep: Sequence[Path]
    ) -> "Destination":
        """Nothing is written yet. `keep` are what the export is made from."""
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
                cause = f"An export takes the place of its folder, and {path} is in use."
                raise InputError(cause, f"Name a folder inside it, such as {path / format}.")
        destination._require_free()
        return destination

    @property
    def is_file(self) -> bool:
        return self.format == "gguf" or (self.format == "ollama" and self.path.suffix == ".gguf")

    @property
    def gguf(self) -> Path:
        return self.path if self.is_file else self.path / "model.gguf"

    @property
    def card(self) -> Path:
        if self.is_file:  # not README.md, which in that folder may be somebody else's
            return self.path.with_name(f"{self.path.name.removesuffix('.gguf')}.md")
        return self.path / CARD

    def files(self) -> list[Path]:
        return self._targets() if self.is_file else sorted(self.path.iterdir())

    @contextmanager
    def staged(self) -> Iterator[tuple[Path, Path]]:
        """A folder to fill, and one for scratch. Ctrl-C and SIGTERM wait for the final renames."""
        stop = StopRequests()
        try:
            with stop.listening(), _parents_for(self.path), self._workplace() as place:
                new, scratch, old = (place / name for name in ("new", "scratch", "old"))
                for folder in (new, scratch, old):
                    shutil.rmtree(folder, ignore_errors=True)  # what a killed export left
                    folder.mkdir()
                with stop.safe_to_interrupt():
                    yield new, scratch
                    for file in new.iterdir():
                        files.sync(file)
                self._require_free()  # minutes have passed
                self._swap(new, old)
        except (OSError, SafetensorError) as error:
            fix = "Check the free disk space and your permissions. Nothing was replaced."
            raise RunError(f"Cannot write {self.path}: {error}", fix) from error

    def _targets(self) -> list[Path]:
        if not self.is_file:
            return [self.path]
        modelfile = [self.path.with_name(MODELFILE)] if self.format == "ollama" else []
        return [self.card, *modelfile, self.path]

    def _require_free(self) -> None:
        for target in filter(Path.exists, reversed(self._targets())):
            if self.is_file:
                if not target.is_file():
                    fix = f"Name the file itself, such as {self.path / 'model.gguf'}."
                    raise InputError(f"{target} is not a file, and this export is one.", fix)
                if target == self.path and self.overwrite and not _is_gguf(target):
                    raise InputError(f"{target} is not an earlier export.", _ELSEWHERE)
            elif not target.is_dir():
                raise InputError(f"{target} is a file, and this export a folder.", _ELSEWHERE)
            elif not any(target.iterdir()):
                continue
            elif not (target / RECORD).is_file():
                cause = f"{target} already holds files that are not an export."
                raise InputError(cause, "Name a new or empty folder in --out.")
            if not self.overwrite:
                fix = "Choose another --out, or replace it with --overwrite."
                raise InputError(f"{target} already exists.", fix)

    @contextmanager
    def _workplace(self) -> Iterator[Path]:
        """Beside the result, since only a rename within one file system is atomic."""
        place = self.path.with_name(f".{self.path.name}.partial")
        place.mkdir(exist_ok=True)
        lock = FileLock(place / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            cause = f"Another export is writing {self.path}."
            raise InputError(cause, "Wait for it to end, or choose another --out.") from None
        try:
            yield place
        finally:
            shutil.rmtree(place, ignore_errors=True)
            lock.release()

    def _swap(self, new: Path, old: Path) -> None:
        moves = [(each, old / each.name) for each in self._targets() if each.exists()]
        moves += [(new / each.name if self.is_file else new, each) for each in self._targets()]
        done: list[tuple[Path, Path]] = []
        try:
            for source, target in moves:
                source.rename(target)
                done.append((source, target))
        except OSError:
            for source, target in reversed(done):
                target.rename(source)
            raise


@contextmanager
def _parents_for(path: Path) -> Iterator[None]:
    """Makes the missing ones, and takes them away again if they stay empty."""
    missing = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for folder in missing:
            with suppress(OSError):
                folder.rmdir()


def _is_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"GGUF", b"")
