"""`vllm serve` with Transformers and PEFT for an engine, as vLLM's own needs a GPU.

The command line, the key, the model and adapter routes, the requests and their defaults all go
through vLLM's own code. Like a stock server, it returns raw log-probs.
"""

import json
import sys
import threading
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from peft import PeftModel
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from vllm import platforms
from vllm.platforms.cpu import CpuPlatform

platforms.current_platform = CpuPlatform()  # even the argument parser asks for a device

from vllm.config.lora import LoRAConfig  # noqa: E402
from vllm.entrypoints.cli.serve import ServeSubcommand  # noqa: E402
from vllm.entrypoints.openai.completion import protocol  # noqa: E402
from vllm.entrypoints.openai.models import api_router as model_routes  # noqa: E402
from vllm.entrypoints.openai.models.protocol import BaseModelPath  # noqa: E402
from vllm.entrypoints.openai.models.serving import OpenAIServingModels  # noqa: E402
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler  # noqa: E402
from vllm.entrypoints.serve.lora import api_router as lora_routes  # noqa: E402
from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware  # noqa: E402
from vllm.exceptions import LoRAAdapterNotFoundError, VLLMNotFoundError  # noqa: E402
from vllm.lora.peft_helper import PEFTHelper  # noqa: E402
from vllm.utils.argparse_utils import FlexibleArgumentParser  # noqa: E402

PARSER = FlexibleArgumentParser()
ServeSubcommand().subparser_init(PARSER.add_subparsers(dest="subparser"))


def parse(arguments):
    parsed = PARSER.parse_args(arguments)
    ServeSubcommand().validate(parsed)
    return parsed


class Engine:
    renderer = input_processor = None

    def __init__(self, arguments, ignores_adapters):
        self.model_config = SimpleNamespace(max_model_len=arguments.max_model_len)
        self._arguments, self._ignores_adapters = arguments, ignores_adapters
        self._model = _load(arguments.model_tag, arguments.quantization)
        self._lock = threading.Lock()

    async def add_lora(self, request):
        """Fails in the order, and with the words, of vLLM's worker."""
        if not self._arguments.enable_lora:
            raise RuntimeError("LoRA is not enabled. Use --enable-lora to enable LoRA.")
        name, path = request.lora_name, request.lora_path
        try:
            settings = PEFTHelper.from_local_dir(path, None)
        except FileNotFoundError as error:
            raise LoRAAdapterNotFoundError(name, path) from error
        settings.validate_legal(LoRAConfig(max_lora_rank=self._arguments.max_lora_rank))
        if not Path(path, "adapter_model.safetensors").is_file():
            raise ValueError(f"{path} doesn't contain tensors")
        with self._lock:
            if isinstance(self._model, PeftModel):
                self._model.load_adapter(path, name)
            else:
                self._model = PeftModel.from_pretrained(self._model, path, name)

    @torch.no_grad()
    def generate(self, name, prompt, asked):
        generator, tokens, logprobs = torch.Generator().manual_seed(asked.seed), [], []
        with self._lock:
            self._model.set_adapter(name)
            ids, cache = torch.tensor([prompt]), None
            with self._model.disable_adapter() if self._ignores_adapters else nullcontext():
                while len(tokens) < asked.max_tokens:
                    output = self._model(ids, past_key_values=cache, use_cache=True)
                    logits, cache = output.logits[:, -1], output.past_key_values
                    tokens.append(_draw(logits, prompt + tokens, asked, generator))
                    logprobs.append(logits.log_softmax(-1)[0, tokens[-1]].item())
                    if tokens[-1] in asked.stop_token_ids:
                        return tokens, logprobs, "stop"
                    ids = torch.tensor([tokens[-1:]])
        return tokens, logprobs, "length"


def _load(name, quantization):
    if quantization is None:
        return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, quantization_config=nf4, device_map="cpu"
    )
    for module in model.modules():
        module.support_avx512bf16_for_cpu = False  # which would compute in bfloat16
    return model


def _draw(logits, seen, asked, generator):
    logits, penalty = logits.clone(), asked.repetition_penalty
    logits[0, seen] *= torch.where(logits[0, seen] > 0, 1 / penalty, penalty)
    if asked.temperature == 0:
        return logits.argmax().item()
    logits /= asked.temperature
    if asked.top_k > 0:
        logits = TopKLogitsWarper(asked.top_k)(None, logits)
    chances = TopPLogitsWarper(asked.top_p)(None, logits).softmax(-1)[0]
    chances[chances < asked.min_p * chances.max()] = 0
    return torch.multinomial(chances, 1, generator=generator).item()


def serve(command_line, ignores_adapters=False):
    arguments = parse(command_line)
    engine, model = Engine(arguments, ignores_adapters), arguments.model_tag
    names = arguments.served_model_name or [model]
    served = OpenAIServingModels(engine, [BaseModelPath(name, model) for name in names])
    defaults = {}
    if arguments.generation_config == "auto":
        defaults = json.loads(Path(model, "generation_config.json").read_text())
    defaults |= arguments.override_generation_config

    app = FastAPI()
    app.state.openai_serving_models, app.state.args = served, arguments
    model_routes.attach_router(app)
    lora_routes.attach_router(app)
    init_exception_handler(app)
    init_entrypoints_middleware(arguments, app, ())
    app.get("/health")(lambda: None)

    @app.post("/v1/completions")
    def complete(request: protocol.CompletionRequest):
        if request.model_extra:  # vLLM would only log that it ignores them
            raise ValueError(f"Unknown fields: {request.model_extra}")
        if request.model not in served.lora_requests:
            raise VLLMNotFoundError(f"The model `{request.model}` does not exist.")
        if len(request.prompt) + request.max_tokens > arguments.max_model_len:
            raise ValueError(f"This model's maximum context length is {arguments.max_model_len}.")
        most = min(request.max_tokens, defaults.get("max_new_tokens", request.max_tokens))
        asked = request.to_sampling_params(most, defaults)
        asked.update_from_generation_config(defaults)
        tokens, logprobs, reason = engine.generate(request.model, request.prompt, asked)
        choice = protocol.CompletionResponseChoice(index=0, text="", finish_reason=reason)
        if request.return_token_ids:
            choice.token_ids = tokens
        if request.logprobs is not None:
            choice.logprobs = protocol.CompletionLogProbs(token_logprobs=logprobs)
        response = protocol.CompletionResponse(model=request.model, choices=[choice], usage={})
        return JSONResponse(response.model_dump())  # as vLLM sends it, refusing a NaN

    torch.set_num_threads(1)
    uvicorn.run(app, host=arguments.host, port=arguments.port, log_level="error")


if __name__ == "__main__":
    serve(sys.argv[1:])
