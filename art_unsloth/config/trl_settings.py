"""Reads the settings of a TRL or Unsloth notebook, from a GRPOConfig or under TRL's own names."""

import dataclasses
import enum
import inspect
import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from art_unsloth.config.training_schema import GrpoSettings

logger = logging.getLogger(__name__)

Settings = dict[str, Any]

# These change nothing that the model learns, so they are left out, with a word on what does it now.
_REPLACED = {
    "output_dir": "Give the run's folder as --output-dir, or as output_dir in au.train.",
    "max_prompt_length": "Prompts are never cut. model.max_seq_length leaves out longer ones.",
    "logging_steps": "Every step is logged.",
    "log_completions": "Every rollout is logged, in rollouts.jsonl.",
    "save_strategy": "grpo.save_steps sets when checkpoints are saved.",
    "eval_strategy": "eval.every sets when the model is evaluated.",
    "per_device_eval_batch_size": "The memory plan sizes the evaluation's batches.",
    "bf16": "model.dtype chooses the precision.",
    "fp16": "model.dtype chooses the precision.",
    "gradient_checkpointing": "model.gradient_checkpointing turns it on when it is needed.",
    "remove_unused_columns": "Rewards always get every column.",
    "use_liger_kernel": "Unsloth brings its own kernels.",
    "vllm_enable_sleep_mode": "vLLM always sleeps during the update.",
    "num_completions_to_print": "Every rollout is logged, in rollouts.jsonl.",
    "push_to_hub": "`export --push` uploads a model.",
    "hub_model_id": "`export --push` uploads a model.",
    "logging_dir": "Everything is logged in the run's folder.",
    "resume_from_checkpoint": "Resume with --resume, or with resume in au.train.",
    "data_seed": "grpo.seed also orders the tasks.",
    "eval_accumulation_steps": "The memory plan sizes the evaluation's batches.",
    "num_generations_eval": "Evaluation takes one greedy reply for each task.",
    "fp16_full_eval": "model.dtype chooses the precision.",
    "bf16_full_eval": "model.dtype chooses the precision.",
    "model_init_kwargs": "The section `model` says how the model is loaded.",
    "vllm_max_model_length": "model.max_seq_length sets the context's length.",
    "unsloth_num_chunks": "The memory plan sizes the loss's chunks.",
}
# These would change what the model learns, so they are refused, with this as the fix.
UNSUPPORTED = {
    "reward_weights": "Give each reward its own weight, as in au.reward(function, weight=0.5).",
    "repetition_penalty": "Leave it out. The update would not know of it, and learn wrongly.",
    "generation_kwargs": "Use grpo.temperature, top_p, top_k and min_p.",
    "vllm_importance_sampling_mode": "Leave it out. The mode is always token_truncate.",
    "steps_per_generation": "Leave it out. grpo.num_iterations reuses a step's rollouts.",
    "generation_batch_size": "Leave it out. A step samples the rollouts that it trains on.",
    "sync_ref_model": "Leave it out. The KL reference is always the start of the run.",
    "top_entropy_quantile": "Leave it out. Every sampled token is trained on.",
    "off_policy_mask_threshold": "Leave it out. grpo.delta limits ratios instead.",
    "adam_epsilon": "Leave it out. It is always 1e-8.",
    "lr_scheduler_kwargs": "Leave it out. The schedules take no options.",
    "max_tool_calling_iterations": "Use env.max_turns.",
    "shuffle_dataset": "Leave it out. The tasks are always shuffled.",
    "entropy_coef": "Leave it out. The loss has no entropy bonus.",
    "neftune_noise_alpha": "Leave it out. No noise is added to the embeddings.",
    "vllm_importance_sampling_clip_min": "Leave it out. Ratios are only clipped from above.",
    "use_bias_correction_kl": "Set it to False. The KL is never weighted by the ratio.",
    "chat_template_kwargs": "Only enable_thinking is taken. Edit the template for anything else.",
}
_OF_ANY_TRAINER = ("adam_epsilon", "lr_scheduler_kwargs", "optim_args", "neftune_noise_alpha")
_AS_HERE = {  # what happens here anyway
    ("vllm_importance_sampling_mode", "token_truncate"),
    ("use_bias_correction_kl", "False"),
}
_SAME_AS = {
    ("top_k", "None"): 0,
    ("min_p", "None"): 0,
    ("optim", "adamw_torch_fused"): "adamw_torch",
    ("optim", "adamw_bnb_8bit"): "adamw_8bit",
    ("lr_scheduler_type", "constant_with_warmup"): "constant",
    ("scale_rewards", "True"): "group",
    ("scale_rewards", "False"): "none",
}


def _reporting(to: Any) -> Settings:
    is_on = "wandb" in str(to) or "all" in str(to)
    if not is_on and to and "none" not in str(to):
        logger.warning("Nothing is logged to %s. The run's folder has metrics.jsonl.", to)
    return {"wandb.mode": "auto" if is_on else "disabled"}


def _sampling(given: Any) -> Settings:
    """Unsloth takes vLLM's own SamplingParams."""
    taken = {f"grpo.{name}": getattr(given, name) for name in ("top_p", "top_k", "min_p")}
    logger.warning("Of grpo.vllm_sampling_params, only top_p, top_k and min_p are used.")
    penalty = getattr(given, "repetition_penalty", 1)
    return taken | ({} if penalty == 1 else {"grpo.repetition_penalty": penalty})


def _thinking(given: Settings) -> Settings:
    """Any other argument stays under its name, which `UNSUPPORTED` refuses."""
    others = {name: value for name, value in given.items() if name != "enable_thinking"}
    if others:
        return {"grpo.chat_template_kwargs": others}
    return {"model.thinking": given["enable_thinking"]}


_MAPPED: dict[str, Callable[[Any], Settings]] = {
    "use_vllm": lambda is_on: {} if is_on else {"model.sampler": "torch"},
    "report_to": _reporting,
    "run_name": lambda name: {"wandb.name": name},
    "eval_steps": lambda steps: {"eval.every": steps},
    "vllm_gpu_memory_utilization": lambda share: {"model.gpu_memory_utilization": share},
    "vllm_importance_sampling_cap": lambda cap: {"grpo.vllm_importance_sampling_clip_max": cap},
    "vllm_sampling_params": _sampling,
    "chat_template_kwargs": _thinking,
}


def is_grpo_config(value: object) -> bool:
    """By its class's name, as importing TRL takes seconds and has to come after Unsloth."""
    return any(kind.__name__ == "GRPOConfig" for kind in type(value).__mro__)


def from_trl(settings: Settings) -> Settings:
    """A copy whose `grpo` section has only our own names. Sections that it is given win."""
    section = settings.get("grpo")
    is_trls = is_grpo_config(section)
    section = _given_in(section) if is_trls else section
    if not isinstance(section, dict):
        return settings
    grpo = {name: _SAME_AS.get((name, str(x)), x) for name, x in section.items()}
    grpo = {name: x for name, x in grpo.items() if (name, str(x)) not in _AS_HERE}
    if isinstance(share := grpo.get("warmup_steps"), float) and 0 < share < 1:
        grpo["warmup_ratio"] = grpo.pop("warmup_steps")  # as Transformers now writes it
    result = settings | {"grpo": grpo}
    for name in [*grpo]:
        if name in _REPLACED:
            logger.warning("grpo.%s is not used. %s", name, _REPLACED[name])
            del grpo[name]
        elif name in _MAPPED:
            with suppress(AttributeError, LookupError, TypeError):  # validation then reports it
                mapped = _MAPPED[name](grpo[name])
                del grpo[name]
                for key, value in mapped.items():
                    top, _, inner = key.partition(".")
                    holder = grpo if top == "grpo" else dict(result.get(top) or {})
                    result[top] = holder
                    holder[inner] = value if top == "grpo" else holder.get(inner, value)
    if is_trls or section.keys() & {*_REPLACED, *_MAPPED}:
        _fill_one_group(grpo)
    return result


def _given_in(arguments: Any) -> Settings:
    """Our own settings, also where TRL's default holds, and those others that were changed.

    Of the fields that Transformers has for any trainer, only a few affect what is learned.
    """
    own = next(kind for kind in type(arguments).__mro__ if kind.__name__ == "GRPOConfig")
    is_unsloths = type(arguments) is not own
    defaults = {field.name: field.default for field in dataclasses.fields(arguments)}
    for name, parameter in (
        inspect.signature(type(arguments)).parameters.items() if is_unsloths else ()
    ):
        defaults[name] = parameter.default
    others = [*own.__annotations__, *_MAPPED, *_REPLACED, *_OF_ANY_TRAINER]
    given = {name: getattr(arguments, name, None) for name in [*GrpoSettings.model_fields, *others]}
    defaults |= {"report_to": None, "generation_batch_size": arguments.generation_batch_size}
    defaults["steps_per_generation"] = arguments.gradient_accumulation_steps
    given = {
        name: value.value if isinstance(value, enum.Enum) else value
        for name, value in given.items()
        if value is not None and (name in GrpoSettings.model_fields or value != defaults.get(name))
    }
    host, port = (
        given.pop(f"vllm_server_{x}", getattr(arguments, f"vllm_server_{x}"))
        for x in ("host", "port")
    )
    if arguments.use_vllm and arguments.vllm_mode == "server":
        given.setdefault("vllm_server_base_url", f"http://{host}:{port}")
    else:
        given["vllm_mode"] = "colocate"
    if is_unsloths:  # it turns this off by itself
        given.pop("vllm_importance_sampling_correction", None)
    return given


def _fill_one_group(grpo: Settings) -> None:
    """Unsloth's notebooks ask for a batch of 1, and count on Unsloth to raise it."""
    sizes = ("per_device_train_batch_size", "gradient_accumulation_steps", "num_generations")
    batch, accumulation, group = (grpo.get(name) for name in sizes)
    with suppress(TypeError, ZeroDivisionError):
        if batch * (accumulation or 1) % group:  # type: ignore[operator]
            grpo[sizes[0]] = group
            logger.warning("grpo.%s is raised to %s, as Unsloth does.", sizes[0], group)
