"""Changing one entry of a preset's text, and keeping its comments, order and layout."""

import io
import re
from collections.abc import Callable
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scanner import RoundTripScanner

from art_unsloth.config.yaml_text import TabScanner


class _Scanner(TabScanner, RoundTripScanner):
    """Keeps comments, and accepts the same tabs as the presets' own reader."""


def edited(text: str, top: str, change: Callable[[CommentedMap], None]) -> str:
    """Lets `change` edit the top-level entry `top` of `text`, which is a valid YAML mapping.

    Only that entry's lines are rewritten. ruamel would re-indent the others, and it ties the
    comment above the next entry to this one's last line, which may move or go.
    """
    text += "\n" if text and not text.endswith("\n") else ""
    lines = text.splitlines(keepends=True)
    start, end = _lines_of(top, text, lines)
    before, own, after = ("".join(p) for p in (lines[:start], lines[start:end], lines[end:]))
    yaml = _styled_like(own or text)
    mapping = yaml.load(own)
    if mapping is None:
        mapping, before = CommentedMap(), before + own
        before += "\n" if before.strip() and not before.endswith("\n\n") else ""
    change(mapping)
    yaml.dump(mapping, written := io.StringIO())
    return before + written.getvalue() + after


def _lines_of(top: str, text: str, lines: list[str]) -> tuple[int, int]:
    whole = _round_trip().load(text)
    if whole is None:
        return len(lines), len(lines)
    has_aliases = any(getattr(event, "anchor", None) for event in _round_trip().parse(text))
    is_odd = re.search("^\\.\\.\\.|[\x0b\x0c\x1c-\x1e\x85\u2028\u2029]", text, re.M)
    if has_aliases or is_odd or whole.merge or whole.fa.flow_style():
        return 0, len(lines)  # its entries do not stand on lines of their own
    if top not in whole:
        return len(lines), len(lines)
    start = whole.lc.key(top)[0]
    end = min((line for key in whole if (line := whole.lc.key(key)[0]) > start), default=len(lines))
    while not lines[end - 1].strip() or lines[end - 1].startswith("#"):
        end -= 1
    return start, end


def put(mapping: dict[str, Any], key: str, value: Any) -> None:
    old = mapping.get(key)
    if isinstance(value, list) and isinstance(old, CommentedSeq):
        # In place, so that the entries that stay keep their comments.
        for index in reversed(range(len(old))):
            if old[index] not in value and len(old) > len(value):
                del old[index]
        for index, item in enumerate(value):
            if index == len(old):
                old.append(item)
            elif old[index] != item:
                old[index] = item
        while len(old) > len(value):
            del old[len(old) - 1]
    else:
        mapping[key] = on_one_line(value)


def on_one_line(value: Any) -> Any:
    if not isinstance(value, list | dict):
        return value
    styled = CommentedSeq(value) if isinstance(value, list) else CommentedMap(value)
    styled.fa.set_flow_style()
    return styled


def number(text: str) -> Any:
    """A number keeps its notation, such as 2.0e-4. Other text is left for validation to refuse."""
    pattern = r"[-+]?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][-+]?\d{1,2})?"
    return YAML().load(text) if re.fullmatch(pattern, text, re.ASCII) else text


def _round_trip() -> YAML:
    yaml: Any = YAML()  # its Scanner is typed as one exact class
    yaml.Scanner = _Scanner
    return yaml


def _styled_like(text: str) -> YAML:
    yaml = _round_trip()
    yaml.preserve_quotes, yaml.width = True, 4096
    key, dash = re.search(r"^( +)\w", text, re.M), re.search(r"^( *)- ", text, re.M)
    indent = len(key[1]) if key else 2
    offset = len(dash[1]) if dash else indent
    if dash and key and key.start() < dash.start():  # a list inside a section
        offset = max(0, offset - indent)
    yaml.indent(mapping=indent, sequence=offset + 2, offset=offset)
    # ruamel's own way to write null is to write nothing.
    yaml.representer.add_representer(
        type(None), lambda writer, _: writer.represent_scalar("tag:yaml.org,2002:null", "null")
    )
    return yaml
