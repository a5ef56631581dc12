"""Models of real shapes with random weights, which need no download."""

import json
from dataclasses import replace

import art_unsloth as au
from art_unsloth.preflight.memory.plan import KNOWN_SHAPES
from benchmarks.gpu_check.parts import MODELS
from tests.tiny_models import FAMILIES, tiny_tokenizer

# Triton's interpreter takes its time by the weight.
_REHEARSED = {"hidden": 64, "intermediate": 64, "heads": 2, "kv_heads": 1, "head_size": 32}


def folder_of(place, model, is_whole):
    return place.folder / (model if is_whole else f"{model}-two-layers")


def save(place, model, is_whole):
    """Two layers show the kernels every real matrix, and leave room for a float32 twin."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = KNOWN_SHAPES[au.load_config(MODELS[model][0]).model.name]
    shape = shape if is_whole else replace(shape, layers=2)
    family = chat = "qwen2" if model.startswith("qwen") else "llama"
    if place.is_rehearsal:  # Llama's chat template alone has over a hundred of these tokens
        shape, chat = replace(shape, **_REHEARSED, layers=1, vocabulary=320), "qwen2"
    tokenizer = tiny_tokenizer(chat, shape.vocabulary)
    config = AutoConfig.for_model(
        family,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        vocab_size=shape.vocabulary,
        max_position_embeddings=32768,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.convert_tokens_to_ids(FAMILIES[chat]["stops"]),
        dtype="bfloat16",
        **FAMILIES[family]["config"],
    )
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(config)
    config.architectures = [type(skeleton).__name__]
    config.save_pretrained(folder := folder_of(place, model, is_whole))
    tokenizer.save_pretrained(folder)

    torch.manual_seed(0)
    device, files = "cpu" if place.is_rehearsal else "cuda", {}
    for number, (name, empty) in enumerate(skeleton.named_parameters()):  # one in memory at a time
        weight = torch.randn(empty.shape, dtype=torch.bfloat16, device=device)
        weight.mul_(shape.hidden**-0.5).add_(float("norm" in name))
        files[name] = f"model-{number:05}.safetensors"
        save_file({name: weight.cpu()}, folder / files[name], {"format": "pt"})
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return {"summary": f"{skeleton.num_parameters():,} parameters"}
