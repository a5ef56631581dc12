"""Changing one entry of a preset's text, and keeping its comments, order and layout."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scanner import RoundTripScanner

from art_unsloth.config.yaml_text import TabScanner


class _Scanner(TabScanner, RoundTripScanner):
    """Keeps comments, and takes the tabs that the presets' own reader takes."""


class Document:
    """`text` must be valid YAML, and hold a mapping or nothing."""

    def __init__(self, text: str) -> None:
        self.text = text if text.endswith("\n") or not text else text + "\n"

    @contextmanager
    def editing(self, top: str) -> Iterator[CommentedMap]:
        """A mapping in which to change `top`.

        Only that entry's lines are rewritten. ruamel would re-indent the others, and it ties the
        comment above the next entry to this one's last line, which may move or go.
        """
        lines = self.text.splitlines(keepends=True)
        start, end = self._span(top, lines)
        before, own, after = ("".join(p) for p in (lines[:start], lines[start:end], lines[end:]))
        yaml = _styled_like(own or self.text)
        mapping = yaml.load(own)
        if mapping is None:
            mapping, before = CommentedMap(), before + own
            before += "\n" if before.strip() and not before.endswith("\n\n") else ""
        yield mapping
        written = io.StringIO()
        yaml.dump(mapping, written)
        self.text = before + written.getvalue() + after

    def _span(self, top: str, lines: list[str]) -> tuple[int, int]:
        whole = _round_trip().load(self.text)
        if whole is None:
            return len(lines), len(lines)
        events = _round_trip().parse(self.text)
        has_aliases = any(getattr(event, "anchor", None) for event in events)
        is_odd = re.search("^\\.\\.\\.|[\x0b\x0c\x1c-\x1e\x85\u2028\u2029]", self.text, re.M)
        if has_aliases or is_odd or whole.merge or whole.fa.flow_style():
            return 0, len(lines)  # its entries do not stand on lines of their own
        if top not in whole:
            return len(lines), len(lines)
        start = whole.lc.key(top)[0]
        later = (line for key in whole if (line := whole.lc.key(key)[0]) > start)
        end = min(later, default=len(lines))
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
    """It keeps its notation, such as 2.0e-4. Anything else stays text, for validation to refuse."""
    is_number = re.fullmatch(
        r"[-+]?(\d{1,20}\.?\d{0,20}|\.\d{1,20})([eE][-+]?\d{1,2})?", text, re.A
    )
    return YAML().load(text) if is_number else text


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
