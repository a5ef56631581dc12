"""Each backend's memory, item by item. docs/memory.md says where the constants come from."""

from art_unsloth.backends.hardware import GIB, VLLM_MOST_SEQUENCES, cpu_has_fast_bfloat16
from art_unsloth.backends.portable import sizes
from art_unsloth.backends.vllm_server.launching import lora_buffer_rank
from art_unsloth.config import Config
from art_unsloth.memory_plan.plan import Item, Load, Plan
from art_unsloth.memory_plan.shapes import Shape

_NF4_BYTES = 0.516  # half a byte, and the blocks' scales
_CUDA_OVERHEAD = 1.4 * GIB
_CUDA_CONTEXT = 0.4 * GIB  # the part of it that is taken before vLLM measures what is free
_CUDA_GRAPHS = 0.6 * GIB
_VLLM_BYTES_A_VOCABULARY_ENTRY = 6800  # its trial batch, which is mostly logits
_SERVER_SHARE = 0.92  # stock vLLM's default
# From what a card has, in GiB, to the share that Unsloth's standby gives vLLM.
_STANDBY_SHARES = ((40, 0.879), (25, 0.855), (20, 0.784), (14, 0.76), (10, 0.736), (0, 0.713))
_UNSLOTH_OFFLOADS_FROM = 512  # tokens
_PROCESS_OVERHEAD = 1.05 * GIB  # Python, torch, Transformers and TRL
_HEAP_SLACK = 1.25  # freed blocks that the allocator cannot use again
_EVALUATED_TOKENS = 2**14


def evaluated_at_once(episode_tokens: int) -> int:
    """Fewer long episodes, so that evaluation is not what decides whether a run fits."""
    return min(64, max(8, _EVALUATED_TOKENS // episode_tokens))


def plan_memory(config: Config, load: Load) -> Plan:
    """Of the trainer's device. With a server, nothing is sampled there."""
    return (_unsloth if load.target.backend == "unsloth" else _portable)(config, load)


def plan_server(config: Config, load: Load) -> Plan:
    """Of the card of a dedicated vLLM server, which is `load`'s target."""
    items = [*_engine(config, load), Item("overhead", _CUDA_OVERHEAD)]
    reserved = (config.model.gpu_memory_utilization or _SERVER_SHARE) * load.target.capacity_gib
    return Plan(load.target, items, 0, _sequences(items, reserved * GIB), reserved)


def _unsloth(config: Config, load: Load) -> Plan:
    shape, grpo, lora = load.shape, config.grpo, config.lora
    rows = max(
        grpo.per_device_train_batch_size * _episode_length(config, load) * load.has_grpo,
        config.sft.per_device_train_batch_size * load.transcript_tokens,
    )
    length = _context_length(config, load)
    trainable = shape.lora_parameters(lora.r, lora.target_modules)
    optimised = trainable * (16 if grpo.optim == "adamw_torch" else 10)

    recompute = config.model.gradient_checkpointing is not False
    kept = 0 if length >= _UNSLOTH_OFFLOADS_FROM else 2 * shape.hidden * shape.layers
    layer = 2 * (8 * shape.hidden + 2 * shape.intermediate)
    activations = rows * (kept + 2 * layer if recompute else shape.layers * layer)
    weights, *engine = (
        [Item("weights", _weights(config, shape, 2))] if grpo.uses_server else _engine(config, load)
    )
    items = [
        weights,
        Item("adapter and optimizer", optimised),
        Item("activations", activations + _dequantised(config, shape, 2), "update"),
        # Unsloth takes a few chunks of each rollout at a time, with their float32 copies.
        Item("logits", min(length / 4, 1024) * shape.vocabulary * 16, "update"),
        *engine,
        Item("overhead", _CUDA_OVERHEAD),
    ]
    if grpo.uses_server:
        return Plan(load.target, items, trainable)
    capacity = load.target.capacity_gib
    usual = next(share for least, share in _STANDBY_SHARES if capacity >= least)
    reserved = (config.model.gpu_memory_utilization or usual) * (capacity * GIB - _CUDA_CONTEXT)
    sequences = min(_sequences(items, reserved), VLLM_MOST_SEQUENCES)
    is_too_large = reserved + _CUDA_OVERHEAD + optimised > capacity * GIB
    return Plan(load.target, items, trainable, sequences, max(0, reserved / GIB), is_too_large)


def _engine(config: Config, load: Load) -> list[Item]:
    """What vLLM holds, with the cache of one sequence."""
    shape = load.shape
    buffer = shape.lora_parameters(lora_buffer_rank(config.lora.r), shape.projections)
    sequence = 2 * shape.cached_values_a_token * _context_length(config, load)
    return [
        Item("weights", _weights(config, shape, 2) + 2 * buffer),
        Item("vLLM's activations", _VLLM_BYTES_A_VOCABULARY_ENTRY * shape.vocabulary, "sampling"),
        Item("KV cache", sequence, "sampling"),
        Item("CUDA graphs", _CUDA_GRAPHS),
    ]


def _sequences(items: list[Item], reserved: float) -> int:
    held = {item.name: item.bytes for item in items}
    room = reserved - held["weights"] - held["vLLM's activations"]
    return max(0, int(room // held["KV cache"]))


def _portable(config: Config, load: Load) -> Plan:
    shape, grpo, model = load.shape, config.grpo, config.model
    on_cpu = load.target.memory == "RAM"
    is_wide = model.dtype == "float32" or (
        model.dtype == "auto" and on_cpu and not cpu_has_fast_bfloat16()
    )
    size = 4 if is_wide else 2
    samples_tuned = shape.is_tuned and model.attn_implementation == "auto"
    trains_tuned = samples_tuned and not config.lora.lora_dropout

    weights = _weights(config, shape, size)
    unquantised = size * (shape.linear_parameters + shape.embedding_parameters)
    if on_cpu and samples_tuned and sizes.can_prepack(unquantised, load.target.capacity_gib * GIB):
        weights += size * (shape.linear_parameters + shape.head_parameters)
        weights += size * shape.linear_parameters * _is_4bit(config, shape)

    length, completion = _episode_length(config, load), grpo.max_completion_length
    branches = (
        min(grpo.num_generations, grpo.per_device_train_batch_size) - 1 if trains_tuned else 0
    )
    branches = min(branches, sizes.BRANCH_TOKENS // completion)
    grpo_rows = (length + branches * completion) * load.has_grpo
    rows = max(grpo_rows, config.sft.per_device_train_batch_size * load.transcript_tokens)
    layer = rows * (16 * shape.hidden + size * (6 * shape.hidden + 4 * shape.intermediate))
    layer += size * 2 * shape.kv_heads * shape.head_size * branches * length  # each branch's keys
    if on_cpu and trains_tuned and not is_wide:
        layer += min(size * shape.heads * rows * length, 2 * size * sizes.MOST_SPELLED_OUT_SCORES)
    recompute = (
        model.gradient_checkpointing if model.gradient_checkpointing != "auto" else not on_cpu
    )
    activations = (
        2 * layer + 4 * rows * shape.hidden * shape.layers if recompute else shape.layers * layer
    )
    scored = (
        sizes.LOGITS_PER_CHUNK
        if trains_tuned
        else max(completion, load.transcript_tokens) * shape.vocabulary
    )

    evaluated = min(load.evaluated, evaluated_at_once(length))
    prompts = grpo.groups_per_step if samples_tuned else grpo.rollouts_per_step
    cached = max(
        prompts * load.prompt_tokens + grpo.rollouts_per_step * completion, evaluated * length
    )
    trainable = shape.lora_parameters(config.lora.r, config.lora.target_modules)
    slack = _HEAP_SLACK if on_cpu else 1
    items = [
        Item("weights", weights),
        Item("adapter and optimizer", trainable * (20 if grpo.beta else 16)),
        Item("activations", slack * activations + _dequantised(config, shape, size), "update"),
        Item("logits", slack * scored * 14, "update"),
        Item("KV cache", 1.5 * size * shape.cached_values_a_token * cached, "sampling"),
        Item(
            "sampling logits",
            max(evaluated, grpo.rollouts_per_step) * shape.vocabulary * 14,
            "sampling",
        ),
        Item("overhead", _PROCESS_OVERHEAD if on_cpu else _CUDA_OVERHEAD),
    ]
    if grpo.uses_server:
        items = [item for item in items if item.phase != "sampling"]
    return Plan(load.target, items, trainable)


def _context_length(config: Config, load: Load) -> int:
    longest = max(_episode_length(config, load), load.transcript_tokens)
    return max(longest, config.model.max_seq_length or 0)


def _episode_length(config: Config, load: Load) -> int:
    return load.prompt_tokens + config.grpo.max_completion_length


def _is_4bit(config: Config, shape: Shape) -> bool:
    return config.model.load_in_4bit or shape.is_quantised


def _weights(config: Config, shape: Shape, size: int) -> float:
    linear = _NF4_BYTES if _is_4bit(config, shape) else size
    return linear * shape.linear_parameters + size * shape.embedding_parameters


def _dequantised(config: Config, shape: Shape, size: int) -> float:
    return 2 * size * shape.hidden * shape.intermediate * _is_4bit(config, shape)
