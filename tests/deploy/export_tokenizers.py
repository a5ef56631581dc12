"""Tiny models whose tokenizers have merges, and split text as the real ones do."""

import json

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Sequence, Split
from tokenizers.processors import TemplateProcessing
from transformers import PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from tests.tiny_models import FAMILIES, real_template, save_tiny_model

TEXT = (
    "I'LL pay 1234567 or 12 345, won't I? It's (really) 3.50!\n\n  def add(a, b):\n\treturn a+b\n"
    "café naïve 你好世界 🙂 user assistant system 2024-12-25 ...   end"
)


def split_by(pattern):
    bytewise = ByteLevel(add_prefix_space=False, use_regex=False)
    return Sequence([Split(Regex(pattern), "isolated"), bytewise])


RULES = {
    "qwen2": split_by(PRETOKENIZE_REGEX),
    "llama-bpe": split_by(PRETOKENIZE_REGEX.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    "smollm": Sequence([Digits(individual_digits=True), ByteLevel(add_prefix_space=False)]),
    "gpt-2": ByteLevel(add_prefix_space=False),
    "unknown": split_by(r"\S+|\s+"),
}


def save_model_with_merges(folder, family, rule, **config):
    spec = FAMILIES[family]
    tokenizer = _sentencepiece() if rule == "sentencepiece" else _bytewise(rule)
    tokenizer.add_special_tokens([*spec["named"].values(), *spec["special"]])
    tokenizer.add_tokens(spec["plain"])
    if bos := spec["named"].get("bos_token"):
        special = [(bos, tokenizer.token_to_id(bos))]
        tokenizer.post_processor = TemplateProcessing(single=f"{bos} $A", special_tokens=special)
    save_tiny_model(
        folder,
        family,
        vocab_size=tokenizer.get_vocab_size() + 7,  # padded, as Qwen's is
        eos_token_id=[tokenizer.token_to_id(token) for token in spec["stops"]],
        **config,
    )
    wrapped = PreTrainedTokenizerFast(tokenizer_object=tokenizer, **spec["named"])
    wrapped.chat_template = real_template(spec["template"])
    wrapped.save_pretrained(folder)
    return folder


def _bytewise(rule):
    """Its merges are learned across every boundary, so that a wrong rule gives other tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=360,
        initial_alphabet=ByteLevel.alphabet(),
        max_token_length=5,
        show_progress=False,
    )
    tokenizer.train_from_iterator([TEXT], trainer)
    tokenizer.pre_tokenizer, tokenizer.decoder = RULES[rule], decoders.ByteLevel()
    return tokenizer


def _sentencepiece():
    """As Llama 2's is converted."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = Metaspace()
    ascii_only = TEXT.encode("ascii", "ignore").decode().split()
    learner.train_from_iterator(ascii_only, trainers.BpeTrainer(vocab_size=90, show_progress=False))
    learned = json.loads(learner.to_str())["model"]
    tokens = ["<unk>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary, merges = {t: i for i, t in enumerate(tokens)}, [*map(tuple, learned["merges"])]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(spaces)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer
