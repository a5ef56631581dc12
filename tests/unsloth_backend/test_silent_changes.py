"""What Unsloth would change unasked: the run does as its settings say, or stops and says why."""

import json
import shutil
from unittest import mock

import pytest
import torch

from art_unsloth.backends import adapter
from art_unsloth.backends.memory import Budget
from art_unsloth.errors import InputError
from art_unsloth.rollout.chat import ChatFormat
from tests.unsloth_backend.building import load, settings
from tests.unsloth_backend.pretend_gpu import gpu

pytestmark = pytest.mark.slow


def inspect_backend(config, budget=None):
    backend = load(config, budget=budget)
    trainer, model = backend.make_trainer(config), backend.model
    engine = model.vllm_engine
    shared = model.model.model.layers[0].self_attn.q_proj.weight
    own = engine.network.model.layers[0].self_attn.qkv_proj.weight
    return {
        "arguments": json.loads(trainer.args.to_json_string()),
        "loss": (trainer.loss_type, trainer.beta, trainer.epsilon_low, trainer.epsilon_high),
        "utilization": engine.arguments.gpu_memory_utilization,
        "engine_sequences": engine.arguments.max_num_seqs,
        "engine_rank": engine.arguments.max_lora_rank,
        "ranks": {min(weight.shape) for weight in adapter.parameters(model).values()},
        "adapters": list(model.peft_config),
        "merges": hasattr(engine, "_unsloth_merged_rollout_wrapped"),
        "dtypes": (engine.arguments.dtype, *{w.dtype for w in adapter.parameters(model).values()}),
        "dropout": {m.p for m in model.modules() if isinstance(m, torch.nn.Dropout)},
        "shares_weights": shared.data_ptr() == own.data_ptr(),
        "pad": trainer.processing_class.pad_token_id,
    }


UNUSUAL = {
    "temperature": 0.7,
    "max_completion_length": 9,
    "num_generations": 3,
    "epsilon": 0.1,
    "learning_rate": 3e-4,
    "warmup_steps": 0,
    "weight_decay": 0.0,
    "max_grad_norm": 0.5,
    "max_steps": 7,
    "seed": 5,
    "beta": 0.04,
    "loss_type": "dapo",
}


@pytest.fixture(scope="module")
def unusual(on_gpu, small_qwen):
    config = settings(
        small_qwen,
        **{f"grpo__{name}": value for name, value in UNUSUAL.items()},
        grpo__per_device_train_batch_size=1,
        grpo__gradient_accumulation_steps=3,
        model__gpu_memory_utilization=0.4,
        lora__r=12,
        lora__lora_dropout=0.1,
    )
    return on_gpu(inspect_backend, config, Budget(64, True, 255))


@pytest.fixture(scope="module")
def usual(on_gpu, small_qwen):
    return on_gpu(inspect_backend, settings(small_qwen, model__load_in_4bit=False))


def test_the_batch_is_not_raised(unusual):
    arguments = unusual["arguments"]
    assert arguments["per_device_train_batch_size"] * arguments["gradient_accumulation_steps"] == 3
    assert (arguments["generation_batch_size"], arguments["steps_per_generation"]) == (3, 1)


def test_a_batch_that_unsloth_would_raise_is_refused(small_qwen):
    with pytest.raises(InputError, match="gradient_accumulation_steps"):
        settings(
            small_qwen, grpo__per_device_train_batch_size=1, grpo__gradient_accumulation_steps=3
        )


def test_no_field_is_dropped_or_changed(unusual):
    assert {name: unusual["arguments"][name] for name in UNUSUAL} == UNUSUAL
    assert unusual["arguments"]["optim"] == "adamw_8bit"


def test_naming_dapo_switches_nothing_else_on(unusual):
    assert unusual["loss"] == ("dapo", 0.04, 0.1, 0.1)
    assert unusual["arguments"]["mask_truncated_completions"] is False
    assert unusual["arguments"]["vllm_importance_sampling_correction"] is False


def test_gpu_memory_utilization_is_honoured_or_else_left_to_unsloth(unusual, usual):
    assert unusual["utilization"] == pytest.approx(0.4)
    assert usual["utilization"] == pytest.approx(0.76)


def test_the_rank_is_rounded_for_vllm_only(unusual):
    assert (unusual["ranks"], unusual["engine_rank"]) == ({12}, 16)


def test_vllm_takes_as_many_sequences_as_the_plan_counts_on(unusual):
    assert unusual["engine_sequences"] == 255


def test_dropout_reaches_the_adapter(unusual):
    assert unusual["dropout"] == {0.1}


def test_the_reference_is_kept_outside_the_peft_model(unusual):
    assert unusual["adapters"] == ["default"]


def test_vllm_and_the_trainer_hold_one_copy_of_the_weights(unusual, usual):
    assert unusual["shares_weights"]
    assert usual["shares_weights"]


def test_the_adapter_is_not_merged_into_16_bit_weights_for_sampling(usual):
    assert not usual["merges"]


def test_a_gpu_without_bfloat16_trains_in_float16(usual):
    assert (usual["arguments"]["fp16"], usual["arguments"]["bf16"]) == (True, False)
    assert usual["dtypes"] == (torch.float16, torch.float32)


def shares_prompts():
    from unsloth.utils.prefix_grouper import prefix_grouper_enabled

    return prefix_grouper_enabled()


def test_the_prefix_grouper_is_off(on_gpu):
    assert not on_gpu(shares_prompts)


def inspect_on_a_newer_gpu(config):
    with (  # Unsloth remembers these from its import
        mock.patch("torch.cuda.get_device_capability", return_value=(8, 6)),
        mock.patch("torch.cuda.is_bf16_supported", return_value=True),
        mock.patch("unsloth.models._utils.SUPPORTS_BFLOAT16", True),
    ):
        return inspect_backend(config)


def test_a_newer_gpu_trains_a_float32_adapter_in_bfloat16(on_gpu, small_qwen):
    found = on_gpu(inspect_on_a_newer_gpu, settings(small_qwen))
    assert (found["arguments"]["fp16"], found["arguments"]["bf16"]) == (False, True)
    assert found["dtypes"] == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    ("model", "pad"),
    [("small_qwen", "<|im_end|>"), ("small_qwen", "<|im_start|>"), ("small_llama", None)],
)
def test_the_pad_token_is_one_that_no_transcript_holds(on_gpu, request, tmp_path, model, pad):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    file = folder / "tokenizer_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"pad_token": pad}))
    picked = on_gpu(inspect_backend, settings(folder))["pad"]
    chat = ChatFormat.load(str(folder))
    spelled_out = [{"role": "user", "content": "".join(chat.special_ids)}]
    assert picked in chat.special_ids.values()
    assert picked not in [
        *chat.stop_ids,
        *chat.prompt_ids(spelled_out),
        *chat.prompt_ids([*spelled_out, {"role": "assistant", "content": "."}, *spelled_out]),
    ]


def load_with_broken_bitsandbytes(config):
    with (
        mock.patch("unsloth.models.loader.ALLOW_BITSANDBYTES", False),
        mock.patch("vllm.LLM", side_effect=torch.OutOfMemoryError),
    ):
        load(config)


def load_without_vllm(config):
    with mock.patch("unsloth.models._utils.is_vLLM_available", lambda: False):
        load(config)


def load_with_broken_vllm(config):
    with mock.patch.dict("sys.modules", vllm=None):
        load(config)


def load_on_a_full_gpu(config):
    gpu.free = 2**27
    load(config, context_length=2048)


def load_twice(config):
    load(config)
    load(config)


@pytest.mark.parametrize(
    ("attempt", "changes", "message"),
    [
        (load_with_broken_bitsandbytes, {}, "model.load_in_4bit: bitsandbytes does not work"),
        (
            load_without_vllm,
            {"model__load_in_4bit": False},
            "(?s)model.sampler: .* slowly.*sampler=torch",
        ),
        (load_with_broken_vllm, {}, "(?s)model.sampler: vLLM fails to import.*sampler=torch"),
        (load_on_a_full_gpu, {}, "model.max_seq_length: .* 2048 tokens.* with 256"),
        (load_twice, {}, "model.backend: .* one model a process"),
        (load, {"model__dtype": "bfloat16"}, "model.dtype: This GPU has no bfloat16"),
        (load, {"model__dtype": "float32"}, "model.dtype: .* float16 or bfloat16 only"),
    ],
)
def test_a_fallback_is_refused(on_gpu, small_qwen, attempt, changes, message):
    with pytest.raises(InputError, match=message):
        on_gpu(attempt, settings(small_qwen, **changes))
