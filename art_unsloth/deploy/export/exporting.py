"""One export, from the run to a checked folder. This imports torch."""

import logging
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import torch
import transformers

from art_unsloth.backends.model_info import WEIGHTS_FILE, StartAdapter, seen_tasks
from art_unsloth.deploy.as_measured import measured_decoding, system_prompt_of
from art_unsloth.deploy.export import chat_files, four_bit, gguf_layout, merging
from art_unsloth.deploy.export.behaviour import judge
from art_unsloth.deploy.export.card import model_card, public_result
from art_unsloth.deploy.export.destination import MODELFILE, RECORD, Destination
from art_unsloth.deploy.export.gguf_file import open_gguf, write_gguf
from art_unsloth.deploy.export.gguf_tokens import token_notes
from art_unsloth.deploy.export.gguf_vocabulary import Vocabulary
from art_unsloth.deploy.export.model import Model
from art_unsloth.deploy.export.modelfile import modelfile
from art_unsloth.deploy.export.options import Options
from art_unsloth.deploy.export.results import Check
from art_unsloth.deploy.export.samples import find_samples
from art_unsloth.deploy.export.stored import is_stored_in_4bit, open_model
from art_unsloth.deploy.export.streaming import logprobs
from art_unsloth.errors import InputError
from art_unsloth.model_files import name_and_revision, read_model_json
from art_unsloth.rollout.chat import ChatFormat
from art_unsloth.runs import files
from art_unsloth.runs.trained import Trained
from art_unsloth.training.run import write_seen

logger = logging.getLogger(__name__)

_NOT_THE_RUNS = "The run keeps no conversations, so general ones stood in for them."


def write_checked(
    trained: Trained, options: Options, destination: Destination, folder: Path, scratch: Path
) -> Check:
    transformers.logging.set_verbosity_error()
    job = _Export(trained, options, destination, scratch)
    logger.info("Writing %s as %s, in %s.", trained.name, options.format, options.precision)
    job.write(folder)
    logger.info("Reloading it, to compare it with the base model and the trained one.")
    check = job.check(folder)
    job.describe(folder, check)
    return check


class _Export:
    """Making one finds all that is wrong with the input, before any weight is written."""

    def __init__(
        self, trained: Trained, options: Options, destination: Destination, scratch: Path
    ) -> None:
        self.trained, self.options, self.destination = trained, options, destination
        self.config, self.scratch = trained.config(), scratch
        self.source = self.config.model.source
        self.chat = ChatFormat.load(self.source)
        self.decoding = measured_decoding(trained, self.config, self.chat)
        self.system_prompt = system_prompt_of(trained, self.config)
        self.samples = find_samples(trained, self.config, self.chat)
        self.adapter = self._copy_adapter()
        original = open_model(self.source)
        self.vocabulary = self.modelfile = None
        if options.is_gguf:
            gguf_layout.require_supported(original.config)
            self.vocabulary = Vocabulary.load(self.source, self.chat)
        if self.vocabulary and options.format == "ollama":
            name = destination.gguf.name
            self.modelfile = modelfile(name, self.vocabulary, self.system_prompt, self.decoding)
        self.base = self._as_trained(original)
        self.onto = original if options.onto_original else self.base
        self.merged = merging.merged(self.onto, self.adapter)

    def write(self, folder: Path) -> None:
        if self.options.format == "adapter":
            shutil.copyfile(self.adapter.weights, folder / WEIGHTS_FILE)
            if seen := seen_tasks(self.trained.adapter):
                write_seen(folder, seen)
            settings = read_model_json(str(self.adapter.weights.parent), "adapter_config.json")
            name, revision = name_and_revision(self.source)
            settings |= {"base_model_name_or_path": name, "revision": revision}
            settings["inference_mode"] = True
            files.write_json(folder / "adapter_config.json", settings)
        else:
            self._store(self.merged, folder)
        if not self.options.is_gguf:
            chat_files.write_chat_files(self.chat, self.source, self.decoding, folder)
        if self.modelfile:
            (folder / MODELFILE).write_text(self.modelfile, "utf-8")

    def check(self, folder: Path) -> Check:
        samples = self.samples
        notes = [] if samples.are_the_runs else [_NOT_THE_RUNS]
        if self.vocabulary:
            file = folder / self.destination.gguf.name
            notes += token_notes(file, self.vocabulary.tokenizer, samples)
        else:
            chat_files.check_chat_files(self.chat, folder)
        base = logprobs(self.base, samples)
        trained = logprobs(self.base, samples, self.adapter.weights.parent)
        if self.options.format == "adapter":
            exported, exported_base = logprobs(self.base, samples, folder), lambda: base
        else:
            exported, exported_base = self._reloaded(folder), self._exported_base
        check = judge(base, trained, exported, exported_base, self.options, len(samples.scored))
        return replace(check, notes=(*check.notes, *notes))

    def describe(self, folder: Path, check: Check) -> None:
        trained, destination = self.trained, self.destination
        prompt, decoding = self.system_prompt, self.decoding
        card = folder / destination.card.name
        text = model_card(trained, self.config, self.options, destination, check, prompt, decoding)
        card.write_text(text, "utf-8", errors="replace")
        if not destination.is_file:
            record = {"run": trained.name, "step": trained.step, **asdict(self.options)}
            record |= {"eval": public_result(trained), "decoding": asdict(decoding)}
            record["check"] = asdict(check)
            files.write_json(folder / RECORD, record)
        for file in folder.glob("*.safetensors"):  # the library leaves them to their owner alone
            shutil.copymode(card, file)

    def _copy_adapter(self) -> StartAdapter:
        """A run that is still training replaces its best adapter, and deletes old checkpoints."""
        try:
            StartAdapter.load(str(self.trained.adapter), self.config.lora)
        except InputError as error:
            fix = "Restore it, or export another --checkpoint."
            raise InputError(error.problems[0].cause, fix) from error
        (copy := self.scratch / "lora").mkdir()
        for name in (WEIGHTS_FILE, "adapter_config.json"):
            shutil.copyfile(self.trained.adapter / name, copy / name)
        return StartAdapter.load(str(copy), self.config.lora)

    def _as_trained(self, original: Model) -> Model:
        if is_stored_in_4bit(original) and self.options.onto_original:
            cause = f"{self.source} is stored in 4 bits, so it has no other weights to merge into."
            raise InputError(cause, "Leave --base-weights out.")
        if is_stored_in_4bit(original) or not self.config.model.load_in_4bit:
            return original
        dtype = self.trained.folder.info().get("dtype", "bfloat16").removeprefix("torch.")
        return four_bit.as_trained(original, getattr(torch, dtype), self.scratch)

    def _store(self, model: Model, folder: Path) -> None:
        precision = self.options.precision
        if self.vocabulary:
            file = folder / self.destination.gguf.name
            write_gguf(model, self.vocabulary, self.trained.name, self.decoding, precision, file)
        else:
            merging.write_safetensors(model, self.source, precision, folder)

    def _reloaded(self, folder: Path) -> torch.Tensor:
        file = folder / self.destination.gguf.name
        model = open_gguf(file) if self.options.is_gguf else open_model(str(folder))
        return logprobs(model, self.samples)

    def _exported_base(self) -> torch.Tensor:
        logger.info("The adapter's change is small, so the base model is exported for comparison.")
        (folder := self.scratch / "base").mkdir()
        self._store(self.onto, folder)
        return self._reloaded(folder)
