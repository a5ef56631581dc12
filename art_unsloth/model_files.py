"""A model's small files, from a folder or the hub, without loading torch or any weights."""

import json
from pathlib import Path
from typing import Any

from art_unsloth.errors import InputError, UnreachableError, describe


def find_model_file(model: str, file: str) -> Path | None:
    """None if the model has no such file."""
    if Path(model).is_dir():
        return Path(model, file) if Path(model, file).is_file() else None
    if Path(model).is_absolute():
        raise InputError(f"There is no folder {model}.", "Correct the path.", "model.name")
    return _download(model, file)


def is_at_hand(model: str) -> bool:
    """Whether its config.json can be read with no network."""
    from huggingface_hub import try_to_load_from_cache

    return Path(model).is_dir() or isinstance(try_to_load_from_cache(model, "config.json"), str)


def read_model_json(model: str, file: str) -> dict[str, Any]:
    """Empty if the model has no such file."""
    path = find_model_file(model, file)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        cause = f"{path} is not valid JSON: {error}."
        raise InputError(cause, "Download or save the model again.", "model.name") from error


def _download(model: str, file: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # The cache answers at once and offline, and also remembers files that do not exist.
        cached = try_to_load_from_cache(model, file)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, file))
    except errors.GatedRepoError as error:
        raise UnreachableError(
            f"{model} is gated, and you have no access yet.",
            f"Accept its licence at https://huggingface.co/{model}, then run `hf auth login`.",
            "model.name",
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{model!r} is neither a folder nor a model that the hub shows you.",
            "Check the spelling. For a private model, run `hf auth login`.",
            "model.name",
        ) from error
    except Exception as error:  # the client lets its HTTP library's own errors through
        if getattr(getattr(error, "response", None), "status_code", None) == 404:
            return None  # by its status: mirrors leave out the header that names the error
        is_offline = isinstance(error, errors.LocalEntryNotFoundError)
        if is_offline and isinstance(try_to_load_from_cache(model, "config.json"), str):
            return None  # the copy in the cache is all there is
        reason = describe(error.__cause__ or error).strip().splitlines()[0]
        raise UnreachableError(
            f"Cannot download {model} from the hub: {reason}",
            "Check the connection and your access (`hf auth login`), or name a local folder.",
            "model.name",
        ) from error
