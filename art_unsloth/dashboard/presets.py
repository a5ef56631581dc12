"""The presets on disk, and the `Draft` of one that is being edited."""

import copy
import functools
import re
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from art_unsloth.config import Config, load_config, loading
from art_unsloth.config.loading import MAX_PRESET_BYTES, PRESETS, Settings, preset_names
from art_unsloth.config.schema import UNUSABLE, SandboxSettings
from art_unsloth.config.validation import validate
from art_unsloth.config.yaml_text import parse_yaml, to_yaml
from art_unsloth.dashboard import html, jobs, results
from art_unsloth.dashboard.results import BackgroundJob, digest, stamp
from art_unsloth.dashboard.yaml_edits import edited, on_one_line, put
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import ExplainedError, InputError, Problem, collecting, excerpt, suggest
from art_unsloth.rewards.building import ENV, checked_options
from art_unsloth.runs.files import write_text
from art_unsloth.runs.folder import RunFolder
from art_unsloth.text_files import read_text
from art_unsloth.types import Reward
from art_unsloth.user_code import split_reference

_IMPORT_SECONDS = 30
_saving = threading.Lock()


def list_presets(folder: Path) -> list[str]:
    return list(_preset_paths(folder))


def preset_path(folder: Path, name: str) -> Path:
    if name not in (paths := _preset_paths(folder)):
        raise InputError(f"There is no preset called {excerpt(name)}.", suggest(str(name), paths))
    return paths[name]


def _preset_paths(folder: Path) -> dict[str, Path]:
    """The user's come before the shipped ones. A link that leads out of the folder is left out."""
    folder = folder.resolve()
    found = sorted([*folder.glob("*.yml"), *folder.glob("*.yaml")], key=lambda path: path.stem)
    own = {p.stem: p for p in found if p.is_file() and p.resolve().is_relative_to(folder)}
    return own | {name: PRESETS / f"{name}.yaml" for name in preset_names() if name not in own}


class Draft:
    """A preset that is being edited. Only its text is kept, and the form is a view of it."""

    def __init__(self, folder: Path, name: str, text: str | None = None) -> None:
        """With `text`, it has no file until it is saved."""
        self.folder, self.name = folder.resolve(), name
        self.path = preset_path(folder, name) if text is None else None
        self.saved_text = _read(self.path) if self.path else text or ""
        self.version = digest(self.saved_text)  # of the file that the edits were made on
        self.config: Config | None = None  # None while the text cannot be read
        self.problems: list[Problem] = []
        self.written: Settings = {}
        self._settings: Settings = {}
        self.set_text(self.saved_text)
        self.mask = html.KeyMask(f"{self.saved_text}\n{self._settings}")

    @classmethod
    def of_run(cls, folder: Path, run: Path) -> "Draft":
        return cls(folder, *_as_preset(run, stamp(RunFolder(run).config)))

    @property
    def is_shipped(self) -> bool:
        return self.path is not None and self.path.parent == PRESETS

    @property
    def is_edited(self) -> bool:
        return self.text != self.saved_text

    @property
    def is_stale(self) -> bool:
        with suppress(InputError):
            return self.path is not None and digest(_read(self.path)) != self.version
        return True

    @property
    def name_to_save_as(self) -> str:
        return self.name if self.path and not self.is_shipped else self.unused_name(self.name)

    def unused_name(self, like: str) -> str:
        stem, taken = re.sub(r"[^\w.]+", "-", like)[:50].strip("-."), list_presets(self.folder)
        stem = f"my-{stem}" if stem in ("", *preset_names()) else stem
        numbered = (f"{stem}-{number}" for number in range(2, len(taken) + 3))
        return next(name for name in (stem, *numbered) if name not in taken)

    def set_text(self, text: str) -> None:
        self.text = text
        try:
            self.written = _parsed(text)
            self._settings = _expanded({"name": self.name, **self.written}, self.folder)
            self.config, self.problems = validate(self._settings)
            self.problems += self._reward_problems()
            html.secret_variables.add(self.config.judge.api_key_env or "")
        except ExplainedError as error:
            self.config, self.problems = None, error.problems

    def value(self, key: str) -> Any:
        """The value as written here, else as inherited, else the default. It may be invalid."""
        section, name = key.split(".")
        for settings in (self.written, self._settings):
            if isinstance(settings.get(section), dict) and name in settings[section]:
                return settings[section][name]
        return getattr(getattr(self.config, section), name)

    def set_value(self, key: str, value: Any) -> None:
        def change(mapping: Settings) -> None:
            if name and not isinstance(mapping.get(section), dict):
                mapping[section] = {}
            put(mapping[section] if name else mapping, name or section, value)

        section, _, name = key.partition(".")
        self._edit(section, change)

    def rewards(self) -> list[Settings]:
        """The rewards as written here, else as inherited, else the built-in task's own."""
        listed = self.written.get("rewards") or self._settings.get("rewards")
        if not (listed and isinstance(listed, list)):
            listed = self.own_rewards()
        return [_as_entry(each) for each in listed]

    def own_rewards(self) -> list[Any]:
        source = self.config.data.train_name if self.config else ""
        if not (task := BUILT_IN_TASKS.get(source)):
            return ["correctness"]
        has_no_answers = task.env == "gym" or source == "seeds"
        return [ENV] if has_no_answers else list(task.rewards(SandboxSettings()))

    def set_reward(self, index: int, key: str, value: Any) -> None:
        self._edit_rewards(self.rewards(), lambda listed: _set_in_entry(listed, index, key, value))

    def add_reward(self, use: str) -> None:
        entry = on_one_line({"use": use, "weight": 1.0})
        self._edit_rewards(self.rewards(), lambda listed: listed.append(entry))

    def remove_reward(self, index: int) -> None:
        self._edit_rewards(self.rewards(), lambda listed: listed.__delitem__(index))

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """`weights` has a run's rewards in their order, which ends with any implied `env`."""

        def change(listed: list[Any]) -> None:
            for index, (name, weight) in enumerate(weights.items()):
                if index == len(listed):
                    listed.append(name)
                if _as_entry(listed[index]).get("weight") != weight:
                    _set_in_entry(listed, index, "weight", weight)

        entries = self.rewards()
        if self.config and self.config.rewards is None:
            entries = [each for each in entries if each.get("name", each["use"]) in weights]
            own = [ENV, *(each.get("name", each["use"]) for each in entries)]
            weights = {name: weight for name, weight in weights.items() if name in own}
        self._edit_rewards(entries, change)

    def usable_settings(self) -> Settings:
        """It raises if a value is invalid, because a default would silently take its place."""
        if self.problems or not self.config:
            raise InputError.of(self.problems)
        return self.config.model_dump(mode="json")

    def save(self, name: str) -> None:
        listed = enumerate(self.usable_settings()["rewards"] or ())
        if own := {f"rewards.{n}": at for n, x in listed if (at := split_reference(x["use"]))}:
            results.call(BackgroundJob(jobs.find_functions, _IMPORT_SECONDS, own))
        with _saving:
            path = self._destination(name)
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                write_text(path.resolve(), self.text)
            except OSError as error:
                fix = "Start the dashboard with a --presets folder that you can write to."
                raise InputError(f"Cannot write {path}: {error.strerror}.", fix) from error
            self.name, self.path, self.saved_text = name, path, self.text
            self.version = digest(self.text)

    def _reward_problems(self) -> list[Problem]:
        """Those that can be found without running anything."""
        problems = list[Problem]()
        own = [UNUSABLE, *(each.name for each in self.own_rewards() if isinstance(each, Reward))]
        for index, each in enumerate((self.config and self.config.rewards) or ()):
            if not (each.use in own or split_reference(each.use)):
                with collecting(problems, f"rewards.{index}"):
                    checked_options(each)
        return problems

    def _destination(self, name: str) -> Path:
        if name == self.name and self.path and not self.is_shipped:
            if self.is_stale:
                fix = "Save under another name, or discard your changes and make them again."
                raise InputError(f"{self.path.name} changed on disk after it was opened.", fix)
            return self.path
        if name in preset_names():
            fix = f"Save a copy under another name, such as my-{name}."
            raise InputError(f"{name} is a shipped preset, which is never overwritten.", fix)
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            fix = "Use up to 60 letters, digits, hyphens and dots, starting with a letter or digit."
            raise InputError(f"{excerpt(name)} cannot be a preset's name.", fix)
        path = self.folder / f"{name}.yaml"
        if path.exists() or path.is_symlink() or name in list_presets(self.folder):
            fix = "Choose another name, or open that preset to change it."
            raise InputError(f"There already is a preset called {name}.", fix)
        return path

    def _edit(self, top: str, change: Callable[[Settings], None]) -> None:
        if not self.config:
            raise InputError("The form cannot edit YAML that has an error.", "Fix the YAML first.")
        self.set_text(edited(self.text, top, change))

    def _edit_rewards(self, inherited: list[Settings], change: Callable[[list[Any]], None]) -> None:
        """A list replaces the inherited one whole, so changing one reward writes out them all."""

        def change_list(mapping: Settings) -> None:
            if not (mapping.get("rewards") and isinstance(mapping["rewards"], list)):
                mapping["rewards"] = [on_one_line(entry) for entry in inherited]
            change(mapping["rewards"])

        self._edit("rewards", change_list)


def _set_in_entry(listed: list[Any], index: int, key: str, value: Any) -> None:
    if not isinstance(listed[index], dict):
        listed[index] = on_one_line({"use": listed[index]})
    put(listed[index], key, value)
    if key == "options" and not value:
        del listed[index][key]


def _as_entry(source: Any) -> Settings:
    if isinstance(source, Reward):
        return {"use": source.name, "weight": source.weight}
    if hasattr(source, "model_dump"):
        return source.model_dump(exclude_defaults=True)
    return dict(source) if isinstance(source, dict) else {"use": source}


def _read(path: Path) -> str:
    return read_text(path, max_bytes=MAX_PRESET_BYTES).replace("\r\n", "\n")


# Each refresh reads its draft again, and the YAML library would take most of its time.
_cached_yaml = functools.lru_cache(maxsize=64)(parse_yaml)


@functools.lru_cache(maxsize=32)
def _as_preset(run: Path, _stamp: str) -> tuple[str, str]:
    config = load_config(RunFolder(run).config_source())
    return config.name, to_yaml(config)


def _parsed(text: str) -> Settings:
    if (content := copy.deepcopy(_cached_yaml(text, "The preset"))) is None:
        raise InputError("The preset holds no settings.", "Start it with `extends: smol-demo`.")
    return loading.as_settings(content, "The preset")


def _expanded(settings: Settings, folder: Path) -> Settings:
    """A Python file that it extends is run in a child process, and again only once it changes."""
    parents, parent, within = list[Path](), settings, folder
    while isinstance(parent, dict) and isinstance(parent.get("extends"), str):
        if (path := loading.find_preset(parent["extends"], within, "extends")) in parents:
            break
        parents.append(path)
        if path.suffix == ".py":
            inherited = _inherited(parents[0], tuple(map(stamp, parents)))
            if isinstance(inherited, InputError):
                raise InputError.of(inherited.problems)
            return loading.merge(inherited, loading.expand(settings | {"extends": None}, folder))
        parent, within = parse_yaml(_read(path), str(path)), path.parent
    return loading.expand(settings, folder)


@functools.lru_cache(maxsize=32)
def _inherited(parent: Path, _stamps: tuple[str, ...]) -> Settings | InputError:
    try:
        job = BackgroundJob(
            loading.expand, _IMPORT_SECONDS, {"extends": str(parent)}, (parent.parent,)
        )
        return results.call(job)
    except InputError as error:
        return error
