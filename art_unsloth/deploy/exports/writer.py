"""One export, from the run to a checked folder with a model card. Importing this loads torch."""

import json
import logging
import re
import shlex
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import torch
import transformers
from huggingface_hub import ModelCardData

from art_unsloth.backends.model_info import WEIGHTS_FILE, StartAdapter, seen_tasks
from art_unsloth.backends.vllm_server.server_process import lora_buffer_rank
from art_unsloth.deploy.as_measured import measured_decoding, own_conversations, system_prompt_of
from art_unsloth.deploy.exports import (
    ExportCheck,
    ExportOptions,
    gguf_file,
    tokenizer_files,
    weights,
)
from art_unsloth.deploy.exports.check import CheckBatch, judge
from art_unsloth.deploy.exports.destination import MODELFILE, RECORD, Destination
from art_unsloth.deploy.exports.modelfile import modelfile
from art_unsloth.errors import InputError
from art_unsloth.model_files import name_and_revision, read_model_json
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs import files
from art_unsloth.runs.trained import Trained
from art_unsloth.training.evaluation import verdict
from art_unsloth.training.seen import write_seen

logger = logging.getLogger(__name__)

_LIBRARIES = {"adapter": "peft", "merged": "transformers", "gguf": "gguf", "ollama": "gguf"}


class Exporter:
    """The constructor finds everything that is wrong with the input, before a weight is written."""

    def __init__(
        self,
        trained: Trained,
        options: ExportOptions,
        out: Destination,
        folder: Path,
        scratch: Path,
    ) -> None:
        transformers.logging.set_verbosity_error()
        self.trained, self.options, self.out = trained, options, out
        self.config, self.folder, self.scratch = trained.config(), folder, scratch
        self.source = self.config.model.source
        self.chat = ChatFormat.of(self.config.model)
        self.decoding = measured_decoding(trained, self.config, self.chat)
        self.system_prompt = system_prompt_of(trained, self.config)
        self.batch = CheckBatch(own_conversations(trained, self.config), self.chat)
        self.gain = trained.measured()
        if self.gain and "constant" in self.gain:
            del self.gain["constant"]["reply"]  # it is the user's data, and exports get published
        self.adapter = self._copy_adapter()
        original = weights.open_model(self.source)
        self.vocabulary = None
        if options.is_gguf:
            gguf_file.require_supported(original.config)
            self.vocabulary = tokenizer_files.Vocabulary(self.source, self.chat)
        self.base = self._as_trained(original)
        self.onto = original if options.onto_original else self.base
        self.merged = weights.merged(self.onto, self.adapter)

    def run(self) -> ExportCheck:
        trained, options, folder = self.trained, self.options, self.folder
        logger.info("Writing %s as %s, in %s.", trained.name, options.format, options.precision)
        self._write()
        logger.info("Reloading it, to compare it with the base model and the trained one.")
        check = self._check()
        card = folder / self.out.card.name
        card.write_text(model_card(self, check), "utf-8", errors="replace")
        if not self.out.is_file:
            record = {"run": trained.name, "step": trained.step, **asdict(options)}
            record |= {
                "eval": self.gain,
                "decoding": self.decoding.as_dict(),
                "check": asdict(check),
            }
            files.write_json(folder / RECORD, record)
        for file in folder.glob("*.safetensors"):  # the library lets only their owner read them
            shutil.copymode(card, file)
        return check

    def _copy_adapter(self) -> StartAdapter:
        """A run that is still training could replace or delete the original during the export."""
        try:
            StartAdapter.load(str(self.trained.adapter), self.config.lora)
        except InputError as error:
            fix = "Restore it, or export another --checkpoint."
            raise InputError(error.problems[0].cause, fix) from error
        (copy := self.scratch / "lora").mkdir()
        for name in (WEIGHTS_FILE, "adapter_config.json"):
            shutil.copyfile(self.trained.adapter / name, copy / name)
        return StartAdapter.load(str(copy), self.config.lora)

    def _as_trained(self, original: weights.LazyModel) -> weights.LazyModel:
        is_stored_in_4bit = getattr(original.config, "quantization_config", None)
        if is_stored_in_4bit and self.options.onto_original:
            cause = f"{self.source} is stored in 4 bits, so it has no other weights to merge into."
            raise InputError(cause, "Leave --base-weights out.")
        if is_stored_in_4bit or not self.config.model.load_in_4bit:
            return original
        dtype = self.trained.folder.info().get("dtype", "bfloat16").removeprefix("torch.")
        return weights.rounded_to_4bit(original, getattr(torch, dtype), self.scratch)

    def _write(self) -> None:
        folder = self.folder
        if self.vocabulary and self.options.format == "ollama":
            text = modelfile(self.out.gguf_name, self.vocabulary, self.system_prompt, self.decoding)
            (folder / MODELFILE).write_text(text, "utf-8")
        if self.options.format == "adapter":
            shutil.copyfile(self.adapter.weights, folder / WEIGHTS_FILE)
            if seen := seen_tasks(self.trained.adapter):
                write_seen(folder, seen)
            settings = read_model_json(str(self.adapter.weights.parent), "adapter_config.json")
            settings["base_model_name_or_path"], settings["revision"] = name_and_revision(
                self.source
            )
            files.write_json(folder / "adapter_config.json", settings | {"inference_mode": True})
        else:
            self._store(self.merged, folder)
        if not self.vocabulary:
            tokenizer_files.write_chat_files(self.chat, self.source, self.decoding, folder)

    def _store(self, model: weights.LazyModel, folder: Path) -> None:
        name, precision = self.trained.name, self.options.precision
        if self.vocabulary:
            file = folder / self.out.gguf_name
            gguf_file.write_gguf(model, self.vocabulary, name, self.decoding, precision, file)
        else:
            weights.write_safetensors(model, self.source, precision, folder)

    def _check(self) -> ExportCheck:
        batch, notes = self.batch, []
        if not batch.is_from_the_run:
            notes.append("The run keeps no conversations, so general ones stood in for them.")
        if self.vocabulary:
            notes += self.vocabulary.notes(self.folder / self.out.gguf_name, batch.token_ids)
        else:
            tokenizer_files.check_chat_files(self.chat, self.folder)
        base = batch.logprobs(self.base)
        trained = batch.logprobs(self.base, self.adapter.weights.parent)
        if self.options.format == "adapter":
            exported, exported_base = batch.logprobs(self.base, self.folder), lambda: base
        else:
            exported, exported_base = self._reloaded(self.folder), self._exported_base
        check = judge(base, trained, exported, exported_base, self.options, len(batch.token_ids))
        return replace(check, notes=(*check.notes, *notes))

    def _reloaded(self, folder: Path) -> torch.Tensor:
        if self.vocabulary:
            return self.batch.logprobs(gguf_file.open_gguf(folder / self.out.gguf_name))
        return self.batch.logprobs(weights.open_model(str(folder)))

    def _exported_base(self) -> torch.Tensor:
        logger.info("The adapter's change is small, so the base model is exported for comparison.")
        (folder := self.scratch / "base").mkdir()
        self._store(self.onto, folder)
        return self._reloaded(folder)


def model_card(export: Exporter, check: ExportCheck) -> str:
    """Names and prompts are set as code, so that none of them is read as markup."""
    trained, options, config = export.trained, export.options, export.config
    base, revision = name_and_revision(export.source)
    is_local, is_sft = Path(base).is_dir(), trained.folder.kind == "sft"
    shown = (
        Path(base).name if is_local else base
    )  # the card may be published, and paths are private
    header = ModelCardData(
        base_model=None if is_local else base,
        library_name=_LIBRARIES[options.format],
        pipeline_tag="text-generation",
        tags=["art-unsloth", "lora", "sft" if is_sft else "grpo"],
    )
    stored = options.precision + " in GGUF" * options.is_gguf
    contents = f"The adapter is merged into the weights, which are stored as {stored}"
    after_4bit = "and is merged into the values that those stand for."
    if options.format == "adapter":
        contents = "This is its LoRA adapter"
        after_4bit = "and checked on them. On 16-bit weights it behaves a little differently."
    elif options.onto_original:
        after_4bit = "and is merged into the original ones, which training never saw."
    paragraphs = [
        f"---\n{header.to_yaml()}\n---",
        f"# {_code(trained.name)}",
        f"{_code(shown)} after {trained.step} steps of {'supervised' if is_sft else 'GRPO'} "
        f"training with art-unsloth, at LoRA rank {config.lora.r}. {contents}. "
        "The base model's licence applies.",
    ]
    if revision:
        paragraphs.append(f"The base model's commit is {_code(revision)}.")
    if config.model.load_in_4bit:
        paragraphs.append(f"The adapter was trained on 4-bit (NF4) base weights, {after_4bit}")
    paragraphs += ["## Result", *_result(trained, export.gain)]
    paragraphs += ["## Check of this export", str(check), *check.notes]
    paragraphs += [
        "## Use",
        f"To get the behaviour that was measured, let it answer {export.decoding}, and with no "
        "repetition penalty.",
        _usage(export, shown, revision),
    ]
    if budget := config.model.thinking_budget:
        paragraphs.append(
            f"Its thinking was closed after {budget} tokens. No file can hold that limit, so set "
            "it in the program that runs the model."
        )
    if prompt := export.system_prompt:
        paragraphs += ["It was trained with this system prompt:", _block(prompt, "text")]
    return "\n\n".join(paragraphs) + "\n"


def _result(trained: Trained, gain: verdict.Comparison | None) -> list[str]:
    if not gain or not gain["n"]:
        return ["The run did not measure this adapter on held-out tasks."]
    before, after, change, span = verdict.figures(gain)
    lines = [
        f"On {gain['n']} held-out tasks, {_code(gain['metric'])} went from {before} to {after}: "
        f"a gain of {change}{f' (95% interval {span})' if span else ''}. "
        f"{verdict.verdict(gain)} This was measured in the trainer, before the export.",
        *verdict.describe_conditions(gain),
    ]
    summary = trained.summary()
    if gain == summary["eval"] and (summary.get("retention") or {}).get("worse"):
        lines.append(verdict.describe_retention(summary["retention"]))
    if trained.folder.start_adapter.exists():
        lines.append("The run began from an adapter or a warm start, which the export includes.")
    return lines


def _usage(export: Exporter, base: str, revision: str | None) -> str:
    format, decoding, name = export.options.format, export.decoding, export.out.path.name
    if format == "gguf":
        command = ["llama-server", "-m", name, "--temp", f"{decoding.temperature:g}"]
        if decoding.temperature:
            command += ["--top-p", f"{decoding.top_p:g}", "--top-k", str(decoding.top_k)]
        return _block(shlex.join(command), "sh")
    if format == "ollama":
        return _block("ollama create my-model -f Modelfile\nollama run my-model", "sh")
    loader, serving = "AutoModelForCausalLM", [name]
    if format == "adapter":
        loader = "AutoPeftModelForCausalLM"
        serving = [base, "--enable-lora", "--lora-modules", f"trained={name}"]
        serving += ["--max-lora-rank", str(lora_buffer_rank(export.config.lora.r))]
        serving += ["--revision", revision] if revision else []
        if export.chat.template.has_switch:  # the base model's template has its own default
            serving += ["--chat-template", f"{name}/chat_template.jinja"]
    # The settings are repeated here, as vLLM ignores do_sample and PEFT takes the base model's.
    sampling = decoding.settings | {"repetition_penalty": 1.0}
    serving += ["--override-generation-config", json.dumps(sampling)]
    settings = tokenizer_files.generation_settings(decoding)
    settings["max_new_tokens"] = decoding.max_completion_length
    python = (
        f"from {_LIBRARIES[format]} import {loader}\n\nmodel = {loader}.from_pretrained({name!r})\n"
        f"model.generation_config.update({', '.join(f'{k}={v}' for k, v in settings.items())})"
    )
    return f"{_block(python, 'python')}\n\n{_block(f'vllm serve {shlex.join(serving)}', 'sh')}"


def _code(text: str) -> str:
    text = " ".join(text.split())
    fence, gap = _fence(text, 1), " " * ("`" in text)
    return f"{fence}{gap}{text}{gap}{fence}"


def _block(text: str, language: str) -> str:
    fence = _fence(text, 3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
