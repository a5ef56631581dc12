"""The model card. Names and prompts are set as code, so that none is read as markup."""

import re
import shlex
from pathlib import Path

from huggingface_hub import ModelCardData

from art_unsloth.backends.vllm_server.launching import lora_buffer_rank
from art_unsloth.config import Config
from art_unsloth.deploy.export.destination import Destination
from art_unsloth.deploy.export.options import Options
from art_unsloth.deploy.export.results import Check
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation import verdict

# By format: the library that loads it, and what it holds.
_MERGED = "The adapter is merged into the weights, which are stored as {}"
_FORMATS = {
    "adapter": ("peft", "This is its LoRA adapter"),
    "merged": ("transformers", _MERGED),
    **dict.fromkeys(("gguf", "ollama"), ("gguf", f"{_MERGED} in GGUF")),
}


def model_card(
    trained: Trained,
    config: Config,
    options: Options,
    destination: Destination,
    check: Check,
    system_prompt: str | None,
) -> str:
    base, is_local = config.model.name, Path(config.model.name).is_dir()
    shown = Path(base).name if is_local else base  # a card may be published, and a path is private
    method = "supervised" if trained.folder.kind == "sft" else "GRPO"
    library, contents = _FORMATS[options.format]
    front = ModelCardData(
        base_model=None if is_local else base,
        library_name=library,
        pipeline_tag="text-generation",
        tags=["art-unsloth", "lora", "sft" if method == "supervised" else "grpo"],
    )
    paragraphs = [
        f"---\n{front.to_yaml()}\n---",
        f"# {_code(trained.name)}",
        f"{_code(shown)} after {trained.step} steps of {method} "
        f"training with art-unsloth, at LoRA rank {config.lora.r}. "
        f"{contents.format(options.precision)}. The base model's licence applies.",
        *_four_bit_note(config, options),
        "## Result",
        *_result(trained),
        "## Check of this export",
        str(check),
        *check.notes,
        "## Use",
        _usage(options, destination, shown, config.lora.r),
    ]
    if system_prompt:
        paragraphs += ["It was trained with this system prompt:", _block(system_prompt, "text")]
    return "\n\n".join(paragraphs) + "\n"


def _four_bit_note(config: Config, options: Options) -> list[str]:
    if not config.model.load_in_4bit:
        return []
    if options.format == "adapter":
        sequel = "and checked on them. On 16-bit weights it behaves a little differently."
    elif options.onto_original:
        sequel = "and is merged into the original ones, which training never saw."
    else:
        sequel = "and is merged into the values that those stand for."
    return [f"The adapter was trained on 4-bit (NF4) base weights, {sequel}"]


def _result(trained: Trained) -> list[str]:
    gain = trained.measured()
    if not gain or not gain["n"]:
        return ["The run did not measure this adapter on held-out tasks."]
    low, high = gain["interval"] or (None, None)
    interval = "" if low is None else f" (95% interval {low:+.3f} to {high:+.3f})"
    lines = [
        f"On {gain['n']} held-out tasks, {_code(gain['metric'])} went from {gain['before']:.3f} to "
        f"{gain['after']:.3f}: a gain of {gain['after'] - gain['before']:+.3f}{interval}. "
        f"{verdict(gain)} This was measured in the trainer, before the export."
    ]
    if trained.folder.start_adapter.exists():
        lines.append("The run began from an adapter or a warm start, which the export includes.")
    return lines


def _usage(options: Options, destination: Destination, base: str, rank: int) -> str:
    name = destination.path.name
    if options.format == "gguf":
        return _block(f"llama-server -m {shlex.quote(name)}", "sh")
    if options.format == "ollama":
        return _block("ollama create my-model -f Modelfile\nollama run my-model", "sh")
    if options.format == "adapter":
        library, loader = "peft", "AutoPeftModelForCausalLM"
        serving = [base, "--enable-lora", "--lora-modules", f"trained={name}"]
        serving += ["--max-lora-rank", str(lora_buffer_rank(rank))]
    else:
        library, loader, serving = "transformers", "AutoModelForCausalLM", [name]
    loading = f"from {library} import {loader}\n\nmodel = {loader}.from_pretrained({name!r})"
    return f"{_block(loading, 'python')}\n\n{_block(f'vllm serve {shlex.join(serving)}', 'sh')}"


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
