"""An export's tokenizer, chat template and stop tokens, for Transformers and for llama.cpp."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from typing import Any

import gguf
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split
from transformers import AutoTokenizer, GenerationConfig

from art_unsloth.errors import InputError, RunError
from art_unsloth.model_files import find_model_file, read_model_json
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.rollout.chat_files import load_tokenizer, read_named_tokens
from art_unsloth.runs import files
from art_unsloth.types import Sampling

CONVERT_ELSEWHERE = "Export it with --format merged, and convert that with llama.cpp's own script."
_UNCHANGED = ("tokenizer.json", "tokenizer.model", "vocab.json", "merges.txt", "added_tokens.json")
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "typical_p")  # the publisher's are dropped
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# On this text, every clause of the rules below makes a difference.
_PROBE = "I'LL say it's 1234567, x2 (or 3.50)!\n\n\tcamelCase  \r\n a/b:\n/ é 你好世界 नमस्ते 🙂  "


def stop_ids(chat: ChatFormat) -> list[int]:
    """The end of turn comes first, because some programs take only one stop token."""
    return [chat.end_of_turn, *sorted(chat.stop_ids - {chat.end_of_turn})]


def portable_template(chat: ChatFormat, model: str) -> str:
    """An export changes eos_token to the end of turn. That must not change the prompts."""
    old, source = read_named_tokens(model).get("eos_token"), chat.template.source
    if old and "eos_token" in source and chat.tokenizer.token_to_id(old) != chat.end_of_turn:
        return f"{{% set eos_token = {old!r} %}}{source}"
    return source


def generation_settings(sampling: Sampling) -> dict[str, Any]:
    """Qwen ships a repetition penalty, which training never had."""
    settings: dict[str, Any] = {"do_sample": bool(sampling.temperature), "repetition_penalty": 1.0}
    if sampling.temperature:  # Transformers refuses to save these for a greedy model
        settings |= sampling.settings
    return settings


def write_chat_files(chat: ChatFormat, model: str, sampling: Sampling, folder: Path) -> None:
    for name in _UNCHANGED:
        if file := find_model_file(model, name):
            shutil.copyfile(file, folder / name)
    template, stops = portable_template(chat, model), stop_ids(chat)
    (folder / "chat_template.jinja").write_text(template, "utf-8")
    # Many programs stop only on eos_token, which in a base model is not the end of turn.
    ending = {"eos_token": load_tokenizer(model).id_to_token(chat.end_of_turn)}
    generation = {"eos_token_id": stops, "_from_model_config": False}
    changes: dict[str, dict] = {
        "tokenizer_config.json": {**ending, "chat_template": template},
        "generation_config.json": generation | generation_settings(sampling),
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
    """Loads the files with stock Transformers, and compares the result with training."""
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


def _split_by(pattern: str) -> Any:
    bytewise = ByteLevel(add_prefix_space=False, use_regex=False)
    return Sequence([Split(Regex(pattern), "isolated"), bytewise])


# A GGUF file holds no splitting rule, only the name of one that is built into llama.cpp.
_RULES = {
    "gpt-2": ByteLevel(add_prefix_space=False),
    "smollm": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
    "qwen2": _split_by(rf"{_WORDS}|\p{{N}}|{_REST}"),
    "llama-bpe": _split_by(rf"{_WORDS}|\p{{N}}{{1,3}}|{_REST}"),
}


class Vocabulary:
    """A Transformers tokenizer, as a GGUF file describes it."""

    def __init__(self, model: str, chat: ChatFormat) -> None:
        self.tokenizer, self.chat = load_tokenizer(model), chat
        named = {
            name: read_named_tokens(model).get(f"{name}_token") for name in ("bos", "unk", "pad")
        }
        found = {name: self.tokenizer.token_to_id(token) for name, token in named.items() if token}
        self.named_ids = {name: id_ for name, id_ in found.items() if id_ is not None}
        self.template = portable_template(chat, model)
        # llama.cpp would put today's date where Llama 3.1's template gave training a fixed one.
        date = re.search(r'set date_string = "[\w ]+"', self.template)
        if date and "strftime_now" not in self.template:
            self.template = f"{{% {date.group()} %}}{self.template}"
        self.rule = _rule_of(self.tokenizer, model)  # None for SentencePiece

    @property
    def adds_bos(self) -> bool:
        """True if prompts in training began with BOS. llama.cpp then drops the template's own."""
        prompt = self.chat.prompt_ids([{"role": "user", "content": "?"}])
        return prompt[0] == self.tokenizer.encode("?").ids[0] == self.named_ids.get("bos")

    def describe(self, writer: gguf.GGUFWriter, size: int) -> None:
        """`size` is the number of embeddings, which is often padded beyond the tokenizer's."""
        known = {id_: token for token, id_ in self.tokenizer.get_vocab().items()}
        tokens = [known.get(id_, f"[PAD{id_}]") for id_ in range(size)]
        writer.add_token_list(tokens)
        writer.add_token_types(self._types(known, size))
        merges = json.loads(self.tokenizer.to_str())["model"]["merges"]
        if self.rule:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self.rule)
            # llama.cpp insists on a merge, so a tokenizer with none gets one that never applies.
            writer.add_token_merges([" ".join(pair) for pair in merges] or ["never applies"])
        else:
            writer.add_tokenizer_model("llama")
            # SentencePiece merges by the highest score, where BPE merges by the lowest rank.
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            text = f"{self.tokenizer.id_to_token(self.chat.end_of_turn)}a"
            after_special = self.tokenizer.encode(text, add_special_tokens=False).tokens[1]
            writer.add_add_space_prefix(after_special.startswith("▁"))
        writer.add_chat_template(self.template)
        end_of_turn, *others = stop_ids(self.chat)
        writer.add_eos_token_id(end_of_turn)
        # GGUF has room for only two more stop tokens.
        for add, id_ in zip((writer.add_eom_token_id, writer.add_eot_token_id), others):  # noqa: B905
            add(id_)
        # If no BOS were set, llama.cpp would treat an ordinary token as one.
        writer.add_bos_token_id(self.named_ids.get("bos", self.named_ids.get("pad", end_of_turn)))
        if "unk" in self.named_ids:
            writer.add_unk_token_id(self.named_ids["unk"])
        if "pad" in self.named_ids:
            writer.add_pad_token_id(self.named_ids["pad"])
        writer.add_add_bos_token(self.adds_bos)
        writer.add_add_eos_token(False)

    def _types(self, known: dict[int, str], size: int) -> list[gguf.TokenType]:
        added, kinds = self.tokenizer.get_added_tokens_decoder(), gguf.TokenType

        def type_of(id_: int) -> gguf.TokenType:
            if id_ not in known:
                return kinds.UNUSED
            if id_ in added:  # llama.cpp hides control tokens, but call tags must be shown
                return kinds.CONTROL if id_ in self.chat.hidden_ids else kinds.USER_DEFINED
            is_byte = not self.rule and re.fullmatch("<0x[0-9A-F]{2}>", known[id_])
            return kinds.BYTE if is_byte else kinds.NORMAL

        return [type_of(id_) for id_ in range(size)]

    def notes(self, file: Path, token_ids: list[list[int]]) -> list[str]:
        """Tries the file in llama.cpp. A difference is only a note, as the fault may be theirs."""
        if not shutil.which("llama-tokenize"):
            return []
        text = self.chat.text_of([id_ for each in token_ids for id_ in each])
        if (theirs := tokens_in_llama_cpp(file, text)) is None:
            return ["The installed llama.cpp cannot load this file. It may be too old."]
        if theirs != self.tokenizer.encode(text, add_special_tokens=False).ids:
            return ["llama.cpp splits the run's prompts into other tokens than training did."]
        return []


def tokens_in_llama_cpp(file: Path, text: str) -> list[int] | None:
    """Returns None if llama.cpp cannot load the file."""
    options = ("--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin")
    command = ["llama-tokenize", "-m", str(file), *options]
    done = subprocess.run(command, input=text.encode(), capture_output=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def _rule_of(tokenizer: Tokenizer, model: str) -> str | None:
    """Recognises the rule by what it does, because one rule can be written in many ways."""
    if getattr(tokenizer.model, "byte_fallback", False):
        return None
    if type(tokenizer.model).__name__ == "BPE" and tokenizer.pre_tokenizer:
        text = tokenizer.normalizer.normalize_str(_PROBE) if tokenizer.normalizer else _PROBE
        pieces = tokenizer.pre_tokenizer.pre_tokenize_str(text)
        for name, rule in _RULES.items():
            if rule.pre_tokenize_str(_PROBE) == pieces:
                return name
    cause = (
        f"The tokenizer of {model} splits text by a rule other than those of GPT-2, SmolLM, "
        "Qwen2, Llama 3 and SentencePiece, so llama.cpp would read other tokens."
    )
    raise InputError(cause, CONVERT_ELSEWHERE)
