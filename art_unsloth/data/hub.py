"""Reads the rows of a data set on the Hugging Face hub, or of a folder laid out like one."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import DataSettings
from art_unsloth.data.rows import Row, json_value
from art_unsloth.errors import InputError, UnreachableError, suggest
from art_unsloth.model_files import NEW_TOKEN, hub_reason, is_token_refused


def hub_rows(name: str, settings: DataSettings, split: str, split_key: str) -> Iterator[Row]:
    """`split_key` is the setting to blame for a missing split. Class numbers get their names."""
    try:
        rows = _load(name, settings.subset, split)
        classes = getattr(rows.features.get("label"), "names", None)
        for number, values in enumerate(rows, 1):
            if classes and "label_text" not in values and not settings.as_written:
                values["label_text"] = dict(enumerate(classes)).get(values["label"])
            yield Row(json_value(values), f"{name}, split {split}, row {number}")
    except Exception as error:  # the library has no common base for its failures
        raise _explain(error, name, settings.subset, split, split_key) from error


def _load(name: str, subset: str | None, split: str) -> Any:
    import datasets

    # In a folder from save_to_disk, load_dataset would take the library's own notes for rows.
    if Path(name, "state.json").is_file():
        return datasets.load_from_disk(name)
    if not Path(name, "dataset_dict.json").is_file():
        return datasets.load_dataset(name, subset, split=split)
    splits = datasets.load_from_disk(name)
    if split not in splits:
        raise ValueError(f"Unknown split. Should be one of {list(splits)}.")  # as the library says
    return splits[split]


def _explain(
    error: Exception, name: str, subset: str | None, split: str, split_key: str
) -> InputError:
    """`datasets` raises plain ValueErrors for most of these, so this goes by the wording."""
    said = str(error)
    if "Unknown split" in said or "Bad split" in said:
        return InputError(f"{name} has no split {split!r}.", _choose(split, said), split_key)
    if "Config name is missing" in said or "configurations in the cache" in said:
        return InputError(f"{name} has several subsets.", _choose("", said), "data.subset")
    if subset and ("BuilderConfig" in said or "Available configs in the cache" in said):
        return InputError(f"{name} has no subset {subset!r}.", _choose(subset, said), "data.subset")
    reason = hub_reason(error.__cause__ or error)  # only the cause says how a file is broken
    if "scripts are no longer supported" in said:
        fix = "Name a copy of it that holds Parquet or JSON files, or one downloaded file."
        return InputError(f"{name} is made by a script, and `datasets` no longer runs those.", fix)
    if Path(name).is_dir():
        fix = "Name one task file, or a folder with files such as train.jsonl and test.jsonl."
        return InputError(f"The folder {name} cannot be read as a data set ({reason}).", fix)
    cause = f"{name} is not a file here, nor a data set that the hub gives ({reason})."
    fix = f"Check the spelling. A private data set needs a token that works. {NEW_TOKEN}"
    if is_token_refused(error):
        cause, fix = f"The hub refuses your token for {name}.", NEW_TOKEN
    elif "is a gated dataset" in said:
        cause = f"The data set {name} is gated."
        fix = f"Ask for access at https://huggingface.co/datasets/{name}, and log in. {NEW_TOKEN}"
    elif isinstance(error, ConnectionError | TimeoutError) or "LocalEntryNotFoundError" in said:
        cause = f"{name} is not a file here, and the hub cannot be reached ({reason})."
        fix = "Check the name, the network and HF_HUB_OFFLINE, or name a downloaded file."
    return UnreachableError(cause, fix)


def _choose(wrong: str, said: str) -> str:
    """The library's message lists the choices in brackets, or up to the end of a line."""
    found = re.search(r"\[(.*)\]|configurations in the cache: (.*)", said)
    listed = found.group(found.lastindex or 0) if found else ""
    choices = [choice.strip(" '\"") for choice in listed.split(",") if choice]
    return suggest(wrong, choices) if choices else "Take a name from the data set's page."
