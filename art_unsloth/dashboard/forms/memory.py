"""The memory plan beside a form, and the changes that would make a run fit."""

import functools
import itertools
import re
from contextlib import suppress
from typing import Any

from art_unsloth.api import kind_of
from art_unsloth.backends.choice import Choice
from art_unsloth.backends.hardware import nvidia_gpus
from art_unsloth.config import Config
from art_unsloth.dashboard import html
from art_unsloth.dashboard.controls import box, button, row
from art_unsloth.dashboard.forms.editor import Editor
from art_unsloth.dashboard.forms.fields import setting_fields
from art_unsloth.dashboard.page import Page
from art_unsloth.envs.tasks import BUILT_IN_TASKS
from art_unsloth.errors import InputError
from art_unsloth.model_files import is_at_hand, read_model_json
from art_unsloth.preflight.memory.estimates import plan_memory
from art_unsloth.preflight.memory.fit import plan_target, propose
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES, Load, Shape
from art_unsloth.testtime.run import as_training, prompt_room
from art_unsloth.training.job.context import estimated_prompt_tokens, evaluation_length

_TONES: dict[str, html.Tone] = {"fits": "good", "tight": "warn", "does not fit": "bad"}


@functools.cache  # asking nvidia-smi on each edit would be slow
def own_vram() -> float:
    return next((gpu.memory_gib for gpu in nvidia_gpus()), 0.0)


def typed_vram(page: Page) -> float | None:
    typed = re.fullmatch(r"\s*(\d{1,5}(?:[.,]\d*)?)\s*(?:Gi?B?)?\s*", page.get("vram"), re.I)
    return float(typed[1].replace(",", ".")) or None if typed else None


def vram_box(page: Page) -> html.Html:
    here = f"this machine's {own_vram():.0f} GiB" if own_vram() else "this machine, with no GPU"
    is_odd = page.get("vram").strip() and not typed_vram(page)
    help = "That is no size, so the plan is for this machine. Type a number, such as 8."
    return box("vram", "Plan for a GPU of (GiB)", placeholder=here, help=help if is_odd else "")


def quick_plan(config: Config, vram: float | None) -> dict[str, Any]:
    """`memory` and `fit`, as `check` reports them, but fast enough for every keystroke.

    It uses no network and no user's code, so it has to guess the length of the user's prompts.
    """
    if own_vram() and config.model.device in ("auto", "cuda"):
        vram = vram or own_vram()
    shape = KNOWN_SHAPES.get(config.model.name)
    with suppress(InputError, ValueError, OSError):  # the name may still be being typed
        if not shape and is_at_hand(config.model.name):
            shape = Shape.of(read_model_json(config.model.name, "config.json"))
    if not (shape and (target := plan_target(config, Choice("torch", ""), vram))):
        return {}
    if kind_of(config) == "adapt":
        load = Load(shape, target, estimated_prompt_tokens([], None) + prompt_room(config))
        return _planned(as_training(config).model_dump_json(), load)
    built_in = None if config.data.database else BUILT_IN_TASKS.get(config.data.train_name)
    tasks = built_in.generate(3, config.data, held_out=False) if built_in else []
    prompt = estimated_prompt_tokens(tasks, None) + len(config.data.system_prompt or "") // 3
    transcript = prompt + config.grpo.max_completion_length if config.sft.data else 0
    size, longest = config.eval.size, prompt + evaluation_length(config)
    longest = min(longest, config.model.max_seq_length or longest) if size else 0
    load = Load(shape, target, prompt, transcript, evaluated=size, evaluation_tokens=longest)
    return _planned(config.model_dump_json(), load)


@functools.lru_cache(maxsize=64)
def _planned(settings: str, load: Load) -> dict[str, Any]:
    config = Config.model_validate_json(settings)
    plan = plan_memory(config, load)
    proposal = propose(config, load) if plan.verdict == "does not fit" else None
    return {"memory": plan.as_dict(), "fit": proposal and proposal.as_dict()}


def memory_bar(editor: Editor, facts: dict[str, Any], caveat: str) -> html.Html:
    if not (plan := facts.get("memory")):
        return html.empty("There is no memory plan for this model until it has been checked.")
    whole, parts, legend = max(plan["peak_gib"], plan["capacity_gib"]), [], []
    at_peak = (item for item in plan["items"] if item["at_peak"])
    for item, place in zip(at_peak, itertools.count()):
        colour = f"series-{place % 8}"
        parts.append(html.tag("i", classes=colour, style=f"width:{item['gib'] / whole:.2%}"))
        dot = html.tag("i", classes=colour)
        legend.append(html.tag("span", dot, f"{item['name']} {item['gib']:.1f}"))
    verdict = html.badge(plan["verdict"], _TONES[plan["verdict"]])
    return html.div(
        "",
        html.div("", verdict, f" {plan['headline'][0].upper()}{plan['headline'][1:]}."),
        html.div("memory-bar", *parts),
        html.div("memory-legend muted", *legend),
        html.muted(f"{plan['trainable_parameters']:,} trainable parameters. {caveat}"),
        _advice(editor, facts.get("fit"), plan["verdict"]),
    )


def _advice(editor: Editor, fit: dict[str, Any] | None, verdict: str) -> html.Html:
    if not fit:
        hopeless = html.notice("Not even the smallest known model would fit.", "bad")
        return hopeless if verdict == "does not fit" else html.Html()
    typed = {k: "" if v is None else html.as_text(v) for k, v in fit["changes"].items()}
    changes = (
        html.tag(
            "li",
            f"{setting_fields()[key].label}: {value or 'unset'}",
            " (this changes what the model learns)" * (key in fit["changes_learning"]),
        )
        for key, value in typed.items()
    )
    apply = button("Apply these changes", sets={editor.name(k): v for k, v in typed.items()})
    words = "It needs less memory with these changes:"
    return html.notice(html.join(words, html.tag("ul", *changes), row(apply)), "warn")
