"""A draft with the edits that the browser holds for it.

The browser keeps a draft's text, and what was typed into the form since. Each request works those
edits into the text, so none is lost if requests fail or overtake each other.
"""

from typing import Any

from art_unsloth.dashboard import html
from art_unsloth.dashboard.forms.fields import TEACHER, FormField, option_fields, setting_fields
from art_unsloth.dashboard.page import Page, action
from art_unsloth.dashboard.presets import Draft
from art_unsloth.dashboard.runs import run_path
from art_unsloth.dashboard.yaml_edits import number
from art_unsloth.rewards.building import BUILT_IN

START = "start"  # the scope of the Start tab's draft. Others are preset/NAME and run/NAME
OWN_REWARD = "my_rewards.py:my_reward"
OWN_OPTIONS = FormField("options", "Options", {"type": "object"}, "Its keyword arguments.")


class Editor:
    def __init__(self, page: Page, scope: str) -> None:
        self.page, self.scope, self.prefix = page, scope, f"draft/{scope}/"
        self.draft = draft = _saved_draft(page, scope)
        if (text := page.state.get(self.text_name)) is not None:
            draft.set_text(draft.mask.reveal(text))
            draft.version = page.get(f"{self.prefix}version", draft.version)
        for key, typed in page.under(self.name("")).items():
            if draft.config:  # or else the edit waits until the YAML can be read again
                self._apply(key, draft.mask.reveal(typed))
                if page.focus != self.name(key):  # the box keeps its own spelling meanwhile
                    page.set(self.name(key), None)
        self.keep()

    @property
    def text_name(self) -> str:
        return f"{self.prefix}text"

    def name(self, key: str) -> str:
        """Of the box for a setting."""
        return f"{self.prefix}set/{key}"

    def keep(self) -> None:
        draft = self.draft
        self.page.set(self.text_name, draft.mask.hide(draft.text) if draft.is_edited else None)
        self.page.set(f"{self.prefix}version", draft.version if draft.is_edited else None)

    def value(self, key: str) -> Any:
        section, _, name = key.rpartition(".")
        return self._teacher().get(name) if section == TEACHER else self.draft.value(key)

    def field(self, key: str, *below: object) -> html.Html:
        return setting_fields()[key].control(
            self.name(key), self.value(key), self.draft.mask, *below
        )

    def _teacher(self) -> dict[str, Any]:
        teacher = self.draft.value(TEACHER)
        return teacher if isinstance(teacher, dict) else {}

    def _apply(self, key: str, typed: str) -> None:
        section, _, name = key.rpartition(".")
        if key.startswith("rewards."):
            _, index, name = key.split(".", 2)
            if int(index) < len(self.draft.rewards()):
                self._apply_to_reward(int(index), name, typed.strip())
        elif field := setting_fields().get(key):
            value = field.parsed(typed)
            if section == TEACHER:
                key, value = TEACHER, _with(self._teacher(), name, value) or None
            self.draft.set_value(key, value)

    def _apply_to_reward(self, index: int, name: str, typed: str) -> None:
        draft, entry = self.draft, self.draft.rewards()[index]
        use, options = entry.get("use"), entry.get("options")
        if name == "kind" and typed != use:
            draft.set_reward(index, "use", typed)
            draft.set_reward(index, "options", {})  # they were those of the other reward
        elif name == "use":
            draft.set_reward(index, name, typed)
        elif name == "weight":
            draft.set_reward(index, name, number(typed) if typed else None)
        elif name == "options":
            draft.set_reward(index, name, OWN_OPTIONS.parsed(typed))
        elif (option := name.removeprefix("options.")) != name and use in BUILT_IN:
            field = option_fields(str(use)).get(option)
            value = field.parsed(typed) if field and typed else None
            known = options if isinstance(options, dict) else {}
            draft.set_reward(index, "options", _with(known, option, value))


def _with(mapping: dict[str, Any], name: str, value: Any) -> dict[str, Any]:
    """An empty box leaves its entry out."""
    return {k: v for k, v in {**mapping, name: value}.items() if k != name or v is not None}


def _saved_draft(page: Page, scope: str) -> Draft:
    kind, _, name = scope.partition("/")
    if kind == START:
        return Draft(page.presets, "my-task", "data:\n  train:\n")
    if kind == "run":
        return Draft.of_run(page.presets, run_path(page.runs, name))
    return Draft(page.presets, name)


@action
def add_reward(page: Page, scope: str) -> None:
    (editor := Editor(page, scope)).draft.add_reward("length")
    editor.keep()


@action
def remove_reward(page: Page, scope: str, index: int) -> None:
    if 1 < len((editor := Editor(page, scope)).draft.rewards()) > index:
        editor.draft.remove_reward(index)
        editor.keep()
