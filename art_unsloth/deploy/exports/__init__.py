"""`export`: write a trained model for other programs. Importing this file loads no torch."""

import sys
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from art_unsloth.backends.choice import hush_libraries
from art_unsloth.children import Child, ChildError
from art_unsloth.deploy.exports.destination import Destination, reach_repository, upload
from art_unsloth.errors import InputError, RunError, suggest
from art_unsloth.runs.trained import Trained
from art_unsloth.teacher.llama_server import find_program
from art_unsloth.training.terminal import show_log_messages

FORMATS = ("adapter", "merged", "gguf", "ollama")
DTYPES = ("float16", "bfloat16", "float32")
BASE_WEIGHTS = ("trained", "original")
WRITTEN_DIRECTLY = ("F16", "BF16", "F32", "Q8_0")
QUANTIZATIONS = (  # the rest are those of llama-quantize that need no importance matrix
    *WRITTEN_DIRECTLY,
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "float16"), ("float16", "F16")),
    **dict.fromkeys(("bf16", "bfloat16"), ("bfloat16", "BF16")),
    **dict.fromkeys(("fp32", "f32", "float32"), ("float32", "F32")),
    **{f"q{bits}_k": (f"Q{bits}_K_M",) for bits in (3, 4, 5)},
}


@dataclass(frozen=True)
class ExportOptions:
    format: str
    precision: str  # a dtype, or for GGUF a quantization
    onto_original: bool  # merge into the 16-bit base weights, although training used 4 bits

    @property
    def is_gguf(self) -> bool:
        return self.format in ("gguf", "ollama")


@dataclass(frozen=True)
class ExportCheck:
    """`change` and `drift` are root mean square differences in next-token log-probabilities."""

    survived: float | None  # the share of the adapter's change; None if it cannot be measured
    change: float  # between the base model and the trained one
    drift: float  # between the trained model and the export
    conversations: int
    tokens: int
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        sample = f"{self.tokens} reply tokens of {self.conversations} conversation"
        sample += "s" * (self.conversations != 1)
        if self.survived is None:
            return (
                f"On {sample}, the adapter changes nothing measurable. The trained model and "
                "the export both behave like the base model."
            )
        rounding = f"by another {self.drift:.2g}" if self.drift else "no further"
        return (
            f"On {sample}, {self.survived:.1%} of the adapter's change survived the export. "
            f"Training changed the model's log-probabilities by about {self.change:.2g}, and "
            f"exporting changed them {rounding}."
        )


@dataclass(frozen=True)
class Exported:
    format: str
    path: Path
    card: Path
    check: ExportCheck
    url: str | None = None  # on the hub


def export(
    run: str | Path,
    format: str,
    out: str | Path,
    *,
    checkpoint: str | int | None = None,
    quantization: str | None = None,
    dtype: str | None = None,
    base_weights: str = "trained",
    push: str | None = None,
    public: bool = False,
    overwrite: bool = False,
) -> Exported:
    """Write a run's model as adapter, merged, gguf or ollama, and check that it behaves as trained.

    Raises InputError if the input is at fault, and RunError if the export fails its check or
    cannot be written. Either way `out` stays as it was. The upload starts once `out` is complete.
    """
    show_log_messages()
    format = _choose("--format", format, FORMATS)
    onto_original = _choose("--base-weights", base_weights, BASE_WEIGHTS) == "original"
    if format == "adapter" and (dtype or quantization or onto_original):
        fix = "Leave out --dtype, --quantization and --base-weights, or choose another --format."
        raise InputError("An adapter is exported as it was trained, with no base weights.", fix)
    if public and push is None:
        raise InputError("--public applies only to an upload.", "Add --push OWNER/NAME.")
    options = ExportOptions(format, _precision(format, quantization, dtype), onto_original)
    trained = Trained.find(run, checkpoint)
    inputs = [trained.adapter, Path(trained.config().model.name)]
    destination = Destination.claim(out, format, overwrite, keep=inputs)
    repository = None if push is None else reach_repository(push, public, format)
    with destination.staged() as (folder, scratch):
        # Unsloth patches Transformers for good, and the check needs Transformers as it is shipped.
        write = _write_in_child if "unsloth" in sys.modules else _write
        check = write(trained, options, destination, folder, scratch)
    url = upload(destination, repository, public) if repository else None
    return Exported(format, destination.path, destination.card, check, url)


def _write(*arguments: Any) -> ExportCheck:
    show_log_messages()
    hush_libraries()
    from art_unsloth.deploy.exports.writer import Exporter  # loads torch

    return Exporter(*arguments).run()


def _write_in_child(*arguments: Any) -> ExportCheck:
    try:
        with closing(Child()) as child:
            return child.call(_write, *arguments)
    except ChildError as error:
        fix = "Check the free memory and disk space, and any messages above."
        raise RunError(f"The export failed: {error}", fix) from error


def _precision(format: str, quantization: str | None, dtype: str | None) -> str:
    if format == "adapter":
        return "float32"
    if format == "merged" and quantization:
        fix = "Choose --format gguf, or set the precision with --dtype."
        raise InputError("--quantization is for the gguf and ollama formats.", fix)
    if quantization and dtype:
        raise InputError("--quantization and --dtype both set the precision.", "Give only one.")
    dtype = _choose("--dtype", dtype or "float16", DTYPES)
    if format == "merged":
        return dtype
    chosen = _choose("--quantization", quantization or dtype, QUANTIZATIONS)
    try:
        if chosen not in WRITTEN_DIRECTLY:
            find_program("llama-quantize")
    except InputError as error:
        cause = f"{chosen} is made by llama.cpp, and {error.problems[0].cause}"
        fix = f"{error.problems[0].fix} {', '.join(WRITTEN_DIRECTLY)} need no other program."
        raise InputError(cause, fix) from error
    return chosen


def _choose(flag: str, given: str, choices: Sequence[str]) -> str:
    for name in (given.lower(), given.upper(), *_ALIASES.get(given.lower(), ())):
        if name in choices:
            return name
    cased = given.upper() if choices[0].isupper() else given.lower()
    raise InputError(f"{flag} cannot be {given!r}.", suggest(cased, choices))
