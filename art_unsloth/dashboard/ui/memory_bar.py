"""The memory plan as a bar."""

import itertools
import re

from art_unsloth.backends.hardware import GIB
from art_unsloth.dashboard.services.draft import Draft
from art_unsloth.dashboard.services.memory import quick_plan
from art_unsloth.dashboard.ui import text

_TONES: dict[str, text.Tone] = {"fits": "good", "tight": "warn", "does not fit": "bad"}
_CAVEAT = "The bar takes your own prompts to be short, and Check measures them."
_COLOURS = ("#4c78a8", "#f58518", "#54a24b", "#b279a2", "#eeca3b", "#9d9d9d")


def memory_bar(draft: Draft | None, typed_vram: str | None) -> text.Html:
    typed = re.match(r"\s*(\d{1,5}(\.\d+)?)", typed_vram or "")
    vram = float(typed[1]) if typed else None
    plan = draft and draft.config and quick_plan(draft.config, vram)
    if not plan:
        return text.empty("There is no memory plan for this model yet. Check fetches its config.")
    whole = max(plan.peak_gib, plan.target.capacity_gib) * GIB
    parts, legend = [], []
    for item, colour in zip(plan.at_peak(), itertools.cycle(_COLOURS)):
        width = f"width:{item.bytes / whole:.2%}"
        parts.append(text.Html(f'<i style="{width};background:{colour}"></i>'))
        dot = text.Html(f'<i style="background:{colour}"></i>')
        legend.append(text.tag("span", dot, f"{item.name} {item.bytes / GIB:.1f}"))
    return text.tag(
        "div",
        text.tag("div", text.badge(plan.verdict, _TONES[plan.verdict]), f" {plan.headline}."),
        text.tag("div", *parts, classes="memory-bar"),
        text.tag("div", *legend, classes="memory-legend muted"),
        text.tag(
            "div", f"{plan.trainable_parameters:,} trainable parameters. {_CAVEAT}", classes="muted"
        ),
    )
