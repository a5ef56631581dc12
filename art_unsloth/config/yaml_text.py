"""Settings to and from YAML text, and the limits on what such text may stand for."""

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
_COMMENT = re.compile(r":?(?P<gap>[ \t]+)#(?P<tight>\S)?")
_PROSE_KEYS = ("system_prompt", "criteria", "pattern")


class _OverLimitError(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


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


class _BoundedComposer(Composer):
    """Counts while it reads, as merge keys are copied out before there is a result to measure.

    An alias counts as all that it stands for: a few lines of them can mean billions of values.
    """

    _values = _level = _deepest = 0

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.warn_double_anchors = False  # YAML allows it
        self._extents: dict[str, tuple[int, int]] = {}  # an anchor's values and levels

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.parser.peek_event()
        if isinstance(event, AliasEvent):
            self._count(event, *self._extents.get(event.anchor, (1, 1)))
            return super().compose_node(parent, index)
        values_before, deepest_before, self._deepest = self._values, self._deepest, 0
        self._count(event, 1, 1)
        if event.anchor:
            self._extents[event.anchor] = (MAX_VALUES, MAX_DEPTH)  # inside itself it is endless
        self._level += 1
        node = super().compose_node(parent, index)
        self._level -= 1
        if event.anchor:
            extent = (self._values - values_before, self._deepest - self._level)
            self._extents[event.anchor] = extent
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _count(self, event: Any, values: int, levels: int) -> None:
        self._values += values
        self._deepest = max(self._deepest, self._level + levels)
        if self._values > MAX_VALUES or self._deepest > MAX_DEPTH:
            raise _OverLimitError(event.start_mark.line + 1)


class _WatchfulComposer(_BoundedComposer):
    """Notes the line and the remains of each unquoted text that a `#` seems to cut short."""

    def __init__(self, loader: YAML) -> None:
        super().__init__(loader)
        self.cut_short: list[tuple[int, str]] = []

    def compose_node(self, parent: Any, index: Any) -> Any:
        node = super().compose_node(parent, index)
        is_value = index is not None or parent is None
        if is_value and isinstance(node, ScalarNode) and not node.style:
            key = index.value if isinstance(index, ScalarNode) else None
            # An empty value is marked at the token after it.
            end = (index if key and not node.value else node).end_mark
            comment = _COMMENT.match(end.buffer, end.pointer)
            if comment and _seems_cut_short(node, key, comment):
                self.cut_short.append((end.line + 1, node.value))
        return node


def _seems_cut_short(node: ScalarNode, key: str | None, comment: re.Match[str]) -> bool:
    """A comment follows a name, stands apart and opens with a space. Here two of those fail."""
    is_prose = " " in node.value or key in _PROSE_KEYS
    is_text = is_prose or not node.value or str(node.tag).endswith(":str")
    return is_text and is_prose + (comment["gap"] == " ") + bool(comment["tight"]) >= 2


class _DatesAsText(SafeConstructor):
    """No setting is a date, but a run's name or tag may look like one."""


_DatesAsText.add_constructor("tag:yaml.org,2002:timestamp", SafeConstructor.construct_yaml_str)


def parse_yaml(text: str, origin: str) -> Any:
    """Read as YAML 1.2, in which 5e-6 is a number and `no` is text."""
    yaml: Any = YAML(typ="safe", pure=True)  # its Composer is typed as one exact class
    yaml.Composer, yaml.Constructor = _WatchfulComposer, _DatesAsText
    yaml.Scanner = TabScanner
    try:
        content = yaml.load(text)
    except _OverLimitError as error:
        raise InputError(
            f"{origin}, line {error.line} expands to more than the limit of "
            f"{MAX_VALUES:,} keys and values or {MAX_DEPTH} levels.",
            "Remove the aliases that repeat each other, and keep long lists in another file.",
        ) from None
    # ruamel raises plain exceptions for a value that its tag does not fit, or a bad directive.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        raise _invalid(text, origin, error) from error
    for line, value in yaml.composer.cut_short:
        logger.warning(
            "%s, line %d: # starts a comment, so the value is only %r. Put it in quotes if the # "
            "belongs to it, or write a comment as `  # comment`.",
            origin,
            line,
            value,
        )
    return content


def _invalid(text: str, origin: str, error: Exception) -> InputError:
    mark = getattr(error, "problem_mark", None)
    where = f"{origin}, line {mark.line + 1}" if mark else origin
    fix = "Indent with spaces, name each key once, and quote text that holds `: ` or ` #`."
    if unseen := re.search(r"(^ *|:)\u00a0", text, re.MULTILINE):
        line = text.count("\n", 0, unseen.end()) + 1
        fix = f"Line {line} has a no-break space, as text from a web page does. Retype it."
    problem = getattr(error, "problem", None) or error
    return InputError(f"{where} is not valid YAML: {problem}.", fix)


def to_yaml(config: Config) -> str:
    yaml = YAML()
    yaml.width = 4096
    # Written as they are, Unicode's line breaks would be read back as spaces.
    yaml.allow_unicode = not re.search("[\x85\u2028\u2029]", config.model_dump_json())
    text = io.StringIO()
    yaml.dump(config.model_dump(mode="json"), text)
    return text.getvalue()
