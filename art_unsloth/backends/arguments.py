"""Our settings as the arguments of TRL's trainers. Import Unsloth before this module."""

from pathlib import Path
from typing import Any

from trl import GRPOConfig

from art_unsloth.config.training_schema import GrpoSettings

_CISPO_CAP = 5.0  # TRL would take epsilon, and clip every ratio to 0.2


def trl_arguments(
    grpo: GrpoSettings, scratch: Path, has_engine: bool = False, **hardware: Any
) -> GRPOConfig:
    """`has_engine` says that vLLM samples inside this process."""
    can_correct = (has_engine or grpo.uses_server) and grpo.has_comparable_logprobs
    update = {
        # TRL sees a step as one batch; `training_step` cuts it into backward passes.
        "per_device_train_batch_size": grpo.rollouts_per_step,
        "gradient_accumulation_steps": 1,
        "num_generations": grpo.num_generations,
        "max_completion_length": grpo.max_completion_length,
        "temperature": grpo.temperature,
        "loss_type": grpo.loss_type.replace("bnpo", "dapo"),  # they agree within one batch
        "epsilon": grpo.epsilon,
        "epsilon_high": grpo.epsilon_high
        or (_CISPO_CAP if grpo.loss_type == "cispo" else grpo.epsilon),
        "delta": grpo.delta,
        "learning_rate": grpo.learning_rate,
        "warmup_steps": grpo.warmup_steps,
        "max_steps": grpo.max_steps,
        "lr_scheduler_type": grpo.lr_scheduler_type,
        # With a beta, TRL would add a second adapter as the reference. It is set afterwards.
        "beta": 0.0,
        "use_bias_correction_kl": False,
        "importance_sampling_level": grpo.importance_sampling_level,
        "vllm_importance_sampling_correction": grpo.vllm_importance_sampling_correction
        and can_correct,
        "vllm_importance_sampling_mode": "token_truncate",  # the default drops long replies
        "vllm_importance_sampling_clip_min": None,
        "vllm_importance_sampling_clip_max": grpo.vllm_importance_sampling_clip_max,
        # TRL's masking would also drop episodes that end on an observation.
        "mask_truncated_completions": False,
        "ignore_data_skip": True,
    }
    return exact_arguments(GRPOConfig, grpo, scratch, update, hardware)


def exact_arguments(
    kind: Any, grpo: GrpoSettings, scratch: Path, update: dict[str, Any], hardware: dict[str, Any]
) -> Any:
    """Every field that shapes the update is named, because Unsloth has defaults of its own."""
    update = update | {
        "lr_scheduler_type": update["lr_scheduler_type"].replace(
            "constant", "constant_with_warmup"
        ),
        "weight_decay": grpo.weight_decay,
        "max_grad_norm": grpo.max_grad_norm,
        "seed": grpo.seed,
        "adam_beta1": grpo.adam_beta1,
        "adam_beta2": grpo.adam_beta2,
        "torch_empty_cache_steps": None,
        "logging_nan_inf_filter": False,
    }
    arguments = kind(
        output_dir=str(scratch),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **update,
        **hardware,
    )
    for name, value in update.items():
        if getattr(arguments, name) != value:  # Unsloth drops or changes what it dislikes
            setattr(arguments, name, value)
    arguments._n_gpu = min(arguments.n_gpu, 1)  # a second GPU is not this process's to use
    return arguments
