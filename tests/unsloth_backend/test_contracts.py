"""The names of Unsloth, TRL and vLLM that the backends rely on, and that none of them promises.

The stand-in engine would go on answering to a name that vLLM had dropped, so these ask vLLM.

Other tests already run the rest. test_real_engine.py runs the engine's attributes, its LoRA runner
and UNSLOTH_VLLM_NO_FLASHINFER. test_silent_changes.py runs the standby switches and
ALLOW_BITSANDBYTES, test_run.py UNSLOTH_COMPILE_LOCATION, and test_gradients.py the loss's inputs.
"""

import inspect
import os
import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest

from art_unsloth.backends.vllm_server.server_process import SAMPLER_VARIABLE
from art_unsloth.errors import InputError

pytestmark = pytest.mark.slow

# What the backends call, with the arguments that they pass by name or rely on the place of.
CALLS = {
    "unsloth:FastLanguageModel.from_pretrained": [
        *("use_exact_model_name", "load_in_4bit", "dtype", "max_seq_length", "fast_inference"),
        *("use_gradient_checkpointing", "max_lora_rank", "random_state", "gpu_memory_utilization"),
    ],
    "unsloth:FastLanguageModel.get_peft_model": [
        *("r", "lora_alpha", "lora_dropout", "target_modules"),
        *("use_gradient_checkpointing", "random_state", "temporary_location"),
    ],
    "unsloth.models._decode_graphs:rl_generation": [],
    "unsloth_zoo.vllm_utils:load_lora": ["save_directory", "load_tensors"],
    "trl:GRPOTrainer._get_per_token_logps_and_entropies": [
        *("model", "input_ids", "attention_mask", "logits_to_keep"),
    ],
    "trl:GRPOTrainer._save_optimizer_and_scheduler": ["output_dir"],
    "trl:GRPOTrainer._save_scaler": ["output_dir"],
    "trl:GRPOTrainer._save_rng_state": ["output_dir"],
    "vllm.v1.engine.llm_engine:LLMEngine.add_request": [
        "request_id",
        "prompt",
        "params",
        "lora_request",
    ],
    "vllm.v1.engine.llm_engine:LLMEngine.abort_request": ["request_ids"],
    "vllm.entrypoints.llm:LLM.sleep": ["level"],
    "vllm.entrypoints.llm:LLM.wake_up": [],
    "vllm.v1.engine.llm_engine:LLMEngine.is_sleeping": [],
    "vllm.config:VllmConfig": ["model_config"],
    "vllm.config:ModelConfig": ["max_model_len", "enable_sleep_mode"],
    "vllm:RequestOutput": ["outputs"],
}


def parameters_of_each(targets):
    found = {}
    for target in targets:
        try:
            found[target] = list(inspect.signature(pkgutil.resolve_name(target)).parameters)
        except (ImportError, AttributeError):
            found[target] = None
    return found


@pytest.fixture(scope="module")
def parameters(on_gpu):
    return on_gpu(parameters_of_each, list(CALLS))


@pytest.mark.parametrize("target", CALLS)
def test_a_call_still_takes_its_arguments(parameters, target):
    assert parameters[target] is not None
    assert set(CALLS[target]) <= set(parameters[target])


def vllm_uses_flashinfers_sampler():
    from vllm import envs

    return envs.environment_variables[SAMPLER_VARIABLE]()


def unsloth_merges_for_sampling():
    from unsloth_zoo.vllm_utils import _merged_rollout_mode, install_merged_rollout_engine_wrapper

    # test_silent_changes.py looks for this mark.
    engine = install_merged_rollout_engine_wrapper(SimpleNamespace(generate=lambda: None))
    assert engine._unsloth_merged_rollout_wrapped
    return _merged_rollout_mode()


def unsloth_sends_statistics():
    from unsloth.models import _utils

    online = mock.patch.dict(os.environ, HF_HUB_OFFLINE="0", TRANSFORMERS_OFFLINE="0")
    with online, mock.patch.object(_utils, "_download_statistics") as download:
        _utils.get_statistics()
    return download.called


def unsloth_falls_back_to_the_cpu():
    from unsloth_zoo.device_type import cpu_backend_allowed

    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    return cpu_backend_allowed()


def with_each_value(behaviour, variable, values):
    """None stands for an unset variable. The hub is never asked, as the download is a mock."""
    results = []
    for value in values:
        os.environ.pop(variable, None)
        os.environ.update({} if value is None else {variable: value})
        results.append(bool(behaviour()))
    return results


@pytest.mark.parametrize(
    ("behaviour", "variable", "on", "off"),
    [
        (vllm_uses_flashinfers_sampler, SAMPLER_VARIABLE, None, "0"),
        (unsloth_merges_for_sampling, "UNSLOTH_VLLM_MERGED_ROLLOUT", "1", "0"),
        (unsloth_sends_statistics, "UNSLOTH_DISABLE_STATISTICS", None, "1"),
        (unsloth_falls_back_to_the_cpu, "UNSLOTH_DISABLE_CPU_FALLBACK", None, "1"),
    ],
)
def test_a_variable_still_switches_its_behaviour_off(on_gpu, behaviour, variable, on, off):
    assert on_gpu(with_each_value, behaviour, variable, [on, off]) == [True, False]


def refusal_of_a_second_model():
    from vllm.v1.worker import gpu_worker

    in_use = mock.Mock(**{"get_current_usage.return_value": 1})
    with (
        mock.patch.object(gpu_worker, "get_mem_allocator_instance", return_value=in_use),
        pytest.raises(AssertionError) as refusal,
    ):
        gpu_worker.Worker._maybe_get_memory_pool_context(mock.MagicMock(), "weights")
    return str(refusal.value)


def test_vllm_refuses_a_second_model_in_the_words_that_the_backend_looks_for(on_gpu):
    assert "one instance per process" in on_gpu(refusal_of_a_second_model)


def released_by_sleep(level):
    """vLLM's own sleep, over Unsloth's allocator, with the driver's calls left out."""
    from unsloth_zoo.vllm_utils import patch_vllm
    from vllm.device_allocator import cumem
    from vllm.device_allocator.sleep_mode_backend import CuMemBackend

    released, mapped = [], []
    cumem.unmap_and_release, cumem.create_and_map = released.append, mapped.append
    patch_vllm()
    allocator = cumem.CuMemAllocator()
    for address, tag in enumerate(["weights", "kv_cache"]):
        allocator.pointer_to_data[address] = cumem.AllocationData((tag, 0), tag)
    with mock.patch("vllm.device_allocator.get_mem_allocator_instance", lambda: allocator):
        backend = CuMemBackend()
        backend.suspend(level)
        backend.resume()
    return [tag for tag, _ in released], [tag for tag, _ in mapped]


def test_sleep_drops_the_cache_and_keeps_the_shared_weights(on_gpu):
    assert on_gpu(released_by_sleep, level=2) == (["kv_cache"], ["kv_cache"])


def logprobs_without_detokenizing():
    import numpy as np
    from vllm import SamplingParams
    from vllm.v1.engine.logprobs import LogprobsProcessor
    from vllm.v1.outputs import LogprobsLists

    wanted = SamplingParams(logprobs=0, detokenize=False)
    wanted._validate_logprobs(SimpleNamespace(max_logprobs=0))  # as Unsloth starts the engine
    processor = LogprobsProcessor.from_new_request(None, SimpleNamespace(sampling_params=wanted))
    drawn = LogprobsLists(np.array([[7]]), np.array([[-0.5]]), np.array([3]))
    processor._update_sample_logprobs(drawn)
    return [{token: entry.logprob for token, entry in at.items()} for at in processor.logprobs]


def test_logprobs_0_gives_the_drawn_token_alone(on_gpu):
    assert on_gpu(logprobs_without_detokenizing) == [{7: -0.5}]


def module_of_the_lora_loader():
    from unsloth_zoo.vllm_utils import patch_vllm
    from vllm.v1.worker import lora_model_runner_mixin as shared

    patch_vllm()
    return shared.LRUCacheWorkerLoRAManager.__module__


def test_vllm_reads_adapters_with_the_loader_that_takes_tensors(on_gpu):
    assert on_gpu(module_of_the_lora_loader).startswith("unsloth_zoo.")


def trainer_without_unsloth():
    import trl
    from transformers import Trainer

    trl.GRPOTrainer = Trainer
    from art_unsloth.backends.unsloth.backend import UnslothTrainer

    UnslothTrainer()


def test_a_trainer_that_unsloth_did_not_rewrite_is_refused(on_gpu):
    with pytest.raises(InputError, match="did not patch"):
        on_gpu(trainer_without_unsloth)
