"""The model behind each backend. A missing one is reported at once, and none loads until asked."""

import dataclasses
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from art_unsloth.config.schema import JudgeSettings
from art_unsloth.errors import InputError
from art_unsloth.extras import install_command
from art_unsloth.model_files import read_model_json
from art_unsloth.rewards.judges.endpoint import Endpoint
from art_unsloth.rewards.judges.replies import Chat
from art_unsloth.teacher.config import LLMRewardConfig
from art_unsloth.teacher.llama_server import find_program
from art_unsloth.teacher.sharing import SharedChat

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


def model_fields(cfg: LLMRewardConfig) -> dict[str, Any]:
    """What decides the answers. Wrappers that agree on it share one model."""
    vlm = Path(cfg.vlm_model_dir).expanduser()
    absolute = dataclasses.replace(
        cfg,
        model_path=str(Path(cfg.model_path).expanduser().absolute()),
        vlm_model_dir=str(vlm.absolute() if vlm.is_dir() else cfg.vlm_model_dir),
    )
    return {name: getattr(absolute, name) for name in (*_USED_BY_ALL, *_USED[cfg.backend])}


def open_model(fields: dict[str, Any]) -> Chat:
    cfg = LLMRewardConfig(**fields)
    if cfg.backend == "openai":
        if not (cfg.model and cfg.base_url):
            fix = 'Give both, as in model="qwen2.5:3b", base_url="http://localhost:11434/v1".'
            raise InputError('The "openai" teacher needs model and base_url.', fix)
        try:
            return Endpoint(judge_settings(cfg, cfg.model, cfg.base_url), cfg.top_p)
        except InputError as error:  # it names the judge's setting
            [fault] = error.problems
            raise InputError(
                fault.cause, fault.fix, str(fault.key).removeprefix("judge.")
            ) from None
    if cfg.backend == "gguf":
        _require_gguf(Path(cfg.model_path))
    else:
        _require_vision_model(str(cfg.vlm_model_dir))
    return SharedChat(fields)


def judge_settings(cfg: LLMRewardConfig, model: str, base_url: str | None = None) -> JudgeSettings:
    """Made without validation, as a teacher's reply may be shorter than a judge's."""
    shared = {
        name: getattr(cfg, name) for name in ("temperature", "max_tokens", "timeout", "api_key_env")
    }
    return JudgeSettings.model_construct(
        model=model, base_url=base_url, device=cfg.vlm_device, **shared
    )


def _require_gguf(path: Path) -> None:
    faults = []
    try:
        find_program("llama-server")
    except InputError as error:
        faults += error.problems
    if not path.is_file():
        fix = f"Name a GGUF file in model_path, or get the default one with `{_GET_GGUF}`."
        faults += InputError(f"There is no file {path}.", fix).problems
    if faults:
        raise InputError.of(faults)


def _require_vision_model(name: str) -> None:
    fix = f"Name a folder or a hub id in vlm_model_dir, or get the default model with `{_GET_VLM}`."
    # The default reads like a hub id, and the hub must not be asked for a stranger's model.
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
