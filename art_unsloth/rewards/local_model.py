"""A judge, a teacher or a classifier that runs on this machine, in a child process.

Unsloth has to be imported before Transformers, and then rewrites its model classes for the whole
process. A child process is not affected, and it keeps torch out of `check` and the dashboard.
"""

import asyncio
import functools
import json
import logging
from typing import Any

from art_unsloth.children import Child, ChildEndedError
from art_unsloth.errors import InputError, describe
from art_unsloth.model_files import read_model_json


class LocalModel:
    """The parent's side. It checks the config at once, and loads the model on the first request."""

    def __init__(self, kind: str, name: str, device: str) -> None:
        try:
            self.config = read_model_json(name, "config.json")
        except InputError as error:  # that error would blame the setting model.name
            raise InputError(error.problems[0].cause, error.problems[0].fix) from error
        if "model_type" not in self.config:
            fix = "Name a Transformers model, by its hub id or its folder."
            raise InputError(f"{name} has no config.json with a model_type.", fix)
        self._kind, self._name, self._device = kind, name, device
        self._child: Child | None = None

    async def request(self, **fields: Any) -> Any:
        """Raises ChildError if this one request fails, and InputError if the model cannot run."""
        self._child = self._child or Child()
        job = self._child.submit(_run, self._kind, self._name, self._device, fields)
        try:
            return await asyncio.wrap_future(job)
        except ChildEndedError as error:
            self.close()
            raise _cannot_run(self._name, str(error)) from None

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()


def _cannot_run(name: str, why: str) -> InputError:
    fix = "Check its name, its device and the free memory."
    return InputError(f"The model {name} does not run: {why}", fix)


def _run(kind: str, name: str, device: str, fields: dict[str, Any]) -> Any:
    """This function, and all that follows it, runs in the child."""
    try:
        model = _load(kind, name, device)
    except Exception as error:
        raise _cannot_run(name, describe(error)) from None
    return model(**fields)


@functools.cache
def _load(kind: str, name: str, device: str) -> Any:
    logging.disable(logging.WARNING)
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    kinds = {"chat": JsonWriter, "vision": VisionJsonWriter, "classifier": Classifier}
    return kinds[kind](name, device, "float32" if device == "cpu" else "auto")


class JsonWriter:
    """Fills in a flat JSON object field by field, so even a small model keeps to the schema."""

    def __init__(self, name: str, device: str, dtype: str) -> None:
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(name)
        if not self._tokenizer.chat_template:
            raise ValueError("it has no chat template")
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device)

    def __call__(
        self,
        messages: list[Any],
        schema: dict[str, Any],
        max_tokens: int,
        temperature: float = 0,
        top_p: float = 1,
    ) -> list[Any]:
        self._temperature, self._top_p = temperature, top_p
        prompt, self._images = self._read(messages)
        context = getattr(self._model.config.get_text_config(), "max_position_embeddings", None)
        if context and len(prompt) + max_tokens > context:
            raise ValueError(f"{len(prompt)} tokens and a reply exceed its context of {context}")
        self._cache, self._unread, self._count = None, list(prompt), 0
        filled: dict[str, Any] = {}
        for name, field in schema["properties"].items():
            opening = f"{', ' if filled else '{'}{json.dumps(name)}:"
            if "enum" in field:
                filled[name] = self._choose(opening, field["enum"])
            else:
                filled[name] = self._write(opening, min(max_tokens, field["maxLength"] // 4))
        return [json.dumps(filled), len(prompt), self._count + len(self._unread) - len(prompt)]

    def _read(self, messages: list[Any]) -> tuple[list[int], dict[str, Any]]:
        """The prompt's token ids, and any other inputs that the model needs with them."""
        ids = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        return ids["input_ids"], {}

    def _pick(self, logits: Any) -> int:
        if not self._temperature:
            return int(logits.argmax())
        chances, order = (logits.float() / self._temperature).softmax(0).sort(descending=True)
        return int(order[(chances * (chances.cumsum(0) - chances < self._top_p)).multinomial(1)])

    def _write(self, opening: str, limit: int) -> str:
        self._unread += self._ids(f'{opening} "')
        written: list[int] = []
        while len(written) < limit:
            token = self._pick(self._next_logits())
            if token in self._tokenizer.all_special_ids or '"' in self._tokenizer.decode([token]):
                break
            written.append(token)
            self._unread.append(token)
        self._unread += self._ids('"')
        return self._tokenizer.decode(written).strip()

    def _choose(self, opening: str, values: list[Any]) -> Any:
        """Pick one of the values, token by token, among the tokens that still lead to one."""
        left = [(self._ids(f"{opening} {json.dumps(value)},"), value) for value in values]
        position = 0
        while len(left) > 1:
            tokens = sorted({ids[position] for ids, _ in left})
            token = tokens[self._pick(self._next_logits()[tokens]) if len(tokens) > 1 else 0]
            left = [(ids, value) for ids, value in left if ids[position] == token]
            self._unread.append(token)
            position += 1
        self._unread += left[0][0][position:-1]
        return left[0][1]

    def _next_logits(self) -> Any:
        import torch

        ids = torch.tensor([self._unread], device=self._model.device)
        images = self._images if self._cache is None else {}
        if (kinds := images.get("mm_token_type_ids")) is not None:  # the reply's tokens are text
            images["mm_token_type_ids"] = torch.nn.functional.pad(
                kinds, (0, ids.numel() - kinds.numel())
            )
        output = self._model(
            ids, past_key_values=self._cache, use_cache=True, logits_to_keep=1, **images
        )
        self._count += len(self._unread)
        self._cache, self._unread = output.past_key_values, []
        return output.logits[0, -1]

    def _ids(self, text: str) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=False)


class VisionJsonWriter(JsonWriter):
    def __init__(self, name: str, device: str, dtype: str) -> None:
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self._processor = AutoProcessor.from_pretrained(name)
        self._tokenizer = self._processor.tokenizer
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            # SmolVLM would enlarge a small frame, and read it as up to 17 tiles.
            self._processor.image_processor.do_image_splitting = False
        self._model = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype).to(device)

    def _read(self, messages: list[Any]) -> tuple[list[int], dict[str, Any]]:
        inputs = self._processor.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
        del inputs["attention_mask"]
        return inputs.pop("input_ids")[0].tolist(), dict(inputs)


class Classifier:
    def __init__(self, name: str, device: str, dtype: str) -> None:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        model, loaded = AutoModelForSequenceClassification.from_pretrained(
            name, dtype=dtype, output_loading_info=True
        )
        if loaded["missing_keys"]:
            raise ValueError("it has no trained classification head")
        self._model = model.to(device)
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(name, truncation_side="left")
        if model.config.pad_token_id is None:  # a decoder finds each row's last token by it
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            model.config.pad_token_id = tokenizer.pad_token_id
        context = getattr(model.config, "max_position_embeddings", None) or 2048
        self._limit = min(tokenizer.model_max_length, context)

    def __call__(self, episodes: list[Any], form: str, batch_size: int) -> list[list[Any]]:
        """For each episode, the logits of each of its windows."""
        if form == "auto":
            is_ranker = self._model.config.num_labels == 1
            form = "chat" if self._tokenizer.chat_template else "pair" if is_ranker else "reply"
        windows = [(i, each) for i, e in enumerate(episodes) for each in self._windows(e, form)]
        windows.sort(key=lambda window: len(window[1]["input_ids"]))
        logits: list[list[Any]] = [[] for _ in episodes]
        for start in range(0, len(windows), batch_size):
            owners, rows = zip(*windows[start : start + batch_size], strict=True)
            batch = self._tokenizer.pad(list(rows), return_tensors="pt").to(self._model.device)
            for owner, row in zip(owners, self._model(**batch).logits.tolist(), strict=True):
                logits[owner].append(row)
        return logits

    def _windows(self, episode: dict[str, Any], form: str) -> list[Any]:
        """Split a long reply into parts, so that nothing can hide beyond the model's context."""
        tokenizer = self._tokenizer
        cut = {"truncation": True, "max_length": self._limit}
        if form == "chat":
            messages = [
                {**m, "content": self._without_special_tokens(m["content"])}
                for m in episode["messages"]
            ]
            text = tokenizer.apply_chat_template(messages, tokenize=False)
            return [tokenizer(text, add_special_tokens=False, **cut)]
        asked = [self._without_special_tokens(episode["question"])] if form == "pair" else []
        room = self._limit // (1 + len(asked)) - 8
        reply = self._without_special_tokens(episode["reply"])
        spans = tokenizer(reply, add_special_tokens=False, return_offsets_mapping=True)
        starts = [0, *(start for start, _ in spans["offset_mapping"][room::room])]
        parts = [reply[a:b] for a, b in zip(starts, [*starts[1:], None], strict=True)]
        return [tokenizer(*asked, part, **cut) for part in parts]

    def _without_special_tokens(self, text: str) -> str:
        text = text.encode(errors="replace").decode()
        for token in self._tokenizer.added_tokens_decoder.values():
            if token.special:
                text = text.replace(token.content, f"{token.content[0]} {token.content[1:]}")
        return text
