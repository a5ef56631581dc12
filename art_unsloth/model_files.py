"""Finds a model's files in a folder or on the hub, without loading torch or any weights.

A `model` here is a folder, a hub id, or a hub id with a revision: `owner/name@commit`.
"""

import functools
import json
from contextlib import suppress
from os.path import isdir  # unlike Path.is_dir, it takes any text without raising
from pathlib import Path
from typing import Any

from art_unsloth.errors import InputError, UnreachableError, describe

# Without --force, the command does nothing while any token is stored, even one that has expired.
NEW_TOKEN = "Run `hf auth login --force`, or correct HF_TOKEN if that is set."
_AGAIN = "Download or save the model again."
_SMALL_FILES = (
    *("generation_config.json", "tokenizer.json", "tokenizer_config.json", "tokenizer.model"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    "chat_template.jinja",
)


def at_revision(name: str, revision: str | None) -> str:
    return f"{name}@{revision}" if revision and not _is_local(name) else name


def name_and_revision(model: str) -> tuple[str, str | None]:
    name, _, revision = (model, "", "") if _is_local(model) else model.partition("@")
    return name, revision or None


def pretrained(model: str) -> dict[str, Any]:
    """The arguments that name the model to Transformers' `from_pretrained`."""
    name, revision = name_and_revision(model)
    return {"pretrained_model_name_or_path": name, "revision": revision}


def hub_commit(model: str) -> str | None:
    """The commit that a hub model's revision points to, by the cache if offline. Else None."""
    from huggingface_hub import hf_hub_download

    if _is_local(model):
        return None
    name, revision = name_and_revision(model)
    with suppress(Exception):  # the next call meets the same failure, and explains it
        hf_hub_download(name, "config.json", revision=revision)
    config = find_model_file(model, "config.json")
    if revision and not config:
        cause = f"{name} has no model at the revision {revision!r}."
        raise InputError(cause, "Name one that its page on the hub lists.", "model.revision")
    return config.parent.name if config else None


def download_model(model: str) -> Path:
    """Download the whole model, and return its folder in the cache."""
    for file in ("config.json", *_SMALL_FILES):
        find_model_file(model, file)
    return weight_files(model)[0].parent


def weight_files(model: str) -> list[Path]:
    for single in ("model.safetensors", "pytorch_model.bin"):
        if file := find_model_file(model, single):
            return [file]
        if index := read_model_json(model, f"{single}.index.json").get("weight_map"):
            shards = {shard: find_model_file(model, shard) for shard in sorted({*index.values()})}
            if missing := [shard for shard, file in shards.items() if not file]:
                raise InputError(f"{model} lacks {missing[0]}.", _AGAIN, "model.name")
            return list(filter(None, shards.values()))
    raise InputError(f"{model} holds no weights.", _AGAIN, "model.name")


def find_model_file(model: str, file: str) -> Path | None:
    """The file's local path, after a download if needed. None if the model has no such file."""
    if isdir(model):  # noqa: PTH112
        return Path(model, file) if Path(model, file).is_file() else None
    if Path(model).is_absolute():
        raise InputError(f"There is no folder {model}.", "Correct the path.", "model.name")
    return _download(model, file)


def is_at_hand(model: str) -> bool:
    """Whether its config.json can be read with no network."""
    from huggingface_hub import try_to_load_from_cache

    is_folder = isdir(model)  # noqa: PTH112
    return is_folder or isinstance(try_to_load_from_cache(model, "config.json"), str)


def read_model_json(model: str, file: str) -> dict[str, Any]:
    """The result is empty if the model has no such file."""
    path = find_model_file(model, file)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        cause = f"{path} is not valid JSON: {error}."
        raise InputError(cause, _AGAIN, "model.name") from error


def is_token_refused(error: Exception) -> bool:
    """The hub client usually reports a bad token as a missing repository, even a public one."""
    response: Any = getattr(error, "response", None)
    return _status(error) == 401 and "authorization" in response.request.headers


def hub_reason(error: BaseException) -> str:
    """The first line of the error, plus the server's own message, which the client puts last."""
    line = describe(error).strip().splitlines()[0]
    said = " ".join((getattr(error, "server_message", None) or "").split())[:300]
    return line if said in line else f"{line} ({said})"


def _is_local(model: str) -> bool:
    return isdir(model) or Path(model).is_absolute()  # noqa: PTH112


def _download(model: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    model, revision = name_and_revision(model)
    in_cache = functools.partial(try_to_load_from_cache, model, revision=revision)
    try:
        # The cache answers at once and offline, and also remembers files that do not exist.
        cached = in_cache(file)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, file, revision=revision))
    except Exception as error:  # the client lets its HTTP library's own errors through
        # Mirrors omit the header that names the error, and the client then blames the connection.
        is_missing = 404 in (_status(error), _status(error.__cause__))
        if is_missing and not isinstance(error, errors.RepositoryNotFoundError):
            return None
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        # config.json would not prove a full download, because many tools fetch only that file.
        if is_offline and in_cache("tokenizer_config.json") is not None:
            return None  # the copy in the cache is all there is
        raise _explain(error, model) from error


def _explain(error: Exception, model: str) -> InputError:
    from huggingface_hub import errors

    if is_token_refused(error):
        cause = f"Cannot download {model}: the hub refuses your token, which may have expired."
        return UnreachableError(cause, NEW_TOKEN, "model.name")
    if isinstance(error, errors.GatedRepoError):
        return UnreachableError(
            f"{model} is gated, and you have no access yet.",
            f"Accept its licence at https://huggingface.co/{model}, then run `hf auth login`.",
            "model.name",
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return InputError(
            f"{model!r} is neither a folder nor a model that the hub shows you.",
            "Check the spelling. For a private model, run `hf auth login`.",
            "model.name",
        )
    return UnreachableError(
        f"Cannot download {model} from the hub: {hub_reason(error.__cause__ or error)}",
        "Check the connection and your access (`hf auth login`), or name a local folder.",
        "model.name",
    )


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
