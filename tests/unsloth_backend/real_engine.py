"""Lets vLLM's own engine run on the pretend GPU.

Its loader, 4-bit layers, scheduler, adapter cache, attention, sampler and sleep are real. What
needs a driver is left out: compilation, CUDA graphs, memory profiling, NCCL and mapping memory.
There is no way back, so only a child process may call `install`.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch

from tests.unsloth_backend.pretend_gpu import gpu

WITHOUT_A_DRIVER = {
    "enforce_eager": True,
    "compilation_config": {"mode": 0, "custom_ops": ["none"]},
    "ir_op_priority": {"rms_norm": ["native"], "fused_add_rms_norm": ["native"]},
    "kv_cache_memory_bytes": 2**20,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
}


def install():
    _answer_like_an_accelerator()
    _leave_out_the_driver()
    import vllm
    from vllm.entrypoints.llm import LLM

    class Engine(LLM):
        def __init__(self, **options):
            super().__init__(**options | WITHOUT_A_DRIVER)

    vllm.LLM = Engine


def _answer_like_an_accelerator():
    answers = {
        **dict.fromkeys(("empty_cache", "reset_peak_memory_stats")),
        **dict.fromkeys(("set_device_index", "synchronize")),
        **dict.fromkeys(("current_device_index", "memory_allocated", "memory_reserved"), 0),
        "device_count": 1,
        "memory_stats": {},
        "get_memory_info": (gpu.free, gpu.total),
    }
    for name, answer in answers.items():
        setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    torch.Event, torch.Stream = torch.cuda.Event, torch.cuda.Stream
    torch.cuda.set_stream = torch.Tensor.record_stream = lambda *_: None
    torch.cuda.memory.get_allocator_backend = lambda: "none"
    default_device = torch.utils._device.DeviceContext
    enter = default_device.__init__
    default_device.__init__ = lambda self, to: enter(self, "cpu" if "cuda" in str(to) else to)


def _leave_out_the_driver():
    from vllm.device_allocator import cumem
    from vllm.distributed.parallel_state import GroupCoordinator
    from vllm.model_executor.models import registry
    from vllm.platforms import current_platform
    from vllm.utils import torch_utils
    from vllm.v1.sample.ops import topk_topp_sampler
    from vllm.v1.worker import gpu_worker
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    torch.ops._C.silu_and_mul = None
    torch.ops._C.get_cuda_view_from_cpu_tensor = lambda tensor: tensor
    torch_utils._current_stream_tls.value = torch.cuda.current_stream()
    cumem.cumem_available = True
    cumem.use_memory_pool_with_allocator = lambda *_: nullcontext([SimpleNamespace(snapshot=list)])
    gpu_worker.kernel_warmup = gpu_worker.warmup_kernels = lambda *_, **__: None
    registry._run_in_subprocess = lambda inspect: inspect()  # a new process would see no GPU
    join, start = GroupCoordinator.__init__, GPUModelRunner.__init__
    GroupCoordinator.__init__ = lambda *given, **options: join(
        *given, **options | {"use_device_communicator": False}
    )
    GPUModelRunner.__init__ = lambda self, config, _: start(self, config, torch.device("cpu"))
    platform = type(current_platform)
    platform.dist_backend = "gloo"
    # vLLM's torch versions: Triton's interpreter is slow at LoRA, and fails at top-p.
    platform.get_punica_wrapper = lambda _: "vllm.lora.punica_wrapper.punica_cpu.PunicaWrapperCPU"
    topk_topp_sampler.HAS_TRITON = False
