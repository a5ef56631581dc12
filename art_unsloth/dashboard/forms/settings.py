"""The form of all settings. The common ones are in view, and the others are folded away."""

import inspect
import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from art_unsloth.dashboard import html
from art_unsloth.dashboard.controls import box, button, fold, grid, row, select, upload
from art_unsloth.dashboard.forms.editor import (
    OWN_OPTIONS,
    OWN_REWARD,
    Editor,
    add_reward,
    remove_reward,
)
from art_unsloth.dashboard.forms.fields import TEACHER, option_fields, setting_fields
from art_unsloth.dashboard.html import Html
from art_unsloth.dashboard.page import Page, action
from art_unsloth.errors import Problem
from art_unsloth.rewards.building import BUILT_IN, options_of
from art_unsloth.types import Reward

# Each section's title, what it is for, and its common settings.
_COMMON = {
    "model": ("Model", "The model to improve. Its own weights stay frozen.", "name load_in_4bit"),
    "data": (
        "Tasks",
        "What it practises on.",
        "train eval prompt_column answer_column system_prompt",
    ),
    "rewards": ("Rewards", "What counts as a good reply. The total is the weighted sum.", ""),
    "grpo": (
        "Training",
        "GRPO tries each task several times, and moves toward the better tries.",
        "max_steps max_time learning_rate max_completion_length num_generations temperature",
    ),
    "lora": (
        "Adapter",
        "The small LoRA that is trained in place of the whole model.",
        "r lora_alpha",
    ),
    "eval": ("Evaluation", "Held-out tasks show whether it really got better.", "size every"),
}
_RARE = {
    "env": "Agent, tools and environment",
    "sft": "Warm start on examples",
    TEACHER: "Teacher for the warm start",
    "judge": "Judge",
    "wandb": "Weights & Biases",
    "health": "Alarms",
    "sandbox": "Sandbox for the model's code",
    "benchmark": "Coding problems to adapt to",
    "adapt": "Adapting at test time",
}


def whole_form(editor: Editor, problems: Sequence[Problem]) -> Html:
    if not editor.draft.config:
        return html.empty("The form comes back once the YAML can be read.")
    cards = []
    for section, (title, explanation, common) in _COMMON.items():
        if section == "rewards":
            cards.append(html.card(title, explanation, _rewards(editor, problems)))
            continue
        shown = [f"{section}.{name}" for name in common.split()]
        rest = [key for key in _keys(section) if key not in shown]
        more = _folded(editor, section, "More settings", rest, problems)
        cards.append(html.card(title, explanation, fields(editor, shown, problems), more))
    rare = (_folded(editor, name, title, _keys(name), problems) for name, title in _RARE.items())
    return html.div("stack", *cards, html.card("Other settings", "Most runs need none.", *rare))


def fields(editor: Editor, keys: Iterable[str], problems: Sequence[Problem] = ()) -> Html:
    return grid(*(editor.field(key, html.problems(_of(key, problems))) for key in keys))


def with_fixes(
    editor: Editor, problems: Iterable[Problem], keys: Collection[str] = (), tone: html.Tone = "bad"
) -> Html:
    """Each problem gets a button for each setting that it names, among `keys` if they are given."""
    found = (html.problem(each, tone, fix_buttons(editor, str(each), keys)) for each in problems)
    return html.join(*found)


def fix_buttons(editor: Editor, message: str, keys: Collection[str] = ()) -> Html:
    known, buttons = setting_fields(), []
    for key in dict.fromkeys(re.findall(r"\b[a-z]+(?:\.\w+)+|^rewards\b", message)):
        key = f"{key}.model" if key == TEACHER else key
        if key in known and (key in keys or not keys):
            label, name = f"Change “{known[key].label}”", editor.name(key)
        elif key.startswith("rewards") and not keys:
            index = re.search(r"\d+|$", key)[0] or 0  # type: ignore[index]
            label, name = "Change the reward", editor.name(f"rewards.{index}.kind")
        else:
            continue
        buttons.append(button(label, kind="small", data_focus=name))
    return row(*buttons) if buttons and editor.draft.config else Html()


def _keys(section: str) -> list[str]:
    return [key for key in setting_fields() if key.rpartition(".")[0] == section]


def _of(key: str, problems: Sequence[Problem]) -> list[Problem]:
    return [each for each in problems if f"{each.key}.".startswith(f"{key}.")]


def _folded(
    editor: Editor, section: str, title: str, keys: list[str], problems: Sequence[Problem]
) -> Html:
    is_faulty = any(_of(key, problems) for key in keys)
    return fold(section, title, fields(editor, keys, problems), is_open=is_faulty)


def _rewards(editor: Editor, problems: Sequence[Problem]) -> Html:
    entries = editor.draft.rewards()
    general = [each for each in problems if each.key == "rewards"]
    drawn = (
        html.div(
            "reward stack",
            _reward(editor, index, entry, can_go=len(entries) > 1),
            html.div("", html.problems(_of(f"rewards.{index}", problems))),
        )
        for index, entry in enumerate(entries)
    )
    add = row(button("Add a reward", add_reward, editor.scope))
    return html.join(*drawn, html.div("", html.problems(general)), add)


def _reward(editor: Editor, index: int, entry: dict[str, Any], can_go: bool) -> Html:
    def name(part: str) -> str:
        return editor.name(f"rewards.{index}.{part}")

    mask, use, options = editor.draft.mask, str(entry.get("use") or ""), entry.get("options")
    of_task = [each.name for each in editor.draft.own_rewards() if isinstance(each, Reward)]
    kinds = {each: each for each in (*BUILT_IN, *of_task)}
    is_own = use not in kinds or editor.page.focus == name("use")
    kinds[use if is_own else OWN_REWARD] = "your own function"
    weight = "" if entry.get("weight") is None else str(entry["weight"])
    head = row(
        select(name("kind"), f"Reward {index + 1}", kinds, use),
        box(name("weight"), f"Weight {index + 1}", weight, placeholder="1"),
        button("Remove", remove_reward, editor.scope, index, disabled=not can_go),
    )
    if is_own:
        help = "Write it as file.py:function. The path starts from the presets folder."
        function = box(name("use"), f"Function {index + 1}", mask.hide(use), help=help)
        boxes_of_own = grid(function, OWN_OPTIONS.control(name("options"), options, mask))
        sending = row(upload("Upload its Python file", take_reward_file, [".py"]))
        return html.join(head, boxes_of_own, sending, editor.page.message(take_reward_file))
    if use in of_task:
        return html.join(head, html.muted("This is the built-in task's own reward."))
    known, boxes = options if isinstance(options, dict) else {}, []
    for option, field in option_fields(use).items():
        default = options_of(use)[option].default
        value = known.get(option, None if default is inspect.Parameter.empty else default)
        boxes.append(field.control(name(f"options.{option}"), value, mask))
    strays = [
        button(f"Remove the option {option}", sets={name(f"options.{option}"): ""}, kind="small")
        for option in known
        if option not in option_fields(use)
    ]
    about = html.div("help", (inspect.getdoc(BUILT_IN[use]) or "").replace("\n", " "))
    return html.join(head, about, grid(*boxes), row(*strays))


@action
def take_reward_file(page: Page, path: str) -> None:
    found = Problem(f"It is saved as {path}.", f"Write its function as {path}:NAME.")
    page.say(take_reward_file, [found], "good")
