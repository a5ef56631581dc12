"""Which run on the W&B server is meant. An address holds no host, so none can be sent the key."""

import re
from typing import NamedTuple
from urllib.parse import unquote

from art_unsloth.errors import InputError

_NAME = r"(?!\.+(?:/|$))[^/\\?#%:\x00-\x1f]{1,128}"
_PATH = re.compile(rf"/?({_NAME})/({_NAME})/(?:runs/)?({_NAME})/?")
_URL = re.compile(
    rf"(?:https?://[^/]+|[^/]+\.[^/]+)(?:/[^/]+)??/({_NAME})/({_NAME})/runs/({_NAME})(?:/.*)?",
    re.IGNORECASE,
)


class Address(NamedTuple):
    entity: str
    project: str
    run: str

    def __str__(self) -> str:
        return "/".join(self)


def parse_address(text: str) -> Address:
    bare = unquote(re.split(r"[?#]", text.strip())[0])
    if match := _URL.fullmatch(bare) or _PATH.fullmatch(bare):
        return Address(*match.groups())
    # The text is not quoted: it may be a key, pasted into the wrong box.
    raise InputError(
        "That is not a W&B run.",
        "Paste the address of the run's W&B page, or its path: entity/project/run-id.",
    )
