"""The settings, each with its default, bounds and help. Names follow TRL's and PEFT's."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, field_validator, model_validator

from art_unsloth.config.adapt_schema import AdaptSettings, BenchmarkSettings
from art_unsloth.config.section import Float, Int, Section
from art_unsloth.config.version import FORMAT_VERSION
from art_unsloth.model_files import at_revision

PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
# Stands in a run's config.yaml for what was handed to `au.train` as a Python object.
FROM_PYTHON = "<python>"
# Keeps the place of a reward that failed validation, so that later ones keep their numbers.
UNUSABLE = "<unusable>"


class ModelSettings(Section):
    name: str = Field(default="Qwen/Qwen2.5-7B-Instruct", min_length=1)
    """A hub id or a folder. Exactly this model is loaded."""
    revision: str | None = Field(default=None, min_length=1)
    """A commit, tag or branch on the hub. Unset, a new run takes the newest commit and keeps it."""
    adapter: str | None = None
    """Start from this adapter: a run, a folder or a hub id. Its rank and layers replace lora's."""
    load_in_4bit: bool | Literal["auto"] = True
    """Hold the frozen weights in 4 bits (NF4). auto takes the faster 16 bits when they fit."""
    backend: Literal["auto", "unsloth", "torch"] = "auto"
    """auto takes unsloth on an NVIDIA GPU and torch elsewhere."""
    sampler: Literal["auto", "vllm", "torch"] = "auto"
    """What writes the replies. auto takes vllm on the unsloth backend; torch needs no vLLM."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = "auto"
    """auto takes the largest usable GPU. CUDA_VISIBLE_DEVICES names another."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """auto takes bfloat16 where it is fast, else float16 on a GPU and float32 on a CPU."""
    attn_implementation: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """For the torch backend; naming one takes Transformers' own forward pass."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute activations to save memory. auto does so only when the memory plan needs it."""
    gpu_memory_utilization: Float | None = Field(default=None, gt=0, le=1)
    """The share of the GPU that vLLM may take. Unset, Unsloth picks it for the GPU."""
    max_seq_length: Int | None = Field(default=None, ge=2)
    """Tokens of prompt and completion together. Unset, it is sized for the longest prompt."""

    @property
    def source(self) -> str:
        """The model with its revision, as `model_files` reads it."""
        return at_revision(self.name, self.revision)


class LoraSettings(Section):
    r: Int = Field(default=16, ge=1, le=512)
    """The adapter's rank."""
    lora_alpha: Int = Field(default=32, ge=1)
    """The adapter's output is scaled by lora_alpha / r."""
    lora_dropout: Float = Field(default=0.0, ge=0, lt=1)
    """Applies to the update only; sampling never drops out. 0 is the fastest."""
    target_modules: list[str] = Field(default=list(PROJECTIONS), min_length=1)
    """The linear layers that get an adapter."""


class GrpoSettings(Section):
    num_generations: Int = Field(default=8, ge=2)
    """Rollouts of each task. GRPO learns from the differences within such a group."""
    per_device_train_batch_size: Int = Field(default=8, ge=1)
    """A backward pass holds at most as many tokens as this many rollouts of full length."""
    gradient_accumulation_steps: Int = Field(default=1, ge=1)
    """A step plays per_device_train_batch_size times this many rollouts."""
    max_completion_length: Int = Field(default=256, ge=1)
    """Tokens of a whole episode after its prompt, observations included."""
    temperature: Float = Field(default=1.0, gt=0, lt=10)
    """For sampling, and for the log-probs that are trained."""
    top_p: Float = Field(default=1.0, gt=0, le=1)
    """Sample from the likeliest tokens that add up to this probability."""
    top_k: Int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 keeps all."""
    beta: Float = Field(default=0.0, ge=0)
    """Weight of the KL penalty against the model as the run started."""
    loss_type: Literal["dapo", "grpo", "dr_grpo"] = "dapo"
    """Divide by the step's tokens (dapo), each rollout's (grpo) or the length cap (dr_grpo)."""
    scale_rewards: Literal["group", "batch", "none"] = "group"
    """Divide advantages by the standard deviation of the group, of the step, or by nothing."""
    mask_truncated_completions: bool = False
    """Leave rollouts that hit max_completion_length out of the loss."""
    refill_rounds: Int = Field(default=0, ge=0, le=100)
    """Play fresh tasks in place of a step's dead groups, up to this many times."""
    curriculum: bool = False
    """Return to tasks that the model sometimes solves, and mostly pass over the others."""
    num_iterations: Int = Field(default=1, ge=1)
    """Optimizer steps on each batch of rollouts."""
    epsilon: Float = Field(default=0.2, gt=0, lt=1)
    """How far the probability ratio may move. It only binds when num_iterations is above 1."""
    epsilon_high: Float | None = Field(default=None, gt=0)
    """A separate upper bound for the ratio. Unset, it is epsilon."""
    learning_rate: Float = Field(default=1e-5, ge=0, le=1)
    """The peak learning rate."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "constant"
    """What the learning rate does after the warm-up."""
    warmup_steps: Int = Field(default=0, ge=0)
    """Steps over which the learning rate rises from 0."""
    optim: Literal["auto", "adamw_torch", "adamw_8bit"] = "auto"
    """auto takes adamw_8bit on the unsloth backend and adamw_torch on the other."""
    weight_decay: Float = Field(default=0.0, ge=0)
    """AdamW's decay of the adapter's weights."""
    max_grad_norm: Float = Field(default=1.0, ge=0)
    """Clip the gradient to this norm; 0 never clips."""
    max_steps: Int = Field(default=100, ge=1)
    """Optimizer steps in the run."""
    save_steps: Int = Field(default=25, ge=1)
    """Steps between checkpoints."""
    save_total_limit: Int = Field(default=2, ge=1)
    """How many of the newest checkpoints are kept."""
    seed: Int = Field(default=0, ge=0, lt=2**32)
    """Fixes the adapter's start, the order of the tasks and all sampling."""
    vllm_mode: Literal["colocate", "server"] = "colocate"
    """Sample in the trainer's process, or from a dedicated vLLM server."""
    vllm_server_base_url: str | None = None
    """A running server, such as http://sampler:8000. Unset, one is started on a second GPU."""
    vllm_server_timeout: Float = Field(default=240.0, gt=0, le=86400)
    """Seconds for which an outage of the server is retried, before the run saves and stops."""
    vllm_server_gpu: Int = Field(default=1, ge=0)
    """The GPU to start the server on, counted among the visible ones. The trainer has 0."""
    vllm_adapter_dir: str | None = Field(default=None, min_length=1)
    """A folder that the server can read, for the adapters. Unset, it is a temporary one."""
    vllm_server_adapter_dir: str | None = Field(default=None, min_length=1)
    """That folder's path on the server, if it is mounted elsewhere there."""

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
    """Transcripts, a run or a built-in agent task. If set, `train` warms up on it first."""
    max_samples: Int | None = Field(default=None, ge=1)
    """Use a sample of this many transcripts. Unset, it is all of them, or 512 demonstrations."""
    top_share: Float = Field(default=0.25, gt=0, le=1)
    """Of an earlier run, take rollouts whose total is in this top share."""
    per_device_train_batch_size: Int = Field(default=4, ge=1)
    """Transcripts in one backward pass."""
    gradient_accumulation_steps: Int = Field(default=2, ge=1)
    """Backward passes in a step."""
    learning_rate: Float = Field(default=2e-4, ge=0, le=1)
    """The peak learning rate. The seed and the optimizer's other settings are grpo's."""
    lr_scheduler_type: Literal["constant", "linear", "cosine"] = "linear"
    """What the learning rate does after the warm-up."""
    warmup_steps: Int = Field(default=0, ge=0)
    """Steps over which the learning rate rises from 0."""
    num_train_epochs: Int = Field(default=1, ge=1)
    """Passes over the transcripts."""
    max_steps: Int | None = Field(default=None, ge=1)
    """Optimizer steps, in place of num_train_epochs."""
    save_steps: Int = Field(default=50, ge=1)
    """Steps between checkpoints."""


class SourceSettings(Section):
    source: str = Field(min_length=1)
    """A file, a hub data set or a built-in task."""
    weight: Float | None = Field(default=None, gt=0)
    """Its share of the steps, beside the others' weights. If no entry has one, sizes decide."""
    subset: str | None = None
    """In place of data.subset."""

    @property
    def name(self) -> str:
        return f"{self.source}:{self.subset}" if self.subset else self.source


class DataSettings(Section):
    train: str | list[str | SourceSettings] = Field(default="countdown", min_length=1)
    """A file, a hub data set or a built-in task. Or a list of them, or of {source, weight}."""
    eval: str | None = None
    """Evaluation tasks. Unset, up to a fifth of the training tasks are held out."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message of its own."""
    prompt_column: str | None = None
    """Unset, it is found by a usual name, such as prompt, question or text."""
    prompt_template: str | None = None
    """Builds the prompt from columns, which it names in braces, as in "{title}: {body}"."""
    answer_column: str | list[str] | None = Field(default=None, min_length=1)
    """Unset, it is found by a usual name. A list names the fields of a JSON object to ask for."""
    labels: list[str] | None = Field(default=None, min_length=2)
    """All the possible answers. Unset, they are found if the answers come from a small set."""
    answer_format: Literal["auto", "text", "index_from_0", "index_from_1"] = "auto"
    """What a number means as the answer to a multiple-choice question."""
    decimal_comma: bool | None = None
    """Whether the answer 1,5 is one and a half. Unset, the whole column decides."""
    as_written: bool = False
    """Read only a prompt column and an answer column, and add nothing to the prompts."""
    subset: str | None = None
    """The configuration of a hub data set, such as main for openai/gsm8k."""
    train_split: str = "train"
    """The split of a hub data set, or the sheet of a workbook, to train on."""
    eval_split: str = "test"
    """The split to take when data.eval is a hub data set, or the sheet when it is a workbook."""
    database: str | None = None
    """A SQLite file for the sql task and its tools. Unset, a shop's database is generated."""
    max_samples: Int | None = Field(default=None, ge=1)
    """Use a sample of this many tasks, drawn from the whole of data.train."""
    seed: Int = Field(default=0, ge=0)
    """Fixes built-in tasks and which tasks are sampled or held out, so runs can be compared."""

    @field_validator("train", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        is_list = isinstance(value, list | tuple)
        return [str(x) if isinstance(x, Path) else x for x in value] if is_list else value

    @property
    def sources(self) -> list[SourceSettings]:
        listed = [self.train] if isinstance(self.train, str) else self.train
        return [SourceSettings(source=x) if isinstance(x, str) else x for x in listed]

    @property
    def train_name(self) -> str:
        """The one source, or all their names."""
        return " + ".join(each.source for each in self.sources)

    @property
    def answer_columns(self) -> list[str]:
        named = self.answer_column or []
        return [named] if isinstance(named, str) else named


class EnvSettings(Section):
    use: str | None = None
    """A built-in name or file.py:Name. Unset, it is the task's own or single_turn."""
    max_turns: Int | None = Field(default=None, ge=1)
    """The most replies in an episode. Unset, it is the environment's own limit."""
    max_reply_length: Int | None = Field(default=None, ge=1)
    """Tokens of one reply. One that is cut off here still gets its answer."""
    options: dict[str, JsonValue] = {}
    """For `gym`, or passed to your environment's class as keyword arguments."""
    tools: list[str] = []
    """Built-in tools or file.py:function, offered beside the environment's own."""
    tool_timeout: Float = Field(default=30.0, gt=0, le=86400)
    """Seconds after which a call is answered with an error."""
    max_result_length: Int = Field(default=2000, ge=20)
    """Characters of a tool's result that the model is shown."""
    parallel_tools: bool = True
    """Turning this off is the same as turning on env.serial."""
    serial: bool = False
    """Run your environment, tools and rewards one call at a time, on the main thread."""
    timeout: Float = Field(default=300.0, gt=0, le=86400)
    """Seconds that one call of your environment or reward may take before it goes unscored."""

    @property
    def is_serial(self) -> bool:
        return self.serial or not self.parallel_tools


class RewardSettings(Section):
    use: str = Field(min_length=1)
    """A built-in reward or file.py:function."""
    weight: Float | None = None
    """Its factor in the total; 0 only logs it. Unset, it is 1 or what the decorator says."""
    name: str | None = Field(default=None, min_length=1)
    """Its name in logs. Unset, it is the function's."""
    options: dict[str, JsonValue] = {}
    """Passed to the reward as keyword arguments: text, numbers, lists and mappings."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value


class JudgeSettings(Section):
    model: str | None = Field(default=None, min_length=1)
    """The model that judges: its name at base_url, or else a hub id or a folder to run here."""
    base_url: str | None = None
    """An OpenAI-compatible endpoint, such as http://localhost:11434/v1."""
    api_key_env: str | None = None
    """The variable with the endpoint's key. Unset, only OpenAI itself gets OPENAI_API_KEY."""
    device: str = "cpu"
    """Where a judge without base_url runs. The CPU leaves the GPU to training."""
    temperature: Float | None = Field(default=0.0, ge=0, le=2)
    """For an endpoint. null leaves it out, for models that refuse one."""
    max_tokens: Int = Field(default=512, ge=16)
    """The longest reply of the judge."""
    concurrency: Int = Field(default=8, ge=1, le=1024)
    """Calls in flight at once."""
    timeout: Float = Field(default=120.0, gt=0)
    """Seconds that one try of a call to an endpoint may take."""
    max_retries: Int = Field(default=3, ge=0, le=100)
    """Further tries after a timeout, a 429 or a server error."""
    max_wait: Float = Field(default=300.0, ge=0)
    """Seconds to wait for an endpoint that is still busy or down after those further tries."""


class SandboxSettings(Section):
    timeout: Float = Field(default=10.0, gt=0, le=86400)
    """Seconds that one run of a model's program may take."""
    memory_mib: Int = Field(default=2048, ge=64, le=2**30)
    """Its memory."""
    output_mib: Int = Field(default=64, ge=1, le=2**20)
    """What it may print or return at once, and the size of each file that it writes."""
    unconfined: bool = False
    """Let model-written code use your files and the network, where it cannot be confined."""


class HealthSettings(Section):
    audit: bool = True
    """Try junk on the rewards before a new run, and warn. It asks no judge."""
    max_dead_steps: Int = Field(default=20, ge=0)
    """Save and stop after this many steps in a row with every group dead; 0 never stops."""
    max_judge_failures: Int = Field(default=10, ge=0)
    """Save and stop after this many failed judge calls in a row; 0 never stops."""


class EvalSettings(Section):
    size: Int = Field(default=128, ge=0)
    """The most held-out tasks to evaluate on; 0 holds none out."""
    metric: str | None = None
    """The reward that counts as success. Unset: correctness, else env, else total."""
    every: Int = Field(default=0, ge=0)
    """Also evaluate after this many steps; 0 evaluates only before and after."""
    temperature: Float | None = Field(default=None, ge=0, lt=10)
    """0 is greedy. Unset, it is greedy too, unless the model's publisher warns against that."""
    max_completion_length: Int | None = Field(default=None, ge=1)
    """Tokens of an evaluated episode. Unset, there is room to finish: 512 or more."""
    retention: bool = True
    """Ask a few general questions before and after, to see whether the model forgot anything."""
    also: list[str] = []
    """More task files to measure before and after, such as your regression tests."""


class WandbSettings(Section):
    project: str = "art-unsloth"
    """The W&B project."""
    entity: str | None = None
    """The W&B user or team. Unset, it is your default."""
    name: str | None = None
    """The run's name. Unset, it is the run folder's."""
    tags: list[str] = []
    """The run's tags."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """auto is online when you are logged in and offline otherwise."""
    log_options: bool = False
    """Also send the values of env.options and of the rewards' options, which may hold secrets."""


class Config(Section):
    format_version: Int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    """The version of the preset format. It may be left out; a newer one is refused."""
    name: str = Field(default="run", pattern=r"^[^/\\]+$")
    """Starts the name of the run folder. Unset, it is the name of the preset's file."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    grpo: GrpoSettings = Field(default_factory=GrpoSettings)
    sft: SftSettings = Field(default_factory=SftSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    env: EnvSettings = Field(default_factory=EnvSettings)
    rewards: list[RewardSettings] | None = Field(default=None, min_length=1)
    """Unset, they are the built-in task's own, or correctness."""
    adapt: AdaptSettings = Field(default_factory=AdaptSettings)
    benchmark: BenchmarkSettings = Field(default_factory=BenchmarkSettings)
    judge: JudgeSettings = Field(default_factory=JudgeSettings)
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    health: HealthSettings = Field(default_factory=HealthSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    wandb: WandbSettings = Field(default_factory=WandbSettings)

    @property
    def colocates_vllm(self) -> bool:
        """Whether the unsloth backend starts vLLM inside the trainer's process."""
        return self.model.sampler != "torch" and not self.grpo.uses_server

    @property
    def names_problems(self) -> bool:
        return bool(self.benchmark.name or self.benchmark.data_path)


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
