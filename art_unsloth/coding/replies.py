"""The stretches of a reply that may be code."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass

from art_unsloth.coding.literals import parse

_FENCE = re.compile(r"(?:^[ \t]*```+|```+(?=py))[ \t]*([\w+#-]*)[ \t]*$|```+[ \t]*$", re.M | re.I)
_PYTHON = ("", "py", "py3", "python", "python3")
_CODE_START = re.compile(
    r"^(?:def |class |import \w|from [\w.]+ import |@\w|print\(|for .*:|while .*:|[\w, *]+=[^=])",
    re.M,
)
_MOST_CUTS = 20


@dataclass(frozen=True)
class Block:
    text: str
    is_closed: bool = False  # by a fence, so that all of it is meant as code


@dataclass(frozen=True)
class Code:
    source: str
    statements: list[ast.stmt]

    def lines_of(self, statements: list[ast.stmt]) -> str:
        """As they were written, with a blank line around each definition."""
        lines, done = self.source.split("\n"), 0
        taken: list[str] = []
        for each in statements:
            decorators: list[ast.expr] = getattr(each, "decorator_list", [])
            first = decorators[0].lineno if decorators else each.lineno
            gap = [""] if isinstance(each, ast.FunctionDef | ast.ClassDef) else []
            before = gap if taken and taken[-1] else []
            taken += [*before, *lines[max(first - 1, done) : each.end_lineno], *gap]
            done = each.end_lineno or done
        return "\n".join(taken).strip("\n")


def readings(reply: str) -> Iterator[list[Block]]:
    """The blocks of the marked answer, and then of all that follows the thinking."""
    said = reply.replace("\r\n", "\n").replace("\r", "\n").rpartition("</think>")[2]
    if "<answer>" in said:
        yield _blocks(said.rpartition("<answer>")[2].partition("</answer>")[0])
    yield _blocks(re.sub(r"(?m)^[ \t]*</?(?:think|answer)>|</?answer>[ \t]*$", "\n", said))


def _blocks(text: str) -> list[Block]:
    fences = list(_FENCE.finditer(text))
    # A completion of an open block has only the closing fence.
    blocks = [Block(text[: fences[0].start()])] if len(fences) % 2 and not fences[0][1] else []
    for index in range(0, len(fences), 2):
        opening, closing = fences[index], fences[index + 1 : index + 2]
        if (opening[1] or "").lower() in _PYTHON:
            end = closing[0].start() if closing else None
            blocks.append(Block(text[opening.end() : end], bool(closing)))
    return blocks if fences else [Block(text)]


def code_in(block: Block, may_cut: bool) -> Code | None:
    """With any prose around it left out."""
    text = textwrap.dedent(block.text).strip("\n")
    texts = [text, text.lstrip()]
    if not block.is_closed and (start := _CODE_START.search(text.lstrip())):
        texts.append(text.lstrip()[start.start() :])
    codes = (leading_code(each, may_cut) for each in dict.fromkeys(texts))
    return max(filter(None, codes), key=lambda code: len(code.source), default=None)


def leading_code(text: str, may_cut: bool = True) -> Code | None:
    """Only whole top-level statements are cut, so a broken function is never fixed."""
    lines = text.split("\n")
    for _ in range(_MOST_CUTS if may_cut else 1):
        source = "\n".join(lines)
        try:
            statements = parse(source).body
        except SyntaxError as error:
            upward = range(min(error.lineno or len(lines), len(lines)) - 1, 0, -1)
            lines = lines[: next((n for n in upward if re.match(r"[^\s#]", lines[n])), 0)]
        else:
            return Code(source, statements) if statements else None
    return None
