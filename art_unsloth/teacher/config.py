"""The teacher's settings, and a check that the model they name is there."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Literal

from art_unsloth.config.training_schema import JudgeSettings
from art_unsloth.errors import InputError, Problem, collecting, suggest
from art_unsloth.extras import install_command
from art_unsloth.model_files import read_model_json
from art_unsloth.teacher.llama_server import find_program

_LEAST_WHOLE = {
    "call_every": 1,
    "vlm_cell_px": 1,
    "n_ctx": 0,
    "n_threads": -1,
    "n_gpu_layers": -1,
    "max_tokens": 1,
    "max_failures": 0,
}
_RANGES = {"alpha": (-1e9, 1e9), "temperature": (0, 2), "top_p": (1e-9, 1), "timeout": (1e-3, 1e9)}
_USED = {
    "gguf": ("model_path", "n_ctx", "n_threads", "n_gpu_layers"),
    "qwen2_5_vl": ("vlm_model_dir", "vlm_device"),
    "openai": ("model", "base_url", "api_key_env"),
}
_USED_BY_ALL = ("backend", "temperature", "top_p", "max_tokens", "timeout")
_GET_GGUF = (
    "hf download Qwen/Qwen2.5-3B-Instruct-GGUF qwen2.5-3b-instruct-q4_k_m.gguf --local-dir llms"
)
_GET_VLM = "hf download Qwen/Qwen2.5-VL-3B-Instruct --local-dir llms/Qwen2.5-VL-3B-Instruct"


@dataclass(frozen=True)
class LLMRewardConfig:
    """docs/gymnasium.md explains each field. A bad value raises ValueError."""

    enabled: bool = False
    backend: Literal["gguf", "qwen2_5_vl", "openai"] = "gguf"
    alpha: float = 0.2
    call_every: int = 4
    model_path: str | Path = "llms/qwen2.5-3b-instruct-q4_k_m.gguf"
    vlm_model_dir: str | Path = "llms/Qwen2.5-VL-3B-Instruct"
    vlm_cell_px: int = 20
    n_ctx: int = 2048
    n_threads: int = 8
    n_gpu_layers: int = 0
    temperature: float = 0.0
    top_p: float = 0.9
    max_tokens: int = 128
    model: str | None = None
    base_url: str | None = None
    api_key_env: str | None = None
    vlm_device: str = "auto"
    timeout: float = 120.0
    max_failures: int = 10
    info_keys: Sequence[str] | None = None
    goal: str | None = None
    action_names: Sequence[str] | None = None
    describe: Callable[[Any], str] | None = None

    def __post_init__(self) -> None:
        if self.backend not in _USED:
            raise ValueError(f"backend is {self.backend!r}. {suggest(str(self.backend), _USED)}")
        for name, least in _LEAST_WHOLE.items():
            value = getattr(self, name)
            if not isinstance(value, numbers.Integral) or value < least:
                raise ValueError(f"{name} is {value!r}. Give a whole number, {least} or more.")
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
                raise ValueError(f"{name} is {value!r}. Give a number from {low:g} to {high:g}.")


def model_fields(cfg: LLMRewardConfig) -> dict[str, Any]:
    """The fields that decide the answers. Wrappers that agree on them share one model."""
    vlm = Path(cfg.vlm_model_dir).expanduser()
    absolute = dataclasses.replace(
        cfg,
        model_path=str(Path(cfg.model_path).expanduser().absolute()),
        vlm_model_dir=str(vlm.absolute() if vlm.is_dir() else cfg.vlm_model_dir),
    )
    return {name: getattr(absolute, name) for name in (*_USED_BY_ALL, *_USED[cfg.backend])}


def require_model(cfg: LLMRewardConfig) -> None:
    """Report a missing model at once, although none is loaded until the first question."""
    if cfg.backend == "gguf":
        _require_gguf(Path(cfg.model_path))
    elif cfg.backend == "qwen2_5_vl":
        _require_vision_model(str(cfg.vlm_model_dir))
    elif not (cfg.model and cfg.base_url):
        fix = 'Give both, as in model="qwen2.5:3b", base_url="http://localhost:11434/v1".'
        raise InputError('The "openai" teacher needs model and base_url.', fix)


def judge_settings(cfg: LLMRewardConfig, model: str, base_url: str | None = None) -> JudgeSettings:
    """These are not validated, as a teacher's max_tokens may be lower than a judge's."""
    same = {k: getattr(cfg, k) for k in ("temperature", "max_tokens", "timeout", "api_key_env")}
    return JudgeSettings.model_construct(
        model=model, base_url=base_url, device=cfg.vlm_device, **same
    )


def _require_gguf(path: Path) -> None:
    problems: list[Problem] = []
    with collecting(problems):
        find_program("llama-server")
    if not path.is_file():
        fix = f"Name a GGUF file in model_path, or get the default one with `{_GET_GGUF}`."
        problems.append(Problem(f"There is no file {path}.", fix))
    if problems:
        raise InputError.of(problems)


def _require_vision_model(name: str) -> None:
    fix = f"Name a folder or a hub id in vlm_model_dir, or get the default model with `{_GET_VLM}`."
    # The default folder looks like a hub id, and must not fetch a stranger's model by that name.
    if not Path(name).is_dir() and (
        name.startswith(("llms/", ".", "/", "~")) or name.count("/") != 1
    ):
        raise InputError(f"There is no folder {name}.", fix)
    try:
        config = read_model_json(name, "config.json")
    except InputError as error:
        raise InputError(error.problems[0].cause, fix) from error
    if "vision_config" not in config:
        raise InputError(f"{name} is not a model that reads images.", fix)
    if not find_spec("torchvision"):
        raise InputError("A vision model needs torchvision.", f"Run `{install_command('vision')}`.")
