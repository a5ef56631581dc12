"""The page's tabs, one to a file. Each has a `view` that draws it, and its buttons' actions."""

from art_unsloth.dashboard.page import Page
from art_unsloth.dashboard.runs import run_names

FIRST_PRESET = "smol-demo"  # it runs on any machine


def picked_preset(page: Page) -> str:
    return page.get("preset") or FIRST_PRESET


def picking_preset(name: str | None = None) -> dict[str, str | None]:
    """The changes that take the other tabs along to a preset."""
    return dict.fromkeys(("lab", "task", "to-run", "steps")) | ({"preset": name} if name else {})


def picked_run(page: Page) -> str:
    """At first it is the newest. It then stays, although newer ones appear."""
    if not page.get("run"):
        page.set("run", next(iter(run_names(page.runs)), None))
    return page.get("run")


def picking_run(name: str) -> dict[str, str | None]:
    """The changes that take the other tabs along to a run."""
    return {"run": name, **dict.fromkeys(("read", "step", "use", "checkpoint", "resume-to"))}
