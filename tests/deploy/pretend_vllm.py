"""Stands in for the `vllm` program, whose engine needs a GPU.

The argument parser, the middleware and the request and response classes are vLLM's own. The
"model" replies with its name, and refuses a response_format.
"""

import json
import os
import sys
from pathlib import Path

import uvicorn
import vllm.platforms
from fastapi import FastAPI
from starlette.responses import JSONResponse, StreamingResponse
from tokenizers import Tokenizer
from vllm.platforms.cpu import CpuPlatform

vllm.platforms._current_platform = CpuPlatform()  # the parser asks for the device


def main():
    from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
    from vllm.entrypoints.openai.completion import protocol
    from vllm.entrypoints.serve.middleware.register import init_entrypoints_middleware
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    args = make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[2:])
    validate_parsed_serve_args(args)
    seen = {**vars(args), "pid": os.getpid(), "argv": sys.argv, "key": os.environ["VLLM_API_KEY"]}
    seen["lora_modules"] = {each.name: each.path for each in args.lora_modules}
    record = Path(os.environ["PRETEND_VLLM_RECORD"])
    record.write_text(json.dumps(seen, default=str) + "\n")
    tokenizer = Tokenizer.from_file(f"{args.model_tag}/tokenizer.json")
    app = FastAPI()
    init_entrypoints_middleware(args, app, ("generate",))

    @app.get("/health")
    @app.post("/invocations")
    def answer():
        return {}

    @app.post("/v1/completions")
    def complete(request: protocol.CompletionRequest):
        assert not request.model_extra and request.stream and request.return_token_ids
        assert request.model in (*args.served_model_name, *seen["lora_modules"])
        if request.structured_outputs:
            return JSONResponse({"error": {"message": "no grammar"}}, 400)
        request.to_sampling_params(request.max_tokens)
        with record.open("a") as file:
            print(request.model_dump_json(), file=file)
        ids = [*tokenizer.encode(f"{request.model} ✓").ids, request.stop_token_ids[0]]

        def events():
            for start in range(0, len(ids), 2):
                some = ids[start : start + 2]
                choice = protocol.CompletionResponseStreamChoice(index=0, text="", token_ids=some)
                if request.logprobs is not None:
                    assert request.return_tokens_as_token_ids
                    choice.logprobs = protocol.CompletionLogProbs(
                        token_logprobs=[-2.0] * len(some),
                        top_logprobs=[{f"token_id:{x}": -2.0, "token_id:0": -1.0} for x in some],
                    )
                chunk = protocol.CompletionStreamResponse(model=request.model, choices=[choice])
                yield f"data: {chunk.model_dump_json()}\n\n"
            yield "data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    uvicorn.run(app, host=args.host, port=args.port)


main()
