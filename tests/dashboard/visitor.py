"""A page without a browser: it keeps the state, and asks the server as static/page.js does."""

import html
import re
import secrets

from art_unsloth.dashboard.page import Page
from art_unsloth.dashboard.server import answer
from tests.dashboard.waiting import wait_until


class Visitor:
    def __init__(self, folder, **state):
        self.page = Page(folder, folder / "runs", state, secrets.token_hex(4))

    def type(self, changes):
        self.page.update({"message": None, **changes})

    def press(self, *action):
        """Returns the tab's text, once it awaits nothing more."""
        self.look()
        self.type({})
        self._ask(action=action)
        return self.look()

    def look(self):
        wait_until(lambda: "waiting" not in self._ask()["html"], 120)
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", self.html)).split())

    def _ask(self, **request):
        page = self.page
        reply = answer(page.presets, page.runs, {"state": {**page.state}, "id": page.id, **request})
        assert not reply.get("is_broken")
        for change in reply["changes"]:
            page.set(*change)
        self.html = reply.get("html", "")
        return reply
