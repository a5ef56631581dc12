"""The settings of GRPO and of supervised training, and of the models that judge or teach."""

import math
import re
from typing import Any, Literal

from pydantic import Field, field_validator

from art_unsloth.config.section import Float, Int, Section

BY_EPOCHS = -1  # as max_steps, which is how TRL writes it
_SECONDS_IN = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1}
_AMOUNT = re.compile(rf"(\d{{1,9}}(?:\.\d+)?) *({'|'.join(_SECONDS_IN)}) *")


def _seconds(time: str) -> float:
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in _AMOUNT.findall(time))


class EndpointSettings(Section):
    model: str | None = Field(default=None, min_length=1)
    """The judge model's name at base_url. Without base_url, a Hub id or a folder to run here."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint, such as http://localhost:11434/v1."""
    api_key_env: str | None = None
    """The environment variable that holds the endpoint's key. If unset, OPENAI_API_KEY is sent to
    OpenAI itself, and no key is sent to any other endpoint."""
    temperature: Float | None = Field(default=0.0, ge=0, le=2)
    """The temperature sent to an endpoint. Set it to null for a model that refuses one."""
    max_tokens: Int = Field(default=512, ge=16)
    """The token limit for the judge's reply."""
    concurrency: Int = Field(default=8, ge=1, le=1024)
    """How many calls may run at once."""
    timeout: Float = Field(default=120.0, gt=0)
    """How many seconds one attempt to call the endpoint may take."""
    max_retries: Int = Field(default=3, ge=0, le=100)
    """How many times a call is retried after a timeout, a 429 or a server error."""


class JudgeSettings(EndpointSettings):
    device: str = "cpu"
    """Where a local judge runs. On the CPU, it leaves the whole GPU to training."""
    max_wait: Float = Field(default=300.0, ge=0)
    """How many seconds to wait for an endpoint that is still busy or down after its retries."""


class TeacherSettings(EndpointSettings):
    model: str = Field(min_length=1)
    """The teacher's name at base_url."""
    base_url: str = Field(min_length=1)
    """An OpenAI-compatible endpoint, such as http://localhost:11434/v1."""
    max_tokens: Int = Field(default=2048, ge=16)
    """The token limit for one of the teacher's replies, with its thinking."""
    max_tasks: Int = Field(default=512, ge=1)
    """The most training tasks that the teacher plays. An eighth as many more are for validation."""
    cache: str = "~/.cache/art-unsloth/teacher"
    """The folder that keeps the teacher's replies, so that none is paid for twice."""
    input_price: Float = Field(default=0.0, ge=0)
    """The price of a million tokens that the teacher reads. It is only used to report the cost."""
    output_price: Float = Field(default=0.0, ge=0)
    """The price of a million tokens that the teacher writes."""


class GrpoSettings(Section):
    num_generations: Int = Field(default=8, ge=2)
    """How many rollouts (attempts) each task gets. GRPO learns by comparing such a group."""
    per_device_train_batch_size: Int = Field(default=8, ge=1)
    """A backward pass holds at most as many tokens as this many full-length rollouts."""
    gradient_accumulation_steps: Int = Field(default=1, ge=1)
    """The number of rollouts in a step is this times per_device_train_batch_size."""
    max_completion_length: Int = Field(default=256, ge=1)
    """The token limit for everything after the prompt, including what tools send back."""
    temperature: Float = Field(default=1.0, gt=0, lt=10)
    """The sampling temperature. The update computes its log-probabilities at the same one."""
    top_p: Float = Field(default=1.0, gt=0, le=1)
    """Samples only from the likeliest tokens whose probabilities add up to this."""
    top_k: Int = Field(default=0, ge=0)
    """Samples only from this many of the likeliest tokens. 0 and -1 keep all of them."""
    min_p: Float = Field(default=0.0, ge=0, le=1)
    """Samples only from tokens that are at least this share as likely as the likeliest."""
    beta: Float = Field(default=0.0, ge=0)
    """The weight of the KL penalty, which keeps the model close to how it started the run."""
    loss_type: Literal["dapo", "bnpo", "grpo", "dr_grpo", "cispo"] = "dapo"
    """What the loss is divided by: all tokens in the step (dapo and bnpo), the tokens of each
    rollout (grpo) or max_completion_length (dr_grpo). cispo is dapo with another way to clip."""
    importance_sampling_level: Literal["token", "sequence"] = "token"
    """Whether the probability ratio is each token's own, or the mean over its rollout (GSPO)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divides advantages by the standard deviation of the group or of the whole step (batch)."""
    mask_truncated_completions: bool = False
    """Leaves rollouts that were cut off at max_completion_length out of the loss."""
    refill_rounds: Int = Field(default=0, ge=0, le=100)
    """How many times a step may replace its dead groups with fresh tasks. A group is dead when all
    its rollouts got the same score, so it teaches nothing."""
    curriculum: bool = False
    """Spends more of each step on tasks that the model solves only sometimes, because those teach
    it the most. Tasks that it always or never solves are mostly skipped."""
    rescue: Literal["auto", "hints", "off"] = "auto"
    """What a run does if its tasks are too hard: `auto` first imitates the references or a teacher,
    and `hints` only shows the start of a task's worked solution."""
    num_iterations: Int = Field(default=1, ge=1)
    """How many optimizer steps are taken on each batch of rollouts."""
    epsilon: Float = Field(default=0.2, gt=0, lt=1)
    """The clipping range of the probability ratio. It matters only if num_iterations is over 1."""
    epsilon_high: Float | None = Field(default=None, gt=0)
    """A separate upper clipping range. If unset, epsilon is used for both sides. For cispo it is
    the highest ratio itself, and 5 if unset."""
    delta: Float | None = Field(default=None, gt=1)
    """The highest ratio for a rollout that did worse than its group. If unset, there is none."""
    vllm_importance_sampling_correction: bool = True
    """Weights each token by how much likelier the trainer finds it than vLLM did."""
    vllm_importance_sampling_clip_max: Float = Field(default=3.0, ge=1)
    """The highest weight that this correction gives a token."""
    learning_rate: Float = Field(default=1e-5, ge=0, le=1)
    """The peak learning rate."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate changes after the warm-up."""
    warmup_steps: Int = Field(default=0, ge=0)
    """The number of steps over which the learning rate rises from 0 to its peak."""
    warmup_ratio: Float | None = Field(default=None, ge=0, le=1)
    """The warm-up as a share of the steps. If set, it overrides warmup_steps."""
    optim: Literal["auto", "adamw_torch", "adamw_8bit", "paged_adamw_8bit"] = "auto"
    """The optimizer. `auto` uses adamw_8bit with Unsloth and adamw_torch otherwise."""
    adam_beta1: Float = Field(default=0.9, ge=0, lt=1)
    """How slowly AdamW forgets earlier gradients."""
    adam_beta2: Float = Field(default=0.999, ge=0, lt=1)
    """How slowly AdamW forgets the size of earlier gradients."""
    weight_decay: Float = Field(default=0.0, ge=0)
    """AdamW's weight decay, which applies to the adapter."""
    max_grad_norm: Float = Field(default=1.0, ge=0)
    """The gradient is clipped to this norm. 0 turns clipping off."""
    max_steps: Int = 100
    """The number of optimizer steps in the run. With -1, num_train_epochs decides."""
    num_train_epochs: Float = Field(default=1.0, gt=0, le=10**6)
    """The number of passes over the training tasks. Setting it alone makes max_steps -1."""
    max_time: str | None = None
    """A time limit such as 8h or 1h30m, which includes the final evaluation."""
    patience: Int = Field(default=0, ge=0)
    """Ends the run after this many validations in a row without a new best score. 0 never does."""
    validate_every: Int = Field(default=0, ge=0)
    """The number of steps between validations. 0 means 20 if patience is set, or else never."""
    save_steps: Int = Field(default=25, ge=1)
    """The number of steps between checkpoints."""
    save_total_limit: Int = Field(default=2, ge=1)
    """How many of the newest checkpoints are kept."""
    seed: Int = Field(default=0, ge=0, lt=2**32)
    """The seed for the adapter's first weights, the order of the tasks and all sampling."""
    vllm_mode: Literal["colocate", "server"] = "colocate"
    """Whether vLLM runs inside the trainer's process (colocate) or as a separate server."""
    vllm_server_base_url: str | None = None
    """A running server, such as http://sampler:8000. If unset, one starts on a second GPU."""
    vllm_server_timeout: Float = Field(default=240.0, gt=0, le=86400)
    """How many seconds to keep retrying a server that is down before the run saves and stops."""
    vllm_server_gpu: Int = Field(default=1, ge=0)
    """Which visible GPU the server is started on. The trainer uses GPU 0."""
    vllm_adapter_dir: str | None = Field(default=None, min_length=1)
    """A folder for the adapters that the server can read. If unset, a temporary one is used."""
    vllm_server_adapter_dir: str | None = Field(default=None, min_length=1)
    """The path of vllm_adapter_dir on the server, if it is mounted somewhere else there."""

    @field_validator("rescue", mode="before")
    @classmethod
    def _off_as_text(cls, value: Any) -> Any:
        return "off" if value is False else value  # YAML may read a bare `off` as false

    @field_validator("top_k", mode="before")
    @classmethod
    def _all_as_zero(cls, value: Any) -> Any:
        return 0 if value == -1 else value

    @field_validator("max_steps")
    @classmethod
    def _is_a_count(cls, value: int) -> int:
        if value < 1 and value != BY_EPOCHS:
            raise ValueError("should be at least 1")
        return value

    @field_validator("max_time")
    @classmethod
    def _has_a_unit(cls, value: str | None) -> str | None:
        if value is not None and (_AMOUNT.sub("", value) or not _seconds(value)):
            raise ValueError("should be a time with its unit, such as 8h, 90m or 1h30m")
        return value

    def count_steps(self, tasks: float) -> None:
        """Turn epochs and shares into steps, which then stay the same when the run resumes."""
        if self.max_steps == BY_EPOCHS:
            batches = math.ceil(self.num_train_epochs * tasks / max(1, self.groups_per_step))
            self.max_steps = max(1, batches) * self.num_iterations
        if self.warmup_ratio is not None:
            self.warmup_steps = math.ceil(round(self.warmup_ratio * self.max_steps, 6))
            self.warmup_ratio = None

    @property
    def max_seconds(self) -> float:
        return _seconds(self.max_time) if self.max_time else math.inf

    @property
    def has_comparable_logprobs(self) -> bool:
        """A server's are from before the temperature, and other samplers' from after truncation."""
        if self.uses_server:
            return self.temperature == 1
        return self.top_p == 1 and not (self.top_k or self.min_p)

    @property
    def uses_server(self) -> bool:
        return self.vllm_mode == "server"

    @property
    def rollouts_per_step(self) -> int:
        return self.per_device_train_batch_size * self.gradient_accumulation_steps

    @property
    def groups_per_step(self) -> int:
        return self.rollouts_per_step // self.num_generations


class SftSettings(Section):
    data: str | None = None
    """Transcripts, an earlier run or a built-in agent task to imitate before GRPO starts."""
    max_samples: Int | None = Field(default=None, ge=1)
    """How many transcripts to sample. If unset, all are used, or 512 of a built-in task."""
    top_share: Float = Field(default=0.25, gt=0, le=1)
    """When sft.data is a run, only this top share of its rollouts, by total reward, is used."""
    per_device_train_batch_size: Int = Field(default=4, ge=1)
    """The number of transcripts in one backward pass."""
    gradient_accumulation_steps: Int = Field(default=2, ge=1)
    """The number of backward passes in a step."""
    learning_rate: Float = Field(default=2e-4, ge=0, le=1)
    """The peak learning rate. The seed and the other optimizer settings come from `grpo`."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate changes after the warm-up."""
    warmup_steps: Int = Field(default=0, ge=0)
    """The number of steps over which the learning rate rises from 0 to its peak."""
    num_train_epochs: Int = Field(default=1, ge=1)
    """The number of passes over the transcripts."""
    max_steps: Int | None = Field(default=None, ge=1)
    """The number of optimizer steps. If set, it overrides num_train_epochs."""
    save_steps: Int = Field(default=50, ge=1)
    """The number of steps between checkpoints."""
    teacher: TeacherSettings | None = None
    """A stronger model, whose best episodes are imitated if the tasks are too hard for GRPO."""
