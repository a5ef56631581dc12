"""Asking llama.cpp, where it is installed, how it reads a GGUF file's prompts."""

import json
import shutil
import subprocess
from pathlib import Path

from tokenizers import Tokenizer

from art_unsloth.deploy.export.samples import Samples


def tokens_in_llama_cpp(program: str, file: Path, text: str) -> list[int] | None:
    """None if it cannot load the file."""
    options = ("--ids", "--no-bos", "--no-escape", "--log-disable", "--stdin")
    done = subprocess.run([program, "-m", file, *options], input=text.encode(), capture_output=True)
    return None if done.returncode else json.loads(done.stdout.splitlines()[-1])


def token_notes(file: Path, tokenizer: Tokenizer, samples: Samples) -> tuple[str, ...]:
    """No failure, as the fault may lie with that release of llama.cpp and not with the file."""
    if not (program := shutil.which("llama-tokenize")):
        return ()
    ids = [id_ for each in samples.token_ids for id_ in each]
    text = tokenizer.decode(ids, skip_special_tokens=False)
    theirs = tokens_in_llama_cpp(program, file, text)
    if theirs is None:
        return ("The llama.cpp that is installed here cannot load this file. It may be too old.",)
    if theirs != tokenizer.encode(text, add_special_tokens=False).ids:
        return ("llama.cpp splits the run's prompts into other tokens than training did.",)
    return ()
