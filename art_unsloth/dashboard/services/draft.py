"""A preset that is being edited. Its text is the one truth, and the form is a view of it."""

import difflib
import re
import shlex
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from art_unsloth.config import Config
from art_unsloth.config.files import (
    MAX_PRESET_BYTES,
    PRESETS,
    Settings,
    as_settings,
    expand,
    find_preset,
    parse_yaml,
    preset_names,
)
from art_unsloth.config.validation import validate
from art_unsloth.dashboard.services import child
from art_unsloth.dashboard.services.presets import list_presets, preset_path
from art_unsloth.dashboard.services.redaction import Mask, hide_variable
from art_unsloth.dashboard.services.yaml_edits import Document, on_one_line, put
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import ExplainedError, InputError, Problem, excerpt
from art_unsloth.rewards.building import ENV
from art_unsloth.runs.files import write_text
from art_unsloth.text_files import read_text
from art_unsloth.types import Reward

_NAME = re.compile(r"\w[\w.-]{0,59}")
_CONFIG_FILE_SECONDS = 30
_TASK_SECONDS = 300  # a hub data set is downloaded first
_saving = threading.Lock()


class Draft:
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.mask = folder.resolve(), name, Mask()
        self.path = preset_path(folder, name)
        self._on_disk = _contents(self.path)
        self.saved_text = read_text(self.path, max_bytes=MAX_PRESET_BYTES).replace("\r\n", "\n")
        self.config: Config | None = None  # None while the text cannot be read
        self.problems: list[Problem] = []
        self.set_text(self.saved_text)

    @property
    def is_shipped(self) -> bool:
        return self.path.parent == PRESETS

    @property
    def is_edited(self) -> bool:
        return self.text != self.saved_text

    @property
    def is_stale(self) -> bool:
        return _contents(self.path) != self._on_disk

    @property
    def name_to_save_as(self) -> str:
        if not self.is_shipped:
            return self.name
        taken = list_presets(self.folder)
        numbered = (f"my-{self.name}-{number}" for number in range(2, len(taken) + 3))
        return next(name for name in (f"my-{self.name}", *numbered) if name not in taken)

    def command(self) -> str:
        """What trains with this preset as it is saved, in the manner this program was started."""
        started = Path(sys.argv[0])
        launcher = ["python", str(started.with_name("train_agent.py"))]
        program = launcher if started.name == "dashboard.py" else ["art-unsloth"]
        if self.is_shipped:
            return shlex.join([*program, "--preset", self.name])
        here = Path.cwd()
        path = self.path.relative_to(here) if self.path.is_relative_to(here) else self.path
        return shlex.join([*program, "--config", str(path)])

    def set_text(self, text: str) -> None:
        self.text = text
        try:
            self._settings = _expanded(text, self.name, self.folder)
            self.config, self.problems = validate(self._settings)
            hide_variable(self.config.judge.api_key_env or "")
        except ExplainedError as error:
            self.config, self.problems = None, error.problems

    def value(self, key: str) -> Any:
        """As written here, else as inherited, else the default. It may be a bad one."""
        section, name = key.split(".")
        for settings in (self._written(), self._settings):
            if isinstance(settings.get(section), dict) and name in settings[section]:
                return settings[section][name]
        return getattr(getattr(self.config, section), name)

    def set_value(self, key: str, value: Any) -> None:
        section, name = key.split(".")
        with self._editing(section) as mapping:
            if not isinstance(mapping.get(section), dict):
                mapping[section] = {}
            put(mapping[section], name, value)

    def rewards(self) -> list[Settings]:
        """As written here, else as inherited, else the task's own."""
        listed = self._written().get("rewards") or self._settings.get("rewards")
        if not (listed and isinstance(listed, list)):
            listed = _own_rewards(self.config.data.train_name if self.config else "")
        return [_as_entry(each) for each in listed]

    def set_reward(self, index: int, key: str, value: Any) -> None:
        with self._editing_rewards(self.rewards()) as listed:
            _set_in_entry(listed, index, key, value)

    def add_reward(self, use: str) -> None:
        with self._editing_rewards(self.rewards()) as listed:
            listed.append(on_one_line({"use": use, "weight": 1.0}))

    def remove_reward(self, index: int) -> None:
        with self._editing_rewards(self.rewards()) as listed:
            del listed[index]

    def set_weights(self, weights: Mapping[str, float]) -> None:
        """By the names of a run's rewards, in its order, which ends with any implied `env`."""
        entries = self.rewards()
        if self.config and self.config.rewards is None:
            entries = [each for each in entries if each.get("name", each["use"]) in weights]
        with self._editing_rewards(entries) as listed:
            for index, (name, weight) in enumerate(weights.items()):
                if index == len(listed):
                    listed.append(name)
                if _as_entry(listed[index]).get("weight") != weight:
                    _set_in_entry(listed, index, "weight", weight)

    def usable_settings(self) -> Settings:
        """For a child process. With a problem, some would be defaults that nobody asked for."""
        if self.problems or not self.config:
            raise InputError.of(self.problems)
        return self.config.model_dump(mode="json")

    def first_tasks(self, count: int) -> tuple[list[dict[str, Any]], int]:
        """And how many there are in all."""
        found = child.call(
            "first_tasks", _TASK_SECONDS, settings=self.usable_settings(), count=count
        )
        return found["rows"], found["total"]

    def check(self) -> dict[str, Any]:
        """As `check --json` prints it."""
        return child.call("check", _TASK_SECONDS, settings=self.usable_settings())

    def difference(self) -> list[str]:
        lines = difflib.unified_diff(self.saved_text.splitlines(), self.text.splitlines(), n=2)
        return [line.rstrip("\n") for line in lines][2:]

    def destination(self, name: str) -> Path:
        """Where saving as `name` would write. It raises if saving would be refused."""
        self.usable_settings()
        if name == self.name and not self.is_shipped:
            if self.is_stale:
                fix = "Save under another name, or reload it and make your changes again."
                raise InputError(f"{self.path.name} changed on disk after it was opened.", fix)
            return self.path
        if name in preset_names():
            fix = f"Save a copy under another name, such as my-{name}."
            raise InputError(f"{name} is a shipped preset, which is never overwritten.", fix)
        if not _NAME.fullmatch(name):
            fix = "Use up to 60 letters, digits, hyphens and dots, starting with a letter or digit."
            raise InputError(f"{excerpt(name)} cannot be a preset's name.", fix)
        path = self.folder / f"{name}.yaml"
        if path.exists() or path.is_symlink() or name in list_presets(self.folder):
            fix = "Choose another name, or open that preset to change it."
            raise InputError(f"There already is a preset called {name}.", fix)
        return path

    def save(self, name: str) -> None:
        with _saving:
            path = self.destination(name)
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                write_text(path.resolve(), self.text)
            except OSError as error:
                fix = "Start the dashboard with a --presets folder that you can write to."
                raise InputError(f"Cannot write {path}: {error.strerror}.", fix) from error
            self.name, self.path, self.saved_text = name, path, self.text
            self._on_disk = self.text.encode()

    def _written(self) -> Settings:
        return parse_yaml(self.text, "The preset")

    @contextmanager
    def _editing(self, top: str) -> Iterator[Settings]:
        if not self.config:
            raise InputError("The form waits for YAML that can be read.", "Fix the YAML first.")
        document = Document(self.text)
        with document.editing(top) as mapping:
            yield mapping
        self.set_text(document.text)

    @contextmanager
    def _editing_rewards(self, inherited: list[Settings]) -> Iterator[list[Any]]:
        """Lists replace, so a change to one inherited reward has to name them all."""
        with self._editing("rewards") as mapping:
            if not (mapping.get("rewards") and isinstance(mapping["rewards"], list)):
                mapping["rewards"] = [on_one_line(entry) for entry in inherited]
            yield mapping["rewards"]


def _own_rewards(source: str) -> list[Any]:
    if not (task := BUILT_IN_TASKS.get(source)):
        return ["correctness"]
    has_no_answers = task.env == "gym" or source == "seeds"
    return [ENV] if has_no_answers else list(task.rewards)


def _set_in_entry(listed: list[Any], index: int, key: str, value: Any) -> None:
    if not isinstance(listed[index], dict):
        listed[index] = on_one_line({"use": listed[index]})
    listed[index][key] = value


def _as_entry(source: Any) -> Settings:
    if isinstance(source, Reward):
        return {"use": source.name, "weight": source.weight}
    if hasattr(source, "model_dump"):
        return source.model_dump(exclude_defaults=True)
    return dict(source) if isinstance(source, dict) else {"use": source}


def _contents(path: Path) -> bytes | None:
    try:
        with path.open("rb") as file:
            return file.read(MAX_PRESET_BYTES + 1)
    except OSError:
        return None


def _expanded(text: str, name: str, folder: Path) -> Settings:
    content = parse_yaml(text, "The preset")
    if content is None:
        raise InputError("The preset holds no settings.", "Start it with `extends: smol-demo`.")
    settings = {"name": name, **as_settings(content, "The preset")}
    if _extends_code(settings, folder):
        return child.call("expand_settings", _CONFIG_FILE_SECONDS, settings=settings, folder=folder)
    return expand(settings, folder)


def _extends_code(settings: Any, folder: Path) -> bool:
    seen = set()
    while isinstance(settings, dict) and isinstance(settings.get("extends"), str):
        path = find_preset(settings["extends"], folder, "extends")
        if path.suffix == ".py" or path in seen:
            return path.suffix == ".py"
        seen.add(path)
        settings, folder = (
            parse_yaml(read_text(path, max_bytes=MAX_PRESET_BYTES), str(path)),
            path.parent,
        )
    return False
