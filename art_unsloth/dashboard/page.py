"""One request of an open page.

The browser holds all of a page's state: its picks, its drafts and what is typed in its boxes. It
sends that with every request, and a tab is drawn from it and from the disk alone. So a reload, a
lost connection or a restart loses nothing. static/page.js is the browser's side.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from art_unsloth.dashboard import html, results
from art_unsloth.dashboard.results import BackgroundJob, Result
from art_unsloth.errors import InputError, Problem

Action = Callable[..., None]  # it takes the page, and then what its button gives it
A = TypeVar("A", bound=Action)

ACTIONS: dict[str, Action] = {}
BUSY_SECONDS = 0.3  # between refreshes, while a result is awaited
_GONE = Problem("This result is gone, as the dashboard was restarted.", "Start it again.")


def action(function: A) -> A:
    """Lets a button call the function. An error that it raises is shown by `Page.message`."""
    ACTIONS[name_of(function)] = function
    return function


def name_of(function: Action) -> str:
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


@dataclass
class Page:
    presets: Path
    runs: Path
    state: dict[str, str] = field(default_factory=dict)
    id: str = ""  # tells open pages apart
    focus: str | None = None  # the name of the box that is being typed in
    share_gpu: bool = False  # the user has chosen to go ahead on a GPU that is in use
    # What goes back to the browser, beside the drawn tab:
    changes: list[tuple[str, str | None]] = field(default_factory=list)
    refresh_seconds: float = 3.0
    plots: dict[str, Any] | None = None
    # A job may end at any moment. Reading it once keeps all parts of one drawing in agreement.
    _read: dict[str, Result | None] = field(default_factory=dict, init=False)

    def get(self, name: str, default: str = "") -> str:
        return self.state.get(name, default)

    def under(self, prefix: str) -> dict[str, str]:
        return {k.removeprefix(prefix): v for k, v in self.state.items() if k.startswith(prefix)}

    def set(self, name: str, value: str | None) -> None:
        """None forgets the name. A name that ends in a slash stands for all that begin with it."""
        for each in [name + rest for rest in self.under(name)] if name.endswith("/") else [name]:
            if self.state.get(each) != value:
                self.changes.append((each, value))
                self.state.pop(each) if value is None else self.state.update({each: value})

    def update(self, changes: dict[str, str | None]) -> None:
        for name, value in changes.items():
            self.set(name, value)

    def number(self, name: str, what: str, least: int = 1) -> int | None:
        """The whole number in a box, or None if it is empty."""
        if not (typed := self.get(name).strip()):
            return None
        if not (typed.isdecimal() and len(typed) < 10 and int(typed) >= least):
            raise InputError(f"{typed} is not {what}.", f"Type {least} or more, or leave it empty.")
        return int(typed)

    def refresh_in(self, seconds: float) -> None:
        self.refresh_seconds = min(self.refresh_seconds, seconds)

    def say(
        self, by: Action, found: list[Problem], tone: html.Tone = "bad", anyway: Any = None
    ) -> None:
        """The message stays until the user's next move. `anyway` is an action to offer again."""
        said = [{k: v and html.without_keys(v) for k, v in asdict(x).items()} for x in found]
        message = {"by": name_of(by), "problems": said, "tone": tone, "anyway": anyway}
        self.set("message", json.dumps(message))

    def message(self, *actions: Action) -> html.Html:
        """What the last of these actions had to say."""
        said = json.loads(self.get("message", "{}"))
        if said.get("by") not in map(name_of, actions):
            return html.div("message")
        again = said.get("anyway") and html.tag(
            "button", "Go ahead anyway", data_act=json.dumps(said["anyway"]), data_anyway=True
        )
        found = (Problem(**each) for each in said["problems"])
        return html.div("message", html.problems(found, said.get("tone", "bad")), again or "")

    def start(self, name: str, job: BackgroundJob) -> None:
        self.stop(name)
        self.set(f"result/{name}", results.start(job))

    def stop(self, name: str) -> None:
        results.cancel(self.get(f"result/{name}"))
        self.set(f"result/{name}", None)

    def result(self, name: str, job: BackgroundJob | None) -> Result | None:
        """Of the job that was started by this name. `job` is what would be started now."""
        if not (started := self.get(f"result/{name}")):
            return None
        if started not in self._read:
            self._read[started] = results.read(started, None)
        found = self._read[started]
        return self._watched(found.seen_from(job)) if found else Result("", {}, problems=[_GONE])

    def follow(self, name: str, job: BackgroundJob) -> Result:
        """The job's result, which is made again whenever its inputs change."""
        return self._watched(results.follow(f"{self.id}/{name}", job))

    def _watched(self, result: Result) -> Result:
        if result.is_running:
            self.refresh_in(BUSY_SECONDS)
        return result
