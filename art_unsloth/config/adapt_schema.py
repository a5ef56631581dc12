"""The settings of test-time adaptation."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from art_unsloth.config.section import Float, Int, Section

ExerciseKind = Literal["induction", "deduction", "abduction"]
_EVEN_SHARES: dict[ExerciseKind, float] = {"induction": 0.33, "deduction": 0.33, "abduction": 0.34}


class AdaptSettings(Section):
    max_adaptation_steps: Int = Field(default=10, ge=1)
    """Optimizer steps in each cycle."""
    adaptation_batch_size: Int = Field(default=1, ge=1)
    """Tasks in a batch, each played grpo.num_generations times."""
    gradient_accumulation_steps: Int = Field(default=4, ge=1)
    """Batches in a step."""
    learning_rate: Float = Field(default=1e-6, ge=0, le=1)
    """The default is a figure for full weights. The presets raise it for LoRA."""
    max_cycles: Int = Field(default=3, ge=1)
    """The most rounds of making tasks, training and trying the problem again."""
    min_improvement_threshold: Float = Field(default=0.05, ge=0, le=1)
    """The rise in the share of visible examples passed that counts as progress."""
    early_stopping_patience: Int = Field(default=2, ge=1)
    """Stop after this many cycles in a row without progress."""
    max_ipo_triples: Int = Field(default=10, ge=1)
    """The most (input, program, output) triples in a cycle."""
    validate_triples: bool = True
    """Keep only those that a second run, in another process, repeats."""
    python_executor_timeout: Float = Field(default=5.0, gt=0, le=86400)
    """Seconds for each input, while making and scoring tasks."""
    max_workers: Int = Field(default=2, ge=1, le=256)
    """Programs that run at once."""
    num_program_variations: Int = Field(default=4, ge=1)
    """Varied programs that are sampled in each cycle."""
    diverse_generation_temperature: Float = Field(default=0.7, ge=0, lt=10)
    """For those programs, and for the inputs that the model proposes."""
    baseline_evaluation_rounds: Int = Field(default=5, ge=1)
    """Tries at the problem that pass@1 is the mean of, before and after each cycle."""
    baseline_generation_temperature: Float = Field(default=0.05, ge=0, lt=10)
    """For those tries."""
    task_distribution: dict[ExerciseKind, Annotated[Float, Field(ge=0)]] = _EVEN_SHARES
    """How often each kind of task is drawn. A kind that is not named keeps its default."""
    max_tasks_per_type: Int = Field(default=5, ge=1)
    """The most tasks of each kind in a cycle."""
    use_azr_templates: bool = True
    """Ask for thinking and then an answer, in tags. Off, only the answer is asked for."""
    skip_task_evaluation: bool = True
    """Off, tasks are scored before training, and `improvement` starts from that."""
    use_accuracy_reward: bool = True
    """Reward a right answer."""
    accuracy_weight: Float = 1.0
    """Its factor in the total."""
    use_improvement_reward: bool = True
    """Reward coming closer than the model did when it last met the task."""
    improvement_weight: Float = 0.5
    """Its factor in the total."""
    use_complexity_reward: bool = True
    """Reward the simpler of the right answers."""
    complexity_weight: Float = 0.1
    """Its factor in the total."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """What the terminal and run.log are told. DEBUG adds every program."""
    save_intermediate_results: bool = True
    """Keep each problem's adapter, programs, triples and tasks beside its scores."""
    log_triples: bool = False
    """Log each triple."""
    log_tasks: bool = False
    """Log each task."""
    log_training_metrics: bool = True
    """Show each step in the terminal and on W&B. metrics.jsonl always has it."""

    @field_validator("log_level", mode="before")
    @classmethod
    def _in_capitals(cls, value: Any) -> Any:
        return value.upper() if isinstance(value, str) else value

    @field_validator("task_distribution")
    @classmethod
    def _with_every_kind(cls, shares: dict[ExerciseKind, float]) -> dict[ExerciseKind, float]:
        if not any((shares := _EVEN_SHARES | shares).values()):
            raise ValueError("should give some kind a share above 0")
        return shares


class BenchmarkSettings(Section):
    name: Literal["humaneval", "mbpp", "livecodebench"] | None = None
    """Downloaded once, unless there is a data_path. With either set, the run is `adapt`'s."""
    data_path: str | None = None
    """A file of coding problems, as --problems gives it."""
    start_index: Int = Field(default=0, ge=0)
    """The first problem: the number in its id, as in Mbpp/2, or else its place, from 0."""
    max_problems: Int | None = Field(default=5, ge=1)
    """How many problems to take from there; null takes all."""
    test_timeout: Float = Field(default=10.0, gt=0, le=86400)
    """Seconds for each input of the hidden tests."""
    use_plus_version: bool = True
    """Also score on the plus tests, where the problems have them."""
