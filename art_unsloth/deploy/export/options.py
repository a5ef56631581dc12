"""What to write, as the user asked for it."""

from collections.abc import Sequence
from dataclasses import dataclass

from art_unsloth.errors import InputError, suggest
from art_unsloth.teacher.llama_server import find_program

FORMATS = ("adapter", "merged", "gguf", "ollama")
DTYPES = ("float16", "bfloat16", "float32")
BASE_WEIGHTS = ("trained", "original")
WRITTEN_DIRECTLY = ("F16", "BF16", "F32", "Q8_0")
# Those of llama-quantize that need no importance matrix.
QUANTIZATIONS = (
    *WRITTEN_DIRECTLY,
    *("Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S", "Q4_1", "Q4_0"),
    *("IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)
_SAME_PRECISION = dict(zip(DTYPES, WRITTEN_DIRECTLY, strict=False))
_ALIASES = {
    **dict.fromkeys(("fp16", "f16", "float16"), ("float16", "F16")),
    **dict.fromkeys(("bf16", "bfloat16"), ("bfloat16", "BF16")),
    **dict.fromkeys(("fp32", "f32", "float32"), ("float32", "F32")),
    **{f"q{bits}_k": (f"Q{bits}_K_M",) for bits in (3, 4, 5)},
}


@dataclass(frozen=True)
class Options:
    format: str
    precision: str  # a dtype, or for GGUF a quantization
    onto_original: bool  # the base's own 16-bit weights, although training held them in 4 bits

    @classmethod
    def read(
        cls, format: str, quantization: str | None, dtype: str | None, base_weights: str
    ) -> "Options":
        format = _choose("--format", format, FORMATS)
        onto_original = _choose("--base-weights", base_weights, BASE_WEIGHTS) == "original"
        if format == "adapter" and (dtype or quantization or onto_original):
            raise InputError(
                "An adapter is exported as it was trained, with no base weights.",
                "Leave out --dtype, --quantization and --base-weights, or choose another --format.",
            )
        if format == "adapter":
            return cls(format, "float32", onto_original)
        if format == "merged" and quantization:
            fix = "Choose --format gguf, or set the precision with --dtype."
            raise InputError("--quantization is for the gguf and ollama formats.", fix)
        if quantization and dtype:
            raise InputError("--quantization and --dtype both set the precision.", "Give one.")
        dtype = _choose("--dtype", dtype or "float16", DTYPES)
        if format == "merged":
            return cls(format, dtype, onto_original)
        chosen = _choose("--quantization", quantization or _SAME_PRECISION[dtype], QUANTIZATIONS)
        if chosen not in WRITTEN_DIRECTLY:
            _require_quantizer(chosen)
        return cls(format, chosen, onto_original)

    @property
    def is_gguf(self) -> bool:
        return self.format in ("gguf", "ollama")


def _choose(flag: str, given: str, choices: Sequence[str]) -> str:
    meant = (given.lower(), given.upper(), *_ALIASES.get(given.lower(), ()))
    if found := next((name for name in meant if name in choices), None):
        return found
    cased = given.upper() if choices[0].isupper() else given.lower()
    raise InputError(f"{flag} cannot be {given!r}.", suggest(cased, choices))


def _require_quantizer(quantization: str) -> None:
    try:
        find_program("llama-quantize")
    except InputError as error:
        cause = f"{quantization} is made by llama.cpp, and {error.problems[0].cause}"
        fix = f"{error.problems[0].fix} {', '.join(WRITTEN_DIRECTLY)} need no other program."
        raise InputError(cause, fix) from error
