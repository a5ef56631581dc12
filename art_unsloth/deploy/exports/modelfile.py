"""Ollama's Modelfile, whose chat template has to be written in Go's template language.

The model's own template renders small conversations whose texts are marker words. The text between
the markers is then copied into the Go template.
"""

import json
import re
from collections.abc import Sequence

from art_unsloth.deploy.exports.tokenizer_files import Vocabulary, stop_ids
from art_unsloth.errors import InputError
from art_unsloth.types import Message, Sampling, ToolCall, ToolSchema

_SYSTEM, _MARK, _TOOL = "SystemPromptMark", "ContentMark", "ToolNameMark"
_FUNCTION = {"name": _TOOL, "description": "?", "parameters": {}}
_TOOLS = [{"type": "function", "function": _FUNCTION}] * 2
# For each pair of roles that can follow each other, a conversation that ends with that pair.
_TALKS = (
    ("user", "assistant"),
    ("user", "assistant", "user"),
    ("user", "assistant", "tool"),
    ("user", "assistant", "tool", "tool"),
    ("user", "assistant", "tool", "user"),
    ("user", "assistant", "tool", "assistant"),
)


def modelfile(
    gguf_name: str, vocabulary: Vocabulary, system_prompt: str | None, sampling: Sampling
) -> str:
    lines = [f'FROM "./{gguf_name}"', f'TEMPLATE """{_Template(vocabulary, system_prompt)}"""']
    if system_prompt and _is_quotable(system_prompt):  # the template holds it too
        lines.append(f'SYSTEM """{system_prompt}"""')
    stops = map(vocabulary.tokenizer.id_to_token, stop_ids(vocabulary.chat))
    lines += [f'PARAMETER stop """{stop}"""' for stop in stops if stop and _is_quotable(stop)]
    # Ollama's default of 1.1 punishes the numbers and names that an answer has to repeat.
    lines.append("PARAMETER repeat_penalty 1")
    lines.append(f"PARAMETER temperature {sampling.temperature:g}")
    if sampling.temperature:
        lines += [f"PARAMETER {key} {x:g}" for key, x in [*sampling.settings.items()][1:]]
    return "\n".join(lines) + "\n"


class _Template:
    def __init__(self, vocabulary: Vocabulary, system_prompt: str | None) -> None:
        if (calls := vocabulary.chat.calls).closing:
            cause = f"An Ollama template cannot write the model's tool calls, {calls.name}."
            raise InputError(cause, "Export it with --format gguf.")
        self._vocabulary, self._system_prompt = vocabulary, system_prompt
        # Llama's template writes a tool's result as a JSON string.
        result = self._render(_talk(("user", "assistant")) + _talk(("tool",), f'{_TOOL}"'))
        self._quotes_results = f'"{_TOOL}\\""' in result

    def __str__(self) -> str:
        opening = _either("$.Tools", self._opening(_TOOLS), self._opening(()))
        leads = [_either('eq $last ""', opening)]
        for talk in _TALKS:
            follows = f'and (eq $last "{talk[-2]}") (eq .Role "{talk[-1]}")'
            # Qwen3's template writes a reply in another way if it is the last message.
            pieces = self._pieces(talk + ("user",) * (talk[-1] == "assistant"))
            leads.append(_either(follows, _literal(pieces[len(talk) - 1])))
        content = "{{ .Content }}"
        if self._quotes_results:
            content = _either('eq .Role "tool"', "{{ json .Content }}", content)
        message = "".join([*leads, content, self._calls(), "{{ $last = .Role }}"])
        messages = "{{ range .Messages }}" + _either('ne .Role "system"', message) + "{{ end }}"
        cues = (
            _either(f'eq $last "{talk[-1]}"', _literal(self._pieces(talk)[-1]))
            for talk in (("user",), ("user", "assistant", "tool"))
        )
        return "".join(['{{ $last := "" }}', messages, *cues])

    def _opening(self, tools: Sequence[ToolSchema]) -> str:
        """The template for everything before the text of the user's first message."""
        given = _with_slots(self._before_first_message(_SYSTEM, tools))
        default = _with_slots(self._before_first_message(self._system_prompt, tools))
        return _either("$.System", given, default)

    def _before_first_message(self, system: str | None, tools: Sequence[ToolSchema]) -> str:
        try:
            text = self._render(_talk(("system",), system) + _talk(("user",)), tools)
        except InputError:  # it has no system role, so the user's first message holds the prompt
            text = self._render(_talk(("user",), f"{system}\n\n{_MARK}"), tools)
        return text.partition(_MARK)[0]

    def _calls(self) -> str:
        """The template for tool calls. Ollama also uses it to find the calls in a reply."""
        calls = self._vocabulary.chat.calls
        before, _, rest = calls.write(ToolCall(_MARK, {})).partition(_MARK)
        middle, after = rest.split("{}")
        name, arguments = "{{ .Function.Name }}", "{{ json .Function.Arguments }}"
        call = "".join([_literal(before), name, _literal(middle), arguments, _literal(after)])
        listed = _each(".ToolCalls", call, _escaped(calls.separator or ""))
        return _either(".ToolCalls", _either(".Content", _escaped("\n")) + listed)

    def _pieces(self, roles: Sequence[str]) -> list[str]:
        """Returns the text before, between and after the contents of messages with these roles."""
        quote = '"?' if self._quotes_results else ""
        pieces = re.split(f"{quote}{_MARK}{quote}", self._render(_talk(roles)))
        if len(pieces) != len(roles) + 1:
            cause = "The chat template drops or repeats messages, which Ollama cannot do."
            raise InputError(cause, "Export it with --format gguf.")
        return pieces

    def _render(self, messages: list[Message], tools: Sequence[ToolSchema] = ()) -> str:
        ids = self._vocabulary.chat.prompt_ids(messages, tools)
        skipped = int(self._vocabulary.adds_bos)  # Ollama adds that itself
        return self._vocabulary.tokenizer.decode(ids[skipped:], skip_special_tokens=False)


def _talk(roles: Sequence[str], content: str | None = _MARK) -> list[Message]:
    return [{"role": role, "content": content} for role in roles if content]


def _with_slots(text: str) -> str:
    """Replaces the markers of the system prompt and of the tools with Ollama's variables."""

    def slotted(part: str) -> str:
        return "{{ $.System }}".join(map(_literal, part.split(_SYSTEM)))

    for schema, variable in ((_TOOLS[0], "."), (_FUNCTION, ".Function")):
        at_any_indent = r"\s*".join(map(re.escape, json.dumps(schema, indent=1).split()))
        either = f"{at_any_indent}|{re.escape(str(schema))}"  # SmolLM3 writes Python's quotes
        if len(parts := re.split(either, text)) == len(_TOOLS) + 1:
            before, separator, after = map(slotted, parts)
            return before + _each("$.Tools", "{{ json " + variable + " }}", separator) + after
    if _TOOL in text:
        cause = "The chat template lists its tools in a way that Ollama cannot."
        raise InputError(cause, "Export it with --format gguf.")
    return slotted(text)


def _either(condition: str, then: str, otherwise: str = "") -> str:
    rest = "{{ else }}" + otherwise if otherwise else ""
    return "{{ if " + condition + " }}" + then + rest + "{{ end }}"


def _each(items: str, body: str, separator: str) -> str:
    return "{{ range $i, $_ := " + items + " }}" + _either("$i", separator) + body + "{{ end }}"


def _is_quotable(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops what is not printable."""
    return '"""' not in text and re.sub("[\n\t]", "", text).isprintable()


def _literal(text: str) -> str:
    """Escapes the text if the Modelfile's parser or Go would read any of it as syntax."""
    is_plain = _is_quotable(text) and "{{" not in text and not text.endswith("{")
    return text if is_plain else _escaped(text)


def _escaped(text: str) -> str:
    safe = (c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in text)
    return '{{ "' + "".join(safe) + '" }}'
