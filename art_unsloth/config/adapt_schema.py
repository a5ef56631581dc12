"""The settings of `adapt`, which trains a model on a coding problem at test time."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from art_unsloth.config.section import Float, Int, Section

ExerciseKind = Literal["induction", "deduction", "abduction"]
_EVEN_SHARES: dict[ExerciseKind, float] = {"induction": 0.33, "deduction": 0.33, "abduction": 0.34}


class AdaptSettings(Section):
    max_adaptation_steps: Int = Field(default=10, ge=1)
    """The number of optimizer steps in each cycle."""
    adaptation_batch_size: Int = Field(default=1, ge=1)
    """The number of practice tasks in a batch. Each is played grpo.num_generations times."""
    gradient_accumulation_steps: Int = Field(default=4, ge=1)
    """The number of batches in a step."""
    learning_rate: Float = Field(default=1e-6, ge=0, le=1)
    """The learning rate. The default suits full fine-tuning, so the presets raise it for LoRA."""
    max_cycles: Int = Field(default=3, ge=1)
    """The most cycles for a problem. A cycle makes practice tasks, trains and tries it again."""
    min_improvement_threshold: Float = Field(default=0.05, ge=0, le=1)
    """How much the share of visible examples passed must rise to count as progress."""
    early_stopping_patience: Int = Field(default=2, ge=1)
    """Stops after this many cycles in a row without progress."""
    max_ipo_triples: Int = Field(default=10, ge=1)
    """The most (input, program, output) triples that a cycle makes its practice tasks from."""
    validate_triples: bool = True
    """Keeps a triple only if a second run, in another process, gives the same output."""
    python_executor_timeout: Float = Field(default=5.0, gt=0, le=86400)
    """How many seconds a program may take on one input while tasks are made and scored."""
    max_workers: Int = Field(default=2, ge=1, le=256)
    """How many programs may run at once."""
    num_program_variations: Int = Field(default=4, ge=1)
    """How many different programs are sampled in each cycle."""
    diverse_generation_temperature: Float = Field(default=0.7, ge=0, lt=10)
    """The temperature for sampling those programs and the inputs that the model proposes."""
    baseline_evaluation_rounds: Int = Field(default=5, ge=1)
    """How many attempts at the problem pass@1 averages, before and after each cycle."""
    baseline_generation_temperature: Float = Field(default=0.05, ge=0, lt=10)
    """The temperature for those attempts."""
    task_distribution: dict[ExerciseKind, Annotated[Float, Field(ge=0)]] = _EVEN_SHARES
    """How often each kind of task is drawn. A kind that you leave out keeps its default."""
    max_tasks_per_type: Int = Field(default=5, ge=1)
    """The most practice tasks of each kind in a cycle."""
    use_azr_templates: bool = True
    """Asks for thinking and then an answer, both in tags. If off, only the answer is asked for."""
    skip_task_evaluation: bool = True
    """If off, the tasks are scored before training, and `improvement` starts from that score."""
    use_accuracy_reward: bool = True
    """Rewards a right answer."""
    accuracy_weight: Float = 1.0
    """The accuracy reward's weight in the total."""
    use_improvement_reward: bool = True
    """Rewards an answer that comes closer than the model did when it last saw the task."""
    improvement_weight: Float = 0.5
    """The improvement reward's weight in the total."""
    use_complexity_reward: bool = True
    """Rewards the simpler ones among the right answers."""
    complexity_weight: Float = 0.1
    """The complexity reward's weight in the total."""
    log_level: Literal["DEBUG", "INFO", "WARNING", "ERROR"] = "INFO"
    """How much is written to the terminal and run.log. DEBUG adds every program."""
    save_intermediate_results: bool = True
    """Keeps each problem's adapter, programs, triples and tasks next to its scores."""
    log_triples: bool = False
    """Logs each triple."""
    log_tasks: bool = False
    """Logs each practice task."""
    log_training_metrics: bool = True
    """Shows each step in the terminal and on W&B. metrics.jsonl has the steps either way."""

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
    """A coding benchmark, which is downloaded once unless data_path is set. Setting either of the
    two makes this a run for `adapt`."""
    data_path: str | None = None
    """A file of coding problems. --problems sets the same thing."""
    start_index: Int = Field(default=0, ge=0)
    """The first problem, by the number in its id (2 for Mbpp/2) or else by its place from 0."""
    max_problems: Int | None = Field(default=5, ge=1)
    """How many problems to take from there on. null takes all of them."""
    test_timeout: Float = Field(default=10.0, gt=0, le=86400)
    """How many seconds a program may take on one input of the hidden tests."""
    use_plus_version: bool = True
    """Also scores on the extra "plus" tests, where the problems have them."""
