"""A Transformers tokenizer as llama.cpp wants it described."""

import json
import re
from dataclasses import dataclass
from typing import Any

import gguf
from tokenizers import Regex, Tokenizer
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split

from art_unsloth.deploy.export import chat_files
from art_unsloth.deploy.export.gguf_layout import CONVERT_ELSEWHERE
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat, load_tokenizer
from art_unsloth.rollout.tool_calls import CLOSE, OPEN

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_REST = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
# On this text, every clause of the rules below makes a difference.
_PROBE = "I'LL say it's 1234567, x2 (or 3.50)!\n\n\tcamelCase  \r\n a/b:\n/ é 你好世界 नमस्ते 🙂  "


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


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    chat: ChatFormat
    template: str
    named_ids: dict[str, int]  # of bos, unk and pad, where there is one
    rule: str | None  # None for SentencePiece

    @classmethod
    def load(cls, model: str, chat: ChatFormat) -> "Vocabulary":
        tokenizer = load_tokenizer(model)
        named = {n: chat_files.named_token(model, f"{n}_token") for n in ("bos", "unk", "pad")}
        found = {name: tokenizer.token_to_id(token) for name, token in named.items() if token}
        ids = {name: id_ for name, id_ in found.items() if id_ is not None}
        template = _with_fixed_date(chat_files.portable_template(chat, model))
        return cls(tokenizer, chat, template, ids, _rule_of(tokenizer, model))

    @property
    def adds_bos(self) -> bool:
        """Only if prompts in training began with it. llama.cpp then drops the template's own."""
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
            # SentencePiece first makes the token with the highest score, and BPE the earliest.
            ranks = {"".join(pair): rank for rank, pair in reversed([*enumerate(merges)])}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._has_space_after_special())
        self._describe_special_tokens(writer)
        writer.add_chat_template(self.template)

    def _describe_special_tokens(self, writer: gguf.GGUFWriter) -> None:
        end_of_turn, *others = chat_files.stop_ids(self.chat)
        writer.add_eos_token_id(end_of_turn)
        # These are the only other places for a token to stop on.
        for add, id_ in zip((writer.add_eom_token_id, writer.add_eot_token_id), others):  # noqa: B905
            add(id_)
        # Left unset, llama.cpp would take an ordinary token for it.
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
            if id_ in added:  # control tokens are left out of replies, which call tags must not be
                is_hidden = added[id_].special and known[id_] not in (OPEN, CLOSE)
                return kinds.CONTROL if is_hidden else kinds.USER_DEFINED
            is_byte = not self.rule and re.fullmatch("<0x[0-9A-F]{2}>", known[id_])
            return kinds.BYTE if is_byte else kinds.NORMAL

        return [type_of(id_) for id_ in range(size)]

    def _has_space_after_special(self) -> bool:
        text = f"{self.tokenizer.id_to_token(self.chat.end_of_turn)}a"
        return self.tokenizer.encode(text, add_special_tokens=False).tokens[1].startswith("▁")


def _with_fixed_date(template: str) -> str:
    """llama.cpp would put today's date where Llama 3.1's template gave training a fixed one."""
    default = re.search(r'set date_string = "[\w ]+"', template)
    if default and "strftime_now" not in template:
        return f"{{% {default.group()} %}}{template}"
    return template


def _rule_of(tokenizer: Tokenizer, model: str) -> str | None:
    """By what the tokenizer does, as one rule is written in many ways."""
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
