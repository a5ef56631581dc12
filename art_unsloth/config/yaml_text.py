"""Reads and writes settings as YAML, with limits on how large that YAML may expand."""

import io
import logging
import re
from typing import Any

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import Composer
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.events import AliasEvent
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.scanner import Scanner

from art_unsloth.config.schema import Config
from art_unsloth.errors import InputError

logger = logging.getLogger(__name__)

MAX_VALUES = 20_000
MAX_DEPTH = 50

_GAP = re.compile(r"[ \t]*")
_LINE_ENDS = "\r\n\0"  # the reader ends its text with a null
_COMMENT = re.compile(r":?(?P<gap>[ \t]+)#(?P<no_space_after>\S)?")
_PROSE_KEYS = ("system_prompt", "criteria", "pattern")


class TabScanner(Scanner):
    """YAML allows a tab wherever it allows a space, except to indent. ruamel refuses most."""

    def scan_to_next_token(self) -> Any:
        reader, comment = self.reader, super().scan_to_next_token()
        while not comment and reader.peek() == "\t":
            gap = self._gap()
            before = reader.buffer[reader.pointer - reader.column : reader.pointer]
            if not before.strip() and reader.peek(len(gap)) not in f"#{_LINE_ENDS}":
                break
            reader.forward(len(gap))
            comment = super().scan_to_next_token()
        return comment

    def scan_plain_spaces(self, indent: Any, start_mark: Any) -> Any:
        if "\t" in (gap := self._gap()):
            self.reader.forward(len(gap))
            if self.reader.peek() not in _LINE_ENDS:
                return [gap]
        return super().scan_plain_spaces(indent, start_mark)

    def _gap(self) -> str:
        return next(_GAP.finditer(self.reader.buffer, self.reader.pointer))[0]


class _CheckingComposer(Composer):
    """Enforces the limits while it reads, and warns of text that a `#` has cut short.

    An alias counts as everything that it stands for, because a few lines of aliases can stand for
    billions of values. Counting afterwards would be too late, as merge keys are copied out first.
    """

    origin = ""
    _values = _level = _deepest = 0

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # YAML allows an anchor's name to be reused
        self._sizes: dict[str | None, tuple[int, int]] = {}  # each anchor's values and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if isinstance(event, AliasEvent):
            self._count(event, *self._sizes.get(event.anchor, (1, 1)))
            return super().compose_node(parent, index)
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, 1)
        self._sizes[event.anchor] = (MAX_VALUES, MAX_DEPTH)  # an alias inside itself is endless
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        self._sizes[event.anchor] = (self._values - values_before, self._deepest - self._level)
        self._deepest = max(self._deepest, deepest_before)
        is_value = index is not None or parent is None
        if is_value and isinstance(node, ScalarNode) and not node.style:
            self._warn_if_cut_short(node, index)
        return node

    def _count(self, event: Any, values: int, levels: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, self._level + levels)
        if self._values > MAX_VALUES or self._deepest > MAX_DEPTH:
            raise InputError(
                f"{self.origin}, line {event.start_mark.line + 1} expands to more than the limit "
                f"of {MAX_VALUES:,} keys and values or {MAX_DEPTH} levels.",
                "Remove the aliases that repeat each other, and keep long lists in another file.",
            )

    def _warn_if_cut_short(self, node: ScalarNode, index: Any) -> None:
        """There are three signs that a `#` was meant as text, and any two of them are enough."""
        key = index.value if isinstance(index, ScalarNode) else None
        # ruamel places an empty value at the next token, so look behind its key instead.
        end = (index if key and not node.value else node).end_mark
        if not (comment := _COMMENT.match(end.buffer, end.pointer)):
            return
        is_prose = " " in node.value or key in _PROSE_KEYS
        is_text = is_prose or not node.value or str(node.tag).endswith(":str")
        signs = (is_prose, comment["gap"] == " ", bool(comment["no_space_after"]))
        if is_text and sum(signs) >= 2:
            cause = f"# starts a comment, so the value is only {node.value!r}."
            fix = "Put it in quotes if the # belongs to it, or write a comment as `  # comment`."
            logger.warning("%s, line %d: %s %s", self.origin, end.line + 1, cause, fix)


class _DatesAsText(SafeConstructor):
    """No setting is a date, but a run's name or tag may look like one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str, origin: str) -> Any:
    """Read as YAML 1.2, in which 5e-6 is a number and `no` is text."""
    yaml: Any = YAML(typ="safe", pure=True)  # its Composer is typed as one exact class
    yaml.Scanner, yaml.Composer, yaml.Constructor = TabScanner, _CheckingComposer, _DatesAsText
    yaml.composer.origin = origin
    try:
        return yaml.load(text)
    # ruamel raises plain exceptions for a value that does not fit its tag, or a bad directive.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        fix = "Indent with spaces, name each key once, and quote text that holds `: ` or ` #`."
        if invisible := re.search(r"(^ *|:)\u00a0", text, re.MULTILINE):
            line = text.count("\n", 0, invisible.end()) + 1
            fix = f"Line {line} has a no-break space, perhaps copied from a web page. Retype it."
        problem = getattr(error, "problem", None) or error
        raise InputError(f"{where} is not valid YAML: {problem}.", fix) from error


def to_yaml(config: Config) -> str:
    yaml = YAML()
    yaml.width = 4096
    # Unless they are escaped, Unicode's line breaks would be read back as spaces.
    yaml.allow_unicode = not re.search("[\x85\u2028\u2029]", config.model_dump_json())
    text = io.StringIO()
    yaml.dump(config.model_dump(mode="json"), text)
    return text.getvalue()
