"""Rows from a data set on the Hugging Face hub, or from a folder laid out like one."""

from collections.abc import Iterator
from pathlib import Path

from art_unsloth.data.cell_text import json_value
from art_unsloth.data.rows import Row
from art_unsloth.errors import InputError, UnreachableError, describe, suggest


def hub_rows(name: str, subset: str | None, split: str, split_key: str) -> Iterator[Row]:
    """`split_key` is the setting that a message about the split names."""
    import datasets

    try:
        for number, values in enumerate(datasets.load_dataset(name, subset, split=split), 1):
            yield Row(json_value(values), f"{name}, split {split}, row {number}")
    except Exception as error:  # the library has no common base for its failures
        raise _explain(error, name, subset, split, split_key) from error


def _explain(
    error: Exception, name: str, subset: str | None, split: str, split_key: str
) -> InputError:
    """`datasets` raises plain ValueErrors for most of these, so this goes by the wording."""
    said = str(error)
    if "Unknown split" in said or "Bad split" in said:
        return InputError(f"{name} has no split {split!r}.", _choose(split, said), split_key)
    if "Config name is missing" in said:
        return InputError(f"{name} has several subsets.", _choose("", said), "data.subset")
    if subset and ("BuilderConfig" in said or "Available configs in the cache" in said):
        return InputError(f"{name} has no subset {subset!r}.", _choose(subset, said), "data.subset")
    if Path(name).is_dir():
        return InputError(
            f"The folder {name} cannot be read as a data set ({_first_line(error)}).",
            "Name one task file, or a folder with files such as train.jsonl and test.jsonl.",
        )
    if "gated" in said.lower():
        return UnreachableError(
            f"The data set {name} is gated.",
            f"Ask for access at https://huggingface.co/datasets/{name}, then run `hf auth login`.",
        )
    if isinstance(error, ConnectionError | TimeoutError):
        return UnreachableError(
            f"{name} is not a file here, and the hub cannot be reached ({_first_line(error)}).",
            "Check the name, the network and HF_HUB_OFFLINE, or name a downloaded file.",
        )
    return UnreachableError(
        f"{name} is not a file here, nor a data set that the hub gives ({_first_line(error)}).",
        "Check the spelling. For a private data set, run `hf auth login`.",
    )


def _choose(wrong: str, said: str) -> str:
    """The library's message lists the choices in brackets."""
    listed = said.partition("[")[2].partition("]")[0]
    choices = [choice.strip(" '\"") for choice in listed.split(",") if choice]
    return suggest(wrong, choices) if choices else "Take a name from the data set's page."


def _first_line(error: Exception) -> str:
    return describe(error).splitlines()[0]
