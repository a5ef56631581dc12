"""Each backend's memory, item by item. docs/memory.md says where the constants come from."""

import bisect
from collections.abc import Callable
from typing import Any

from art_unsloth.backends import memory
from art_unsloth.backends.hardware import GIB, cpu_has_fast_bfloat16
from art_unsloth.backends.memory import LARGEST_PASS, USUAL_SEQUENCES, Budget, evaluated_at_once
from art_unsloth.backends.vllm_server.server_process import lora_buffer_rank
from art_unsloth.config import Config
from art_unsloth.preflight.memory.plan import TIGHT_FROM, Item, Load, Plan, Shape

_NF4_BYTES = 0.516  # half a byte, and the blocks' scales
_CUDA_OVERHEAD = 1.4 * GIB
_OVERHEAD = Item("overhead", _CUDA_OVERHEAD)
_CUDA_CONTEXT = 0.4 * GIB  # the overhead that is taken before vLLM measures free memory
_CUDA_GRAPHS = 0.6 * GIB
_VLLM_BYTES_A_VOCABULARY_ENTRY = 6800  # its trial batch, which is mostly logits
_VLLM_BYTES_A_SEQUENCES_LOGIT = 38  # with many sequences, drawing their tokens takes more
_MOST_SEQUENCES = 255  # Unsloth takes 256 for "unset", and then picks 8 to 32 on a small GPU
_UNSLOTH_CACHE_STEP = 512  # tokens by which the KV cache of Unsloth's own sampler grows
_SERVER_SHARE = 0.92  # stock vLLM's default
# Pairs of a GPU's least size in GiB, and the share that Unsloth's standby mode gives vLLM there.
_STANDBY_SHARES = ((40, 0.879), (25, 0.855), (20, 0.784), (14, 0.76), (10, 0.736), (0, 0.713))
_UNSLOTH_OFFLOADS_FROM = 512  # tokens
_PROCESS_OVERHEAD = 1.05 * GIB  # Python, torch, Transformers and TRL
_HEAP_SLACK = 1.25  # freed blocks that the allocator cannot use again
# Tokens in a backward pass. Recomputing costs a third more work, so it pays only if passes would
# otherwise be too small to keep a GPU busy. A CPU is kept busy by less.
_BUSY_PASS, _LARGEST_CPU_PASS = 1024, 768
_SPARE_USED = 0.75  # of the memory that is left, since activations are only estimated

# Takes a backward pass's tokens and whether it recomputes, and returns what the run holds.
Holding = Callable[[int, bool], list[Item]]


def plan_memory(config: Config, load: Load) -> Plan:
    """Plan the trainer's device. With a vLLM server, nothing is sampled on that device."""
    estimate = _unsloth if load.target.backend == "unsloth" else _portable
    if config.model.load_in_4bit != "auto":
        return estimate(config, load)
    wide = estimate(changed(config, {"model.load_in_4bit": False}), load)
    narrow = estimate(changed(config, {"model.load_in_4bit": True}), load)
    # Fitting is not enough: 16 bits are no faster if they crowd out a step's sequences.
    wanted = min(config.grpo.rollouts_per_step, narrow.sequences or 0)
    is_roomy = wide.verdict == "fits" and (wide.sequences or 0) >= wanted
    if is_roomy and not (load.shape.is_quantised or config.grpo.uses_server):
        return wide
    return narrow


def plan_server(config: Config, load: Load) -> Plan:
    """Plan the GPU of a dedicated vLLM server, which is `load`'s target."""
    items = [_weights_in_vllm(config, load), *_engine(config, load), _OVERHEAD]
    reserved = (config.model.gpu_memory_utilization or _SERVER_SHARE) * load.target.capacity_gib
    sequences = _held_by_vllm(config, load, items, reserved * GIB)
    return Plan(load.target, items, 0, sequences=sequences, vllm_reserved_gib=reserved)


def changed(config: Config, changes: dict[str, Any]) -> Config:
    """A copy with these dotted keys set. It skips validation, as a search makes many copies."""
    for key, value in changes.items():
        section, name = key.split(".")
        settings = getattr(config, section).model_copy(update={name: value})
        config = config.model_copy(update={section: settings})
    return config


def _size_passes(config: Config, load: Load, holding: Holding, most: int) -> tuple[int, bool]:
    """The tokens of a backward pass, up to `most`, and whether it has to recompute."""

    def held(tokens: int, recompute: bool) -> float:
        return sum(item.bytes for item in holding(tokens, recompute) if item.phase != "sampling")

    def for_pass(tokens: int, recompute: bool) -> float:
        return held(_update_tokens(config, load, tokens), recompute)

    least, fixed = _episode_length(config, load), held(0, False)
    most = max(least, min(most, LARGEST_PASS))
    limit = fixed + _SPARE_USED * (TIGHT_FROM * load.target.capacity_gib * GIB - fixed)
    asked = config.model.gradient_checkpointing
    busy = max(least, min(most, _BUSY_PASS))
    recompute = for_pass(busy, False) > limit if asked == "auto" else asked
    larger = range(least + 1, most + 1)
    return least + bisect.bisect(larger, limit, key=lambda n: for_pass(n, recompute)), recompute


def _update_tokens(config: Config, load: Load, pass_tokens: int) -> int:
    supervised = config.sft.per_device_train_batch_size * load.transcript_tokens
    return max(pass_tokens * load.has_grpo, supervised)


def _unsloth(config: Config, load: Load) -> Plan:
    shape, grpo, lora = load.shape, config.grpo, config.lora
    length, capacity = _training_context(config, load), load.target.capacity_gib * GIB
    trainable = shape.lora_parameters(lora.r, lora.target_modules)
    optimised = trainable * (16 if grpo.optim == "adamw_torch" else 10)
    weights = Item("weights", _weights(config, shape, 2))
    always = [
        _weights_in_vllm(config, load) if config.colocates_vllm else weights,
        Item("adapter and optimizer", optimised),
    ]
    wanted = min(max(grpo.rollouts_per_step, load.evaluated, USUAL_SEQUENCES), _MOST_SEQUENCES)

    sampling: list[Item] = []
    limit, sequences, reserved = wanted, None, None
    if config.colocates_vllm:
        usual = next(share for least, share in _STANDBY_SHARES if capacity >= least * GIB)
        reserved = (config.model.gpu_memory_utilization or usual) * (capacity - _CUDA_CONTEXT)
        held = _held_by_vllm(config, load, [*always, *_engine(config, load, wanted)], reserved)
        # Most sequences stay short of their full length, so more of them fit than `held`.
        limit = min(wanted, max(2 * held, USUAL_SEQUENCES))
        sampling = _engine(config, load, limit)
        sequences = min(_held_by_vllm(config, load, [*always, *sampling], reserved), limit)
    elif not grpo.uses_server:
        spare = TIGHT_FROM * capacity - sum(item.bytes for item in [*always, _OVERHEAD])
        each = sum(item.bytes for item in _own_sampler(config, load, 1))
        limit = sequences = min(wanted, max(1, int(_SPARE_USED * spare / each)))
        sampling = _own_sampler(config, load, limit)

    def holding(tokens: int, recompute: bool) -> list[Item]:
        is_offloaded = _context_length(config, load) >= _UNSLOTH_OFFLOADS_FROM
        kept = 0 if is_offloaded else 2 * shape.hidden * shape.layers
        layer = 2 * (8 * shape.hidden + 2 * shape.intermediate)
        activations = tokens * (kept + 2 * layer if recompute else shape.layers * layer)
        return [
            *always,
            Item("activations", activations + _dequantised(config, shape, 2), "update"),
            # Unsloth takes a few chunks of each rollout at a time, with their float32 copies.
            Item("logits", min(length / 4, 1024) * shape.vocabulary * 16, "update"),
            *sampling,
            _OVERHEAD,
        ]

    most = grpo.per_device_train_batch_size * _episode_length(config, load)
    pass_tokens, recompute = _size_passes(config, load, holding, most)
    return Plan(
        load.target,
        holding(_update_tokens(config, load, pass_tokens), recompute),
        trainable,
        Budget(pass_tokens, recompute, limit),
        bool(config.model.load_in_4bit),
        sequences,
        None if reserved is None else max(0, reserved / GIB),
        reserved is not None and reserved + _CUDA_OVERHEAD + optimised > capacity,
    )


def _weights_in_vllm(config: Config, load: Load) -> Item:
    buffer = load.shape.lora_parameters(lora_buffer_rank(config.lora.r), load.shape.projections)
    return Item("weights", _weights(config, load.shape, 2) + 2 * buffer)


def _engine(config: Config, load: Load, sequences: int = USUAL_SEQUENCES) -> list[Item]:
    """What vLLM needs besides the weights to run this many sequences, with the cache for one."""
    shape = load.shape
    an_entry = max(_VLLM_BYTES_A_VOCABULARY_ENTRY, _VLLM_BYTES_A_SEQUENCES_LOGIT * sequences)
    return [
        Item("vLLM's activations", an_entry * shape.vocabulary, "sampling"),
        Item(
            "KV cache", 2 * shape.cached_values_a_token * _context_length(config, load), "sampling"
        ),
        Item("CUDA graphs", _CUDA_GRAPHS),
    ]


def _held_by_vllm(config: Config, load: Load, items: list[Item], reserved: float) -> int:
    """How many full-length training sequences fit vLLM's share. It is 0 if the context does not."""
    held = {item.name: item.bytes for item in items}
    room = reserved - held["weights"] - held["vLLM's activations"]
    a_sequence = 2 * load.shape.cached_values_a_token * _training_context(config, load)
    return int(room // a_sequence) if room >= held["KV cache"] else 0


def _own_sampler(config: Config, load: Load, sequences: int) -> list[Item]:
    """What Unsloth holds while it samples without vLLM. It reads all the prompts in one pass."""
    shape, length = load.shape, _context_length(config, load)
    cached = 2 * shape.cached_values_a_token * (load.prompt_tokens + length + _UNSLOTH_CACHE_STEP)
    reading = 2 * (4 * shape.hidden + 3 * shape.intermediate) * length
    return [
        Item("KV cache", sequences * cached, "sampling"),
        Item("sampling activations", sequences * (reading + 26 * shape.vocabulary), "sampling"),
    ]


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
    if on_cpu and samples_tuned and memory.can_prepack(unquantised, load.target.capacity_gib * GIB):
        weights += size * (shape.linear_parameters + shape.head_parameters)
        weights += size * shape.linear_parameters * _is_4bit(config, shape)

    length, completion = _episode_length(config, load), grpo.max_completion_length
    longest = load.evaluation_tokens or length
    evaluated = min(load.evaluated, evaluated_at_once(longest))
    prompts = grpo.groups_per_step if samples_tuned else grpo.rollouts_per_step
    # The tuned sampler keeps each prompt at its own length, and the plain one pads them.
    prompt = (samples_tuned and load.mean_prompt_tokens) or load.prompt_tokens
    cached = max(
        prompts * prompt + grpo.rollouts_per_step * completion,
        evaluated * (prompt + longest - load.prompt_tokens),
    )
    # A cache grows by half at a time, and RAM that is never written costs nothing.
    cache = (_HEAP_SLACK if on_cpu else 1.5) * size * shape.cached_values_a_token * cached
    drawn = max(evaluated, grpo.rollouts_per_step) * shape.vocabulary * 14
    sampling = [Item("KV cache", cache, "sampling"), Item("sampling logits", drawn, "sampling")]
    scored = (
        memory.LOGITS_PER_CHUNK
        if trains_tuned
        else max(completion, load.transcript_tokens) * shape.vocabulary
    )
    trainable = shape.lora_parameters(config.lora.r, config.lora.target_modules)
    slack = _HEAP_SLACK if on_cpu else 1

    def holding(tokens: int, recompute: bool) -> list[Item]:
        layer = tokens * (16 * shape.hidden + size * (6 * shape.hidden + 4 * shape.intermediate))
        branches = min(grpo.num_generations - 1, tokens // completion) * trains_tuned
        layer += size * 2 * shape.kv_heads * shape.head_size * branches * prompt  # its keys again
        if on_cpu and trains_tuned and not is_wide:
            layer += size * min(shape.heads * tokens * length, 2 * memory.MOST_SPELLED_OUT_SCORES)
        kept = 4 * tokens * shape.hidden * shape.layers
        activations = 2 * layer + kept if recompute else shape.layers * layer
        return [
            Item("weights", weights),
            Item("adapter and optimizer", trainable * (20 if grpo.beta else 16)),
            Item("activations", slack * activations + _dequantised(config, shape, size), "update"),
            Item("logits", slack * scored * 14, "update"),
            *([] if grpo.uses_server else sampling),
            Item("overhead", _PROCESS_OVERHEAD) if on_cpu else _OVERHEAD,
        ]

    # A pass takes rollouts of one task, whose prompt counts once. The plain path takes just one.
    together = min(grpo.num_generations, grpo.per_device_train_batch_size) if trains_tuned else 1
    most = load.prompt_tokens + together * completion
    most = min(most, max(_LARGEST_CPU_PASS, 2 * length)) if on_cpu else most
    pass_tokens, recompute = _size_passes(config, load, holding, most)
    items = holding(_update_tokens(config, load, pass_tokens), recompute)
    budget = Budget(pass_tokens, recompute, USUAL_SEQUENCES)
    return Plan(load.target, items, trainable, budget, bool(model.load_in_4bit))


def _context_length(config: Config, load: Load) -> int:
    return max(_training_context(config, load), load.evaluation_tokens)


def _training_context(config: Config, load: Load) -> int:
    longest = max(_episode_length(config, load), load.transcript_tokens)
    return max(longest, config.model.max_seq_length or 0)


def _episode_length(config: Config, load: Load) -> int:
    return load.prompt_tokens + config.grpo.max_completion_length


def _is_4bit(config: Config, shape: Shape) -> bool:
    return bool(config.model.load_in_4bit) or shape.is_quantised


def _weights(config: Config, shape: Shape, size: int) -> float:
    linear = _NF4_BYTES if _is_4bit(config, shape) else size
    return linear * shape.linear_parameters + size * shape.embedding_parameters


def _dequantised(config: Config, shape: Shape, size: int) -> float:
    return 2 * size * shape.hidden * shape.intermediate * _is_4bit(config, shape)
