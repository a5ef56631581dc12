"""The tokenizer, the chat template and the end of turn, as Transformers and vLLM read them."""

import shutil
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, GenerationConfig

from art_unsloth.errors import RunError
from art_unsloth.model_files import find_model_file, read_model_json
from art_unsloth.rollout.chat import ChatFormat, load_tokenizer
from art_unsloth.runs import files
from art_unsloth.types import Sampling

_UNCHANGED = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")  # the publisher's, not measured


def stop_ids(chat: ChatFormat) -> list[int]:
    """The end of turn comes first, for programs that take only one."""
    return [chat.end_of_turn, *sorted(chat.stop_ids - {chat.end_of_turn})]


def portable_template(chat: ChatFormat, model: str) -> str:
    """An export's eos_token is the end of turn, which must not change what the template writes."""
    old = named_token(model, "eos_token")
    tokenizer = load_tokenizer(model)
    if old and "eos_token" in chat.template and tokenizer.token_to_id(old) != chat.end_of_turn:
        return f"{{% set eos_token = {old!r} %}}{chat.template}"
    return chat.template


def named_token(model: str, name: str) -> str | None:
    token = read_model_json(model, "tokenizer_config.json").get(name)
    return token["content"] if isinstance(token, dict) else token


def generation_settings(sampling: Sampling) -> dict[str, Any]:
    """In Transformers' terms. It refuses to save a greedy model that has a temperature."""
    if not sampling.temperature:
        return {"do_sample": False}
    cuts = {"top_p": sampling.top_p, "top_k": sampling.top_k}
    return {"do_sample": True, "temperature": sampling.temperature, **cuts}


def write_chat_files(chat: ChatFormat, model: str, sampling: Sampling, folder: Path) -> None:
    for name in _UNCHANGED:
        if file := find_model_file(model, name):
            shutil.copyfile(file, folder / name)
    template, stops = portable_template(chat, model), stop_ids(chat)
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    # Many programs stop only on eos_token, and a base model's is not its template's end of turn.
    ending = {"eos_token": load_tokenizer(model).id_to_token(chat.end_of_turn)}
    changes: dict[str, dict] = {
        "tokenizer_config.json": {**ending, "chat_template": template},
        "generation_config.json": {
            "eos_token_id": stops,
            "repetition_penalty": 1.0,  # Qwen ships one, and training had none
            "_from_model_config": False,
            **generation_settings(sampling),
        },
    }
    if find_model_file(model, "special_tokens_map.json"):
        changes["special_tokens_map.json"] = ending
    for name, changed in changes.items():
        own = {k: v for k, v in read_model_json(model, name).items() if k not in _SAMPLING}
        files.write_json(folder / name, own | changed)
    if config := read_model_json(str(folder), "config.json"):
        eos = stops if len(stops) > 1 else stops[0]
        files.write_json(folder / "config.json", config | {"eos_token_id": eos})


def check_chat_files(chat: ChatFormat, folder: Path) -> None:
    """Through stock Transformers."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    stops = GenerationConfig.from_pretrained(folder).eos_token_id
    roles = ("user", "assistant", "user")
    talk = [{"role": role, "content": f"It's line {n}."} for n, role in enumerate(roles)]
    ids = tokenizer.apply_chat_template(talk, add_generation_prompt=True, return_dict=False)
    fix = "Check the base model's tokenizer_config.json against its tokenizer.json."
    if tokenizer.eos_token_id != chat.end_of_turn or set(stops) != chat.stop_ids:
        raise RunError("The export would not stop at the end of its turn.", fix)
    if ids != chat.prompt_ids(talk):
        raise RunError("The export's tokenizer gives other tokens than training did.", fix)
