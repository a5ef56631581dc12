"""The presets on disk: the shipped ones, and the user's in one folder."""

from pathlib import Path

from art_unsloth.config.files import PRESETS, preset_names
from art_unsloth.errors import InputError, excerpt, suggest


def list_presets(folder: Path) -> list[str]:
    """The user's first."""
    return list({**_own(folder), **dict.fromkeys(preset_names())})


def preset_path(folder: Path, name: str) -> Path:
    if path := _own(folder).get(name):
        return path
    if name in preset_names():
        return PRESETS / f"{name}.yaml"
    fix = suggest(str(name), list_presets(folder))
    raise InputError(f"There is no preset called {excerpt(name)}.", fix)


def _own(folder: Path) -> dict[str, Path]:
    """A link that leads out of the folder is left out."""
    folder = folder.resolve()
    paths = sorted([*folder.glob("*.yml"), *folder.glob("*.yaml")], key=lambda path: path.stem)
    return {p.stem: p for p in paths if p.is_file() and p.resolve().is_relative_to(folder)}
