"""Reading a model's tokenizer and chat template, without importing Transformers."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any, ClassVar

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import find_model_file, pretrained, read_model_json


def read_template(model: str) -> str:
    file = find_model_file(model, "chat_template.jinja")
    template = file.read_text("utf-8") if file else None
    template = template or read_model_json(model, "tokenizer_config.json").get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    if not template:
        raise InputError(
            f"{model} has no chat template.",
            "Use its Instruct version, or put a chat_template.jinja into its folder.",
            "model.name",
        )
    return template


def read_named_tokens(model: str) -> dict[str, str]:
    """bos_token, eos_token and so on."""
    return {
        name: value["content"] if isinstance(value, dict) else value
        for name, value in read_model_json(model, "tokenizer_config.json").items()
        if name.endswith("_token") and isinstance(value, str | dict)
    }


def load_tokenizer(model: str) -> Tokenizer:
    """Load it without the truncation and padding that its file may have been saved with."""
    file = find_model_file(model, "tokenizer.json")
    try:
        if file:
            tokenizer = Tokenizer.from_file(str(file))
        else:
            from transformers import AutoTokenizer  # slow, but it converts older formats

            tokenizer = AutoTokenizer.from_pretrained(**pretrained(model)).backend_tokenizer
    except Exception as error:  # `tokenizers` raises the base class
        cause = f"The tokenizer of {model} cannot be read: {describe(error)}"
        raise InputError(cause, "Download or save the model again.", "model.name") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


class _GenerationBlocks(Extension):
    """`{% generation %}` only marks the assistant's text, so its body is rendered as it is."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def compile_template(source: str) -> Callable[..., str]:
    """It renders as in Transformers, without the seconds that importing Transformers takes."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationBlocks]
    )
    environment.filters["tojson"] = _to_json
    # One date for the whole process: a prompt must not change at midnight.
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    return environment.from_string(source).render


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def _refuse(message: str) -> None:
    raise jinja2.TemplateError(message)
