"""Every setting, with its default, its bounds and its help text. Names follow TRL's and PEFT's."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field, JsonValue, field_validator, model_validator

from art_unsloth.config.adapt_schema import AdaptSettings, BenchmarkSettings
from art_unsloth.config.section import Float, Int, Section
from art_unsloth.config.training_schema import GrpoSettings, JudgeSettings, SftSettings
from art_unsloth.model_files import at_revision

FORMAT_VERSION = 1
PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")
# A run's config.yaml has this in place of anything that `au.train` was given as a Python object.
FROM_PYTHON = "<python>"
# Replaces a reward that failed validation, so that the later rewards keep their numbers.
UNUSABLE = "<unusable>"


class ModelSettings(Section):
    name: str = Field(default="Qwen/Qwen2.5-7B-Instruct", min_length=1)
    """The model to train: a Hugging Face Hub id or a folder. Exactly this model is loaded."""
    revision: str | None = Field(default=None, min_length=1)
    """A commit, tag or branch on the Hub. If unset, a run keeps the newest commit at its start."""
    adapter: str | None = None
    """A run, folder or Hub id whose adapter to start from. Its rank and layers override `lora`."""
    load_in_4bit: bool | Literal["auto"] = True
    """Stores the frozen weights in 4 bits (NF4). `auto` uses the faster 16 bits if they fit."""
    thinking: bool | Literal["auto"] = "auto"
    """Whether the model thinks before it answers. `auto` does what its chat template does."""
    thinking_budget: Int | None = Field(default=None, ge=1)
    """The most tokens that a reply may think for. Its thinking is then closed, and it answers."""
    tool_format: Literal["auto", "generic"] = "auto"
    """`auto` uses the model's own format for tool calls. `generic` always writes them as JSON."""
    backend: Literal["auto", "unsloth", "torch"] = "auto"
    """The library that trains. `auto` uses Unsloth on an NVIDIA GPU and PyTorch elsewhere."""
    sampler: Literal["auto", "vllm", "torch"] = "auto"
    """The engine that generates replies. `auto` uses vLLM with Unsloth. `torch` needs no vLLM."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = "auto"
    """Where to train. `auto` uses the largest usable GPU; CUDA_VISIBLE_DEVICES picks another."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """`auto` uses bfloat16 where it is fast, or else float16 on a GPU and float32 on a CPU."""
    attn_implementation: Literal["auto", "sdpa", "eager", "flash_attention_2"] = "auto"
    """For the torch backend. Any value but `auto` switches to Transformers' own forward pass."""
    gradient_checkpointing: bool | Literal["auto"] = "auto"
    """Recomputes activations to save memory. `auto` does so only if the run would not fit."""
    gpu_memory_utilization: Float | None = Field(default=None, gt=0, le=1)
    """The share of the GPU's memory that vLLM may use. If unset, Unsloth chooses it."""
    max_seq_length: Int | None = Field(default=None, ge=2)
    """The token limit for prompt plus completion. If unset, it fits the longest prompt."""

    @property
    def source(self) -> str:
        """The model with its revision, as `model_files` reads it."""
        return at_revision(self.name, self.revision)


class LoraSettings(Section):
    r: Int = Field(default=16, ge=1, le=512)
    """The rank of the LoRA adapter. A higher rank can learn more, and needs more memory."""
    lora_alpha: Int = Field(default=32, ge=1)
    """The adapter's output is scaled by lora_alpha / r."""
    lora_dropout: Float = Field(default=0.0, ge=0, lt=1)
    """The adapter's dropout during updates. Sampling never uses it, and 0 is the fastest."""
    target_modules: list[str] = Field(default=list(PROJECTIONS), min_length=1)
    """The linear layers that get an adapter."""


class SourceSettings(Section):
    source: str = Field(min_length=1)
    """A file, a Hub data set or a built-in task."""
    weight: Float | None = Field(default=None, gt=0)
    """How often this source is drawn, relative to the others. Without weights, sizes decide."""
    subset: str | None = None
    """Overrides data.subset for this source."""

    @property
    def name(self) -> str:
        return f"{self.source}:{self.subset}" if self.subset else self.source


class DataSettings(Section):
    train: str | list[str | SourceSettings] = Field(default="countdown", min_length=1)
    """A file, a Hub data set or a built-in task. To mix several, list names or {source, weight}."""
    eval: str | None = None
    """The tasks to evaluate on. If unset, up to a fifth of the training tasks are held out."""
    system_prompt: str | None = None
    """A system message for every prompt that does not have one of its own."""
    prompt_column: str | None = None
    """The column of prompts. If unset, a usual name such as prompt, question or text is found."""
    prompt_template: str | None = None
    """Builds each prompt from the columns named in braces, as in "{title}: {body}"."""
    answer_column: str | list[str] | None = Field(default=None, min_length=1)
    """The column of answers. If unset, it is found by a usual name. With a list of columns, the
    model is asked for a JSON object with those fields."""
    labels: list[str] | None = Field(default=None, min_length=2)
    """All the possible answers. If unset, they are detected when there are only a few."""
    answer_format: Literal["auto", "letter", "text", "index_from_0", "index_from_1"] = "auto"
    """Whether a multiple-choice question is answered by a choice's letter, text or index."""
    decimal_comma: bool | None = None
    """Whether the answer 1,5 means one and a half. If unset, it is inferred from the column."""
    as_written: bool = False
    """Reads only a prompt column and an answer column, and adds nothing to the prompts."""
    subset: str | None = None
    """The configuration of a Hub data set, such as main for openai/gsm8k."""
    train_split: str = "train"
    """The split of a Hub data set, or the sheet of a workbook, to train on."""
    eval_split: str = "test"
    """The split or the sheet to read when data.eval is a Hub data set or a workbook."""
    database: str | None = None
    """A SQLite file for the sql task and its tools. If unset, a sample shop is generated."""
    max_samples: Int | None = Field(default=None, ge=1)
    """How many tasks to sample from the whole of data.train. If unset, all are used."""
    seed: Int = Field(default=0, ge=0)
    """The seed for generating, sampling and holding out tasks. Keep it equal to compare runs."""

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
    """A built-in environment or file.py:Name. If unset, it is the task's own, or single_turn."""
    agent: str | None = None
    """Your own agent, as file.py:function. It takes a task and an OpenAI client."""
    command: list[str] | None = Field(default=None, min_length=1)
    """Your own agent, as a program and its arguments. One of those may be "{prompt}"."""
    mcp: str | None = None
    """A JSON file of `mcpServers`, whose read-only tools are offered to the model."""
    max_turns: Int | None = Field(default=None, ge=1)
    """The most replies that an episode may have. If unset, the environment's own limit applies."""
    max_reply_length: Int | None = Field(default=None, ge=1)
    """The token limit for one reply. The environment still answers a reply that is cut off."""
    options: dict[str, JsonValue] = {}
    """The options of `gym`, or keyword arguments for your environment's class."""
    tools: list[str] = []
    """More tools: built-in names, file.py:function, or MCP tools that are not read-only."""
    tool_timeout: Float = Field(default=30.0, gt=0, le=86400)
    """How many seconds a tool call may take before the model gets an error as its result."""
    max_result_length: Int = Field(default=2000, ge=20)
    """How many characters of a tool's result the model is shown."""
    parallel_tools: bool = True
    """Turning this off is the same as turning on env.serial."""
    serial: bool = False
    """Runs your environment, tools and rewards one call at a time, on the main thread."""
    timeout: Float = Field(default=300.0, gt=0, le=86400)
    """How many seconds a call of your environment or reward may take before it goes unscored."""

    @field_validator("command", mode="before")
    @classmethod
    def _as_arguments(cls, value: Any) -> Any:
        if isinstance(value, str):
            raise ValueError('should be a list, as in [python, my_agent.py, "{prompt}"]')
        is_list = isinstance(value, list | tuple)  # YAML reads a bare {prompt} as a mapping
        return ["{prompt}" if x == {"prompt": None} else x for x in value] if is_list else value

    @property
    def is_serial(self) -> bool:
        return self.serial or not self.parallel_tools


class RewardSettings(Section):
    use: str = Field(min_length=1)
    """The name of a built-in reward, or file.py:function."""
    weight: Float | None = None
    """The reward's weight in the total; 0 only logs it. If unset, it is its decorator's, or 1."""
    name: str | None = Field(default=None, min_length=1)
    """The reward's name in the logs. If unset, the function's name is used."""
    options: dict[str, JsonValue] = {}
    """Keyword arguments for the reward. They can be text, numbers, lists and mappings."""

    @model_validator(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"use": value} if isinstance(value, str) else value


class SandboxSettings(Section):
    timeout: Float = Field(default=10.0, gt=0, le=86400)
    """How many seconds one run of a model-written program may take."""
    memory_mib: Int = Field(default=2048, ge=64, le=2**30)
    """The memory limit of such a program, in MiB."""
    output_mib: Int = Field(default=64, ge=1, le=2**20)
    """The limit, in MiB, on what it prints or returns at once and on each file that it writes."""
    unconfined: bool = False
    """Lets model-written code use your files and the network where no sandbox is available."""


class HealthSettings(Section):
    audit: bool = True
    """Before a new run, warns if your rewards pay for junk replies. It never calls a judge."""
    max_dead_steps: Int = Field(default=20, ge=0)
    """Saves and stops after this many steps in a row with only dead groups. 0 never stops."""
    max_judge_failures: Int = Field(default=10, ge=0)
    """Saves and stops after this many failed judge calls in a row. 0 never stops."""


class EvalSettings(Section):
    size: Int = Field(default=128, ge=0)
    """The most held-out tasks to evaluate on. With 0, no task is held out."""
    metric: str | None = None
    """The reward that measures success. If unset, it is correctness, or else env, or else total."""
    every: Int = Field(default=0, ge=0)
    """The number of steps between evaluations. 0 evaluates only before and after training."""
    temperature: Float | None = Field(default=None, ge=0, lt=10)
    """0 decodes greedily. That is also the default, unless the model's publisher warns of it."""
    max_completion_length: Int | None = Field(default=None, ge=1)
    """The token limit for an evaluated episode. If unset, it is 512 or more, so replies finish."""
    retention: bool = True
    """Asks a few general questions before and after training, to see whether the model forgot."""
    also: list[str] = []
    """More task files to evaluate before and after training, such as your regression tests."""


class WandbSettings(Section):
    project: str = "art-unsloth"
    """The Weights & Biases (W&B) project to log to."""
    entity: str | None = None
    """The W&B user or team. If unset, your default is used."""
    name: str | None = None
    """The run's name on W&B. If unset, it is the name of the run folder."""
    tags: list[str] = []
    """The run's tags on W&B."""
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """`auto` logs online if you are logged in, and offline otherwise."""
    log_options: bool = False
    """Also sends the values of env.options and of the rewards' options, which may hold secrets."""


class Config(Section):
    format_version: Int = Field(default=FORMAT_VERSION, ge=1, le=FORMAT_VERSION)
    """The version of the preset format. You may leave it out. A newer one is refused."""
    name: str = Field(default="run", pattern=r"^[^/\\]+$")
    """The start of the run folder's name. If unset, it is the name of the preset's file."""
    model: ModelSettings = Field(default_factory=ModelSettings)
    lora: LoraSettings = Field(default_factory=LoraSettings)
    grpo: GrpoSettings = Field(default_factory=GrpoSettings)
    sft: SftSettings = Field(default_factory=SftSettings)
    data: DataSettings = Field(default_factory=DataSettings)
    env: EnvSettings = Field(default_factory=EnvSettings)
    rewards: list[RewardSettings] | None = Field(default=None, min_length=1)
    """The rewards to train on. If unset, they are the built-in task's own, or correctness."""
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
