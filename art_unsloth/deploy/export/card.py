"""The model card. Names and prompts are set as code, so that none is read as markup."""

import json
import re
import shlex
from pathlib import Path

from huggingface_hub import ModelCardData

from art_unsloth.backends.vllm_server.server_process import lora_buffer_rank
from art_unsloth.config import Config
from art_unsloth.deploy.export.chat_files import generation_settings
from art_unsloth.deploy.export.destination import Destination
from art_unsloth.deploy.export.options import Options
from art_unsloth.deploy.export.results import Check
from art_unsloth.model_files import name_and_revision
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation.verdict import (
    Comparison,
    describe_conditions,
    describe_retention,
    figures,
    verdict,
)
from art_unsloth.types import Decoding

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
    decoding: Decoding,
) -> str:
    base, is_local = config.model.name, Path(config.model.name).is_dir()
    shown = Path(base).name if is_local else base  # a card may be published, and a path is private
    revision = name_and_revision(config.model.source)[1]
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
        *([f"The base model's commit is {_code(revision)}."] if revision else []),
        *_four_bit_note(config, options),
        "## Result",
        *_result(trained),
        "## Check of this export",
        str(check),
        *check.notes,
        "## Use",
        f"To get the behaviour that was measured, let it answer {decoding}, and with no "
        "repetition penalty.",
        _usage(options, destination, shown, config, decoding),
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


def public_result(trained: Trained) -> Comparison | None:
    """Without the constant answer's text, which comes from the user's data."""
    gain = trained.measured()
    if gain and "constant" in gain:
        del gain["constant"]["reply"]
    return gain


def _result(trained: Trained) -> list[str]:
    gain = public_result(trained)
    if not gain or not gain["n"]:
        return ["The run did not measure this adapter on held-out tasks."]
    before, after, change, span = figures(gain)
    lines = [
        f"On {gain['n']} held-out tasks, {_code(gain['metric'])} went from {before} to {after}: "
        f"a gain of {change}{f' (95% interval {span})' if span else ''}. "
        f"{verdict(gain)} This was measured in the trainer, before the export.",
        *describe_conditions(gain),
    ]
    summary = trained.summary()
    if summary["steps"] == trained.step and (summary.get("retention") or {}).get("worse"):
        lines.append(describe_retention(summary["retention"]))
    if trained.folder.start_adapter.exists():
        lines.append("The run began from an adapter or a warm start, which the export includes.")
    return lines


def _usage(
    options: Options, destination: Destination, base: str, config: Config, decoding: Decoding
) -> str:
    name = destination.path.name
    if options.format == "gguf":
        command = ["llama-server", "-m", name, "--temp", f"{decoding.temperature:g}"]
        if decoding.temperature:
            command += ["--top-p", f"{decoding.top_p:g}", "--top-k", str(decoding.top_k)]
        return _block(shlex.join(command), "sh")
    if options.format == "ollama":
        return _block("ollama create my-model -f Modelfile\nollama run my-model", "sh")
    if options.format == "adapter":
        library, loader = "peft", "AutoPeftModelForCausalLM"
        serving = [base, "--enable-lora", "--lora-modules", f"trained={name}"]
        serving += ["--max-lora-rank", str(lora_buffer_rank(config.lora.r))]
        revision = name_and_revision(config.model.source)[1]
        serving += ["--revision", revision] if revision else []
    else:
        library, loader, serving = "transformers", "AutoModelForCausalLM", [name]
    # vLLM takes no notice of do_sample, and an adapter runs with its base model's settings.
    sampling = {key: getattr(decoding, key) for key in ("temperature", "top_p", "top_k")}
    serving += ["--override-generation-config", json.dumps(sampling | {"repetition_penalty": 1.0})]
    settings = generation_settings(decoding) | {"repetition_penalty": 1.0}
    settings["max_new_tokens"] = decoding.max_completion_length
    loading = (
        f"from {library} import {loader}\n\nmodel = {loader}.from_pretrained({name!r})\n"
        f"model.generation_config.update({', '.join(f'{k}={v}' for k, v in settings.items())})"
    )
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
